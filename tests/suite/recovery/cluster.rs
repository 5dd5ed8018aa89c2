//! A cluster, in which each primary has its own marker and its own grace.

use testkit::{Cluster, wait_until};

use super::*;

#[tokio::test]
async fn a_failover_to_a_lagging_replica_keeps_every_hold_and_pauses_only_its_slots() {
    let mut cluster = Cluster::with_replicas();
    let (holder, rival) = (connect(cluster.url()).await, impatient(cluster.url()).await);
    let (there, elsewhere, replica) =
        (cluster.key_on(0, "free"), cluster.key_on(1, "free"), cluster.replica_of(0));
    cluster.nodes[replica].set_lagging(&cluster.nodes[0], true);
    let held = cluster.key_on(0, "key");
    let guard = holder.lock(numbered(300)).shared([cluster.key_on(0, "read")]).await.unwrap();
    cluster.nodes[0].process.kill();
    wait_until("the replica takes over", || cluster.nodes[replica].is_primary());
    let all = || cluster.nodes[1..].iter().filter(|it| it.is_primary()).flat_map(Server::keys);
    eventually("the keys are restored", || all().count() == 301).await;
    drop(rival.lock([elsewhere]).await.unwrap());
    assert_fails(rival.try_lock([&there]).await, Unavailable, "failover");
    drop(rival.lock([&there]).await.unwrap());
    assert_eq!(kind(rival.try_lock([held]).await), Busy);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_node_that_fails_back_is_noticed_on_a_connection_that_stayed_open() {
    let cluster = Cluster::with_replicas();
    let (key, replica) = (cluster.key_on(0, "key"), cluster.replica_of(0));
    let idle = impatient(cluster.url()).await;
    idle.lock([&key]).await.unwrap().release().await.unwrap();
    let last_used = std::time::Instant::now();
    for node in [replica, 0] {
        cluster.nodes[node].run(("CLUSTER", "FAILOVER"));
        wait_until("it takes over", || cluster.nodes[node].is_primary());
        cluster.settle();
    }
    // Redis 6.2 holds writes back for some seconds after a manual failover.
    cluster.nodes[0].run(("DEL", format!("lock:{key}")));
    // A failover that loses data takes longer than the second for which a look is relied on.
    tokio::time::sleep(SECOND.saturating_sub(last_used.elapsed())).await;
    assert_fails(idle.try_lock([&key]).await, Unavailable, "failover");
}

#[tokio::test]
async fn a_primary_that_restarts_from_a_snapshot_revokes_a_ticket_on_every_primary() {
    let mut cluster = Cluster::start();
    let locker = connect(cluster.url()).await;
    let keys = [0, 1, 2].map(|node| cluster.key_on(node, "seat"));
    let ticket = locker.lock(&keys).await.unwrap().detach(600 * SECOND).await.unwrap();
    cluster.nodes[1].run("SAVE");
    cluster.nodes[1].restart_from_snapshot();
    cluster.settle();
    assert_fails(locker.lock(&keys).resume(ticket).await, Lost, "restarted");
    assert!(cluster.keys().is_empty());
}

#[tokio::test]
async fn moving_slots_starts_no_grace_and_revokes_no_ticket() {
    let cluster = Cluster::start();
    let locker = impatient(cluster.url()).await;
    let ticket = locker.lock(["{t}"]).await.unwrap().detach(600 * SECOND).await.unwrap();
    let marker =
        cluster.nodes[1].raw_keys().into_iter().find(|key| key.starts_with(MARKER)).unwrap();
    let tag = String::from_utf8(marker.into_iter().skip_while(|it| *it != b'{').collect()).unwrap();
    for key in ["{t}", &tag] {
        cluster.migrate(key, || ());
    }
    for locker in [locker, impatient(cluster.url()).await] {
        locker.try_lock(numbered(30).chain([tag.clone()])).await.unwrap().release().await.unwrap();
    }
    drop(impatient(cluster.url()).await.lock(["{t}"]).resume(ticket).await.unwrap());
}

#[tokio::test]
async fn leases_allow_for_clocks_that_differ_and_no_lock_is_granted_if_they_differ_too_much() {
    let cluster = Cluster::with_a_clock_ahead(5);
    let (locker, key) = (connect(cluster.url()).await, cluster.key_on(1, "key"));
    let _guard = locker.lock([&key]).lease(SHORT_LEASE).await.unwrap();
    let renewals = cluster.nodes[1].calls("pexpire");
    for _ in 0..2 {
        let ttl: u64 = cluster.nodes[1].get(("PTTL", format!("lock:{key}")));
        assert!((5000..7000).contains(&ttl), "{ttl}");
        eventually("it is renewed", || cluster.nodes[1].calls("pexpire") > renewals).await;
    }
    let diagnosis = locker.diagnose().await.unwrap();
    assert!(diagnosis.warnings().any(|it| seconds_ahead(it) == Some(5.0)), "{diagnosis:?}");

    let cluster = Cluster::with_a_clock_ahead(3600);
    let error = connect(cluster.url()).await.lock(["a"]).await.unwrap_err();
    assert_eq!(seconds_ahead(&error.to_string()), Some(3600.0), "{error}");
    let clock = format!("the clock of 127.0.0.1:{} is", cluster.nodes[0].port());
    assert_fails::<()>(Err(error), batchlock::ErrorKind::Rejected, &clock);
}

/// The difference that a message gives, to the second. A locker knows it only to within a round trip.
fn seconds_ahead(message: &str) -> Option<f64> {
    let figure = message.split_once(" s ahead")?.0.rsplit(' ').next()?;
    figure.parse().ok().map(f64::round)
}

#[tokio::test]
async fn a_hold_across_primaries_runs_through_the_restart_of_one() {
    let mut cluster = Cluster::start();
    let [earlier, locker] = lockers(cluster.url()).await;
    let stale = earlier.lock(numbered(50)).await.unwrap();
    cluster.nodes[2].run("SAVE");
    stale.release().await.unwrap();
    let guard = locker.lock(numbered(100)).permit(cluster.key_on(2, "permit"), 1).await.unwrap();
    cluster.nodes[2].restart_from_snapshot();
    eventually("the keys are restored", || cluster.keys().len() == 101).await;
    guard.release().await.unwrap();
    assert!(cluster.keys().is_empty());
}
