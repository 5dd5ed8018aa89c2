//! Failovers by Sentinels, and the old primary that they leave running.

use testkit::SentinelSet;

use super::*;

/// A locker with a relay to each Sentinel. Cutting them leaves it with the primary that it knows.
async fn behind_relays(set: &SentinelSet, builder: Builder) -> (Locker, Vec<Relay>) {
    let relays = Vec::from_iter(set.sentinels.iter().map(Relay::to));
    (builder.connect(SentinelSet::url_by(&relays)).await.unwrap(), relays)
}

/// The old primary goes on taking writes, as it does if the Sentinels cannot reach it.
fn keep_primary(server: &Server) {
    server.run(("ACL", "SETUSER", "default", "-slaveof", "-replicaof"));
}

#[tokio::test]
async fn a_replica_that_lacks_the_lock_gives_no_second_holder() {
    let set = SentinelSet::start();
    let holder = Locker::connect(set.url()).await.unwrap();
    set.servers[1].set_lagging(&set.servers[0], true);
    let guard = holder.lock(["a"]).shared(["b"]).permit("c", 1).await.unwrap();
    set.fail_over();
    let rival = Locker::connect(set.url()).await.unwrap();
    for key in ["a", "b", "c"] {
        assert_eq!(kind(rival.try_lock([key]).await), Busy);
    }
    guard.release().await.unwrap();
    assert!(set.servers[1].keys().is_empty());
}

#[tokio::test]
async fn a_holder_that_still_reaches_the_old_primary_is_lost_before_the_new_one_grants() {
    let set = SentinelSet::start();
    let (stray, relays) = behind_relays(&set, Locker::builder()).await;
    let guard = stray.lock(["a"]).await.unwrap();
    relays.iter().for_each(Relay::cut);
    keep_primary(&set.servers[0]);
    set.fail_over();
    take_after(&guard, &Locker::connect(set.url()).await.unwrap(), "a").await;
    assert_fails(stray.try_lock(["b"]).await, Unavailable, "replaced by a failover");
}

#[tokio::test]
async fn the_old_primary_does_not_grant_a_key_whose_holder_has_moved_to_the_new_one() {
    let set = SentinelSet::start();
    let (stray, relays) = behind_relays(&set, Locker::builder().response_timeout(SECOND)).await;
    let holder = Locker::connect(set.url()).await.unwrap();
    let guard = holder.lock(["a"]).lease(3 * SECOND).await.unwrap();
    relays.iter().for_each(Relay::cut);
    keep_primary(&set.servers[0]);
    set.fail_over();
    eventually("the key expires on the old primary", || set.servers[0].keys().is_empty()).await;
    assert_eq!(kind(stray.try_lock(["a"]).await), Unavailable);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_fail_back_is_a_new_incarnation_though_the_process_is_the_same() {
    let set = SentinelSet::start();
    let (holder, relays) = behind_relays(&set, brief()).await;
    let rival = briefly(set.url()).await;
    set.fail_over();
    set.rejoin();
    set.servers[0].set_lagging(&set.servers[1], true);
    let guard = holder.lock(["a"]).await.unwrap();
    relays.iter().for_each(Relay::cut);
    keep_primary(&set.servers[1]);
    set.fail_over();
    take_after(&guard, &rival, "a").await;
}

#[tokio::test]
async fn a_replica_whose_clock_is_five_seconds_ahead_gives_no_second_holder() {
    let primary = Server::start();
    let mut replica = Server::replica_of(primary.port());
    replica.set_clock_ahead(5);
    testkit::wait_until("it syncs", || replica.is_synced_replica());
    let set = SentinelSet::watching([primary, replica], "");
    let (cut_off, relays) = behind_relays(&set, Locker::builder().min_replicas(1)).await;
    let connected = Locker::connect(set.url()).await.unwrap();
    let doomed = cut_off.lock(["a"]).await.unwrap();
    let kept = connected.lock(["b"]).lease(4 * SECOND).await.unwrap();
    relays.iter().for_each(Relay::cut);
    keep_primary(&set.servers[0]);
    set.fail_over();
    take_after(&doomed, &connected, "a").await;
    kept.release().await.unwrap();
}

#[tokio::test]
async fn a_failover_revokes_a_ticket_and_frees_its_keys() {
    let set = SentinelSet::start();
    let locker = builder().min_replicas(1).connect(set.url()).await.unwrap();
    let ticket = locker.lock(["a"]).await.unwrap().detach(600 * SECOND).await.unwrap();
    set.fail_over();
    let other = builder().connect_lazy(set.url()).unwrap();
    assert_fails(other.lock(["a"]).resume(ticket).await, Lost, "failed over");
    assert!(set.servers[1].keys().is_empty());
}

/// Locks are granted, and a hold is renewed, for longer than a grace.
async fn assert_goes_on(locker: &Locker) {
    let (guard, since) = (locker.lock(["held"]).await.unwrap(), std::time::Instant::now());
    while since.elapsed() < GRACE + SECOND {
        locker.try_lock(["a"]).await.unwrap().release().await.unwrap();
        tokio::time::sleep(100 * MS).await;
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn losing_only_the_sentinels_stops_nothing() {
    let mut set = SentinelSet::start();
    let locker = briefly(set.url()).await;
    set.sentinels[0].process.kill();
    set.sentinels[1..].iter().for_each(|sentinel| sentinel.process.freeze());
    assert_goes_on(&locker).await;
}

#[tokio::test]
async fn losing_only_the_replica_stops_nothing_even_if_the_url_has_one_sentinel() {
    let mut set = SentinelSet::start();
    let relay = [Relay::to(&set.sentinels[0])];
    let (all, one) = (briefly(set.url()).await, briefly(SentinelSet::url_by(&relay) + "/1").await);
    set.servers[1].process.kill();
    tokio::join!(assert_goes_on(&all), assert_goes_on(&one));
}

#[tokio::test]
async fn one_sentinel_under_two_addresses_is_no_majority() {
    let mut set = SentinelSet::start();
    let relays = [Relay::to(&set.sentinels[0]), Relay::to(&set.sentinels[0])];
    set.sentinels[1..].iter_mut().for_each(|sentinel| sentinel.process.kill());
    set.servers[1].process.kill();
    let locker = impatient(SentinelSet::url_by(&relays)).await;
    assert_fails(locker.try_lock(["a"]).await, Unavailable, "no majority of the Sentinels");
    let diagnosis = locker.diagnose().await.unwrap();
    assert!(diagnosis.warnings().any(|it| it.contains("no majority of the 3")), "{diagnosis:?}");
}
