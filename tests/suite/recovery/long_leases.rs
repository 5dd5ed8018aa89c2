//! A holder whose next renewal is due only after the grace, and whose connection shows no fault.

use futures_util::future::join_all;
use testkit::{Cluster, SentinelSet, wait_until};

use super::*;

/// Its lease lasts an hour.
async fn patient(url: String) -> Locker {
    builder().grace(GRACE).response_timeout(2 * SECOND).connect(url).await.unwrap()
}

#[tokio::test]
async fn it_learns_of_each_eviction_before_the_grace_ends() {
    let server = Server::with("maxmemory 1gb\nmaxmemory-policy volatile-lru");
    let (holder, rival) = (patient(server.url()).await, briefly(server.url()).await);
    let [first, second] = [holder.lock(["a"]).await.unwrap(), holder.lock(["b"]).await.unwrap()];
    // The second key outlasts the first eviction, and is evicted in that one's grace.
    server.run(("PERSIST", "lock:b"));
    let renewals = server.calls("pexpire");
    server.evict();
    soon(first.lost()).await;
    eventually("the other is renewed", || server.calls("pexpire") > renewals).await;
    server.evict();
    take_after(&second, &rival, "b").await;
    assert_fails(second.release().await, Lost, "evicted");
}

#[tokio::test]
async fn it_restores_its_keys_after_a_restart_that_closed_no_connection() {
    for mode in MODES {
        let mut server = Server::start();
        let relay = Relay::to(&server);
        let (holder, rival) = (patient(relay.url()).await, briefly(server.url()).await);
        let guard = in_mode(&holder, "a", mode).await.unwrap();
        relay.silence();
        server.restart();
        relay.mend();
        drop(rival.lock(["after the grace"]).await.unwrap());
        assert_eq!(kind(rival.try_lock(["a"]).await), Busy);
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn many_such_holds_cost_no_renewal_until_a_restart_and_are_then_all_restored() {
    let mut server = Server::start();
    let relay = Relay::to(&server);
    let (holder, rival) = (patient(relay.url()).await, briefly(server.url()).await);
    let keys = Vec::from_iter(numbered(2000));
    let guards = join_all(keys.iter().map(|key| holder.lock([key]).into_future())).await;
    // On a busy machine a look at the server may time out, and the locker then renews every lease.
    let renews_between_two_looks = async || {
        let (looks, renewals) = (server.calls("time"), server.calls("pexpire"));
        eventually("it has looked twice", || server.calls("time") >= looks + 2).await;
        server.calls("pexpire") > renewals
    };
    soon(async { while renews_between_two_looks().await {} }).await;

    relay.silence();
    server.restart();
    relay.mend();
    drop(rival.lock(["after the grace"]).await.unwrap());
    assert_eq!(rival.lock_any(&keys, 1).await.unwrap().keys().len(), 0);
    let releases = join_all(guards.into_iter().map(|guard| guard.unwrap().release())).await;
    assert!(releases.iter().all(Result::is_ok));
}

#[tokio::test]
async fn it_follows_a_failover_that_no_sentinel_may_announce() {
    let set = SentinelSet::start();
    set.sentinels.iter().for_each(|it| it.run(("ACL", "SETUSER", "default", "-subscribe")));
    let ([old, new], holder) = (&set.servers, patient(set.url()).await);
    new.set_lagging(old, true);
    let guard = holder.lock(["a"]).await.unwrap();
    old.process.freeze();
    wait_until("the replica takes over", || new.is_primary());
    keys_become(new, &["a"]).await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn it_follows_a_cluster_whose_primary_has_frozen_or_been_demoted() {
    for is_frozen in [true, false] {
        let cluster = Cluster::with_replicas();
        let (key, replica) = (cluster.key_on(0, "key"), cluster.replica_of(0));
        let (old, new) = (&cluster.nodes[0], &cluster.nodes[replica]);
        let holder = patient(cluster.url()).await;
        new.set_lagging(old, true);
        let guard = holder.lock([&key]).await.unwrap();
        match is_frozen {
            true => old.process.freeze(),
            false => new.run(("CLUSTER", "FAILOVER", "TAKEOVER")),
        }
        wait_until("the replica takes over", || new.is_primary());
        keys_become(new, &[&key]).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn it_is_told_of_an_eviction_on_the_primary_to_which_its_slot_has_moved() {
    let cluster = Cluster::with("maxmemory 1gb\nmaxmemory-policy volatile-lru");
    let (holder, rival) = (patient(cluster.url()).await, briefly(cluster.url()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    cluster.migrate("lock:a", || ());
    cluster.nodes.iter().filter(|node| !node.keys().is_empty()).for_each(Server::evict);
    take_after(&guard, &rival, "a").await;
}

#[tokio::test]
async fn a_lease_within_the_grace_needs_no_watch_and_nor_does_a_detached_key() {
    let server = Server::start();
    let locker =
        builder().lease(SHORT_LEASE).grace(SHORT_LEASE).connect(server.url()).await.unwrap();
    let _guard = locker.lock(["a"]).await.unwrap();
    locker.lock(["b"]).await.unwrap().detach(3600 * SECOND).await.unwrap();
    let renewals_pass = async |count| {
        let before = server.calls("pexpire");
        eventually("it is renewed", || server.calls("pexpire") >= before + count).await;
    };
    renewals_pass(1).await;
    let looks = server.calls("time");
    renewals_pass(4).await;
    assert_eq!(server.calls("time"), looks);
}
