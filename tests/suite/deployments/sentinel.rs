//! Finding the primary, and never locking on any other server.

use batchlock::ErrorKind::{Busy, Rejected};
use batchlock::Locker;
use testkit::{Relay, SentinelSet, Server, as_user, eventually, soon};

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
async fn sentinels_have_their_own_login_and_one_may_be_down() {
    let mut set = SentinelSet::with("requirepass watch");
    set.sentinels[0].process.kill();
    assert_fails(builder().connect(set.url()).await, Rejected, "NOAUTH");
    builder().sentinel_credentials("", "watch").connect(set.url()).await.unwrap();
    connect(set.url() + "/2?sentinel_pass=watch").await;
    assert_fails(
        builder().connect(set.url() + "typo?sentinel_pass=watch").await,
        Rejected,
        "maintypo",
    );
}

/// Fails over, and checks that an idle `locker` leaves the old primary, even though that never
/// gives it an error.
async fn assert_follows_a_quiet_failover(set: &SentinelSet, locker: &Locker) {
    let [old, new] = &set.servers;
    old.run(("ACL", "SETUSER", "default", "-slaveof", "-replicaof"));
    set.fail_over();
    new.run(("SET", "lock:a", "the new holder"));
    let has_left = || !old.clients().iter().any(|client| client.contains("cmd=eval"));
    eventually("the locker leaves the old primary", has_left).await;
    assert!(old.is_primary());
    assert_fails(locker.try_lock(["a"]).await, Busy, "the new holder");
}

#[tokio::test]
async fn a_user_that_may_not_subscribe_follows_a_failover_by_asking() {
    let set = SentinelSet::with("user watcher on >secret -@all +sentinel");
    set.servers.iter().for_each(|server| server.add_user(false));
    let locker =
        connect(as_user(&set.url()) + "?sentinel_user=watcher&sentinel_pass=secret&grace=1s").await;
    assert_follows_a_quiet_failover(&set, &locker).await;
}

#[tokio::test]
async fn a_subscription_that_has_gone_silent_hides_no_failover() {
    let set = SentinelSet::start();
    let (sentinel, relay) = (&set.sentinels[0], Relay::to(&set.sentinels[0]));
    let locker =
        connect(format!("redis+sentinel://127.0.0.1:{}/main?grace=1s", relay.port())).await;
    eventually("it listens", || sentinel.clients().iter().any(|it| it.contains("sub=2"))).await;
    relay.silence();
    relay.mend();
    assert_follows_a_quiet_failover(&set, &locker).await;
}

#[tokio::test]
async fn a_replica_that_takes_writes_gets_no_lock() {
    let primary = Server::start();
    let replica = Server::replica_of(primary.port());
    replica.run(("CONFIG", "SET", "replica-read-only", "no"));
    let locker = builder().response_timeout(2 * SECOND).connect_lazy(replica.url()).unwrap();
    assert_fails(locker.try_lock(["a"]).await, Rejected, "is a replica");
    assert_eq!(replica.script_calls(), 0);

    replica.run(("REPLICAOF", "NO", "ONE"));
    let locker = connect(replica.url() + "?grace=1s").await;
    let guard = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    replica.run(("REPLICAOF", "127.0.0.1", testkit::Port::reserve().number));
    replica.run(("CLIENT", "KILL", "TYPE", "normal"));
    soon(guard.lost()).await;
}

#[tokio::test]
async fn a_sentinel_in_a_plain_url_is_named_as_one() {
    let set = SentinelSet::start();
    assert_fails(builder().connect(set.sentinels[0].url()).await, Rejected, "redis+sentinel://");
}

#[tokio::test]
async fn a_demoted_primary_never_answers_busy() {
    let (server, elsewhere) = (Server::start(), testkit::Port::reserve());
    let locker = builder().response_timeout(2 * SECOND).connect(server.url()).await.unwrap();
    server.run(("SET", "lock:a", "stale"));
    server.run(("REPLICAOF", "127.0.0.1", elsewhere.number));
    assert_fails(locker.try_lock(["a"]).await, Rejected, "READONLY");
}
