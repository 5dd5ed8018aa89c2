//! Sentinel, and `min_replicas`.

use batchlock::ErrorKind::{Lost, Rejected, Unavailable};
use testkit::{SentinelSet, Server, eventually, soon, wait_until};

use crate::support::*;

#[tokio::test]
async fn a_locker_follows_a_failover_while_the_old_primary_is_up() {
    let set = SentinelSet::start();
    let locker = builder().min_replicas(1).connect(set.url()).await.unwrap();
    let guard = locker.lock(["a"]).await.unwrap();
    set.fail_over();
    eventually("the locker moves", || {
        set.servers[1].script_calls() > 0 && set.servers[1].calls("mget") > 0
    })
    .await;
    guard.release().await.unwrap();
    assert!(set.servers[1].keys().is_empty());
}

#[tokio::test]
async fn a_hold_that_the_replica_never_got_is_lost() {
    let set = SentinelSet::start();
    let locker = connect(set.url()).await;
    set.servers[1].run(("CONFIG", "SET", "masterauth", "wrong"));
    set.servers[1].run(("CONFIG", "SET", "masteruser", "nobody"));
    set.servers[0].run(("CLIENT", "KILL", "TYPE", "replica"));
    let guard = locker.lock(["a"]).await.unwrap();
    set.fail_over();
    soon(guard.lost()).await;
    let next = locker.lock(["a"]).await.unwrap();
    assert!(next.fence("a") > guard.fence("a"));
    assert_eq!(set.servers[1].keys(), ["lock:a"]);
}

#[tokio::test]
async fn sentinels_have_their_own_login_and_one_may_be_down() {
    let mut set = SentinelSet::with("requirepass watch");
    set.sentinels[0].process.kill();
    assert_fails(builder().connect(set.url()).await, batchlock::ErrorKind::Rejected, "NOAUTH");
    builder().sentinel_credentials("", "watch").connect(set.url()).await.unwrap();
    connect(set.url() + "/2?sentinel_pass=watch").await;
    assert_fails(
        builder().connect(set.url() + "typo?sentinel_pass=watch").await,
        Rejected,
        "maintypo",
    );
}

#[tokio::test]
async fn too_few_replicas_grant_nothing_and_renew_nothing() {
    let primary = Server::start();
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primary.port()));
    wait_until("the replica syncs", || replica.is_synced_replica());
    let locker = builder().min_replicas(1).connect(primary.url()).await.unwrap();
    let guard = locker.lock(["a"]).lease(2 * SHORT_LEASE).await.unwrap();
    assert_eq!(replica.keys(), ["lock:a"]);

    replica.process.freeze();
    soon(guard.lost()).await;
    assert_eq!(kind(guard.release().await), Lost);
    let locker = builder()
        .min_replicas(1)
        .response_timeout(3 * SECOND)
        .connect(primary.url())
        .await
        .unwrap();
    assert_fails(locker.lock(["b"]).await, Unavailable, "min_replicas");
    locker.close().await;
    assert!(primary.keys().is_empty());
}

#[tokio::test]
async fn calls_that_share_a_wait_are_never_confirmed_by_an_earlier_one() {
    let primary = Server::start();
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primary.port()));
    wait_until("the replica syncs", || replica.is_synced_replica());
    let builder = builder().min_replicas(1).response_timeout(3 * SECOND);
    let locker = builder.connect(primary.url()).await.unwrap();
    let granted = async || {
        let requests = numbered(2000).map(|key| locker.lock([key]).run(async |_| ()));
        futures_util::future::join_all(requests).await.iter().filter(|it| it.is_ok()).count()
    };
    assert_eq!(granted().await, 2000);
    replica.process.freeze();
    assert_eq!(soon(granted()).await, 0);
}

#[tokio::test]
async fn a_demoted_primary_never_answers_busy() {
    let (server, elsewhere) = (Server::start(), testkit::Port::reserve());
    let locker = builder().response_timeout(2 * SECOND).connect(server.url()).await.unwrap();
    server.run(("SET", "lock:a", "stale"));
    server.run(("REPLICAOF", "127.0.0.1", elsewhere.number));
    assert_fails(locker.try_lock(["a"]).await, Rejected, "READONLY");
}
