//! `min_replicas`.

use batchlock::ErrorKind::{Lost, Rejected, Unavailable};
use testkit::{Cluster, Relay, Server, as_user, eventually, soon};

use crate::support::*;

/// A primary, and a replica that hears from it through a relay.
fn replicated() -> (Server, Relay, Server) {
    let primary = Server::start();
    let relay = Relay::to(&primary);
    let replica = Server::replica_of(relay.port());
    (primary, relay, replica)
}

fn is_waiting_for_replicas(server: &Server) -> bool {
    server.info("blocked_clients") == Some(1)
}

#[tokio::test]
async fn too_few_replicas_grant_nothing_and_renew_nothing() {
    let (primary, _relay, replica) = replicated();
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
    let (primary, _relay, replica) = replicated();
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
async fn a_replica_that_lags_behind_constant_writes_is_waited_for() {
    let (primary, relay, replica) = replicated();
    let locker = builder().min_replicas(1).connect(primary.url()).await.unwrap();
    relay.delay(600 * MS);
    let holding = async {
        let guard = locker.lock(["a"]).lease(6 * SECOND).await.unwrap();
        assert!(replica.keys().contains(&"lock:a".into()));
        eventually("it outlasts its lease", || primary.calls("pexpire") > 3 || guard.is_lost())
            .await;
        guard.release().await.unwrap();
    };
    let writing = async {
        for key in numbered(usize::MAX) {
            let _ = tokio::time::timeout(100 * MS, locker.try_set(key, "", 60 * SECOND)).await;
        }
    };
    tokio::select! { () = holding => {}, () = writing => unreachable!() }
}

#[tokio::test]
async fn thousands_of_slots_share_a_few_waits_and_a_failure_takes_nothing_more() {
    let mut cluster = Cluster::with_replicas();
    let calls = |nodes: &[Server], name| nodes.iter().map(|node| node.calls(name)).sum::<u64>();
    let locker = builder().min_replicas(1).connect(cluster.url()).await.unwrap();
    let guard = locker.lock(numbered(3000)).await.unwrap();
    let replicas = cluster.nodes.iter().filter(|node| !node.is_primary());
    assert_eq!(replicas.map(|node| node.keys().len()).sum::<usize>(), 3000);
    guard.release().await.unwrap();
    let waits = calls(&cluster.nodes, "wait");
    assert!(waits < 300, "{waits} WAITs");

    // `WAIT` leaves a quarter of this for 3,000 calls to be sent and their replies read.
    let impatient = builder().min_replicas(1).response_timeout(12 * SECOND);
    let locker = impatient.connect(cluster.url()).await.unwrap();
    let replica = cluster.replica_of(0);
    cluster.nodes[replica].process.kill();
    assert_fails(locker.lock(numbered(3000)).await, Unavailable, "min_replicas");
    let sets = calls(&cluster.nodes[..3], "set");
    locker.close().await;
    assert_eq!((calls(&cluster.nodes[..3], "set"), cluster.keys().len()), (sets, 0));
}

#[tokio::test]
async fn a_try_set_that_no_replica_confirmed_is_taken_back() {
    let (primary, relay, _replica) = replicated();
    let builder = builder().min_replicas(1).response_timeout(5 * SECOND);
    let locker = builder.connect(primary.url()).await.unwrap();
    let mark = || locker.try_set("tick", "me", 3600 * SECOND);
    relay.hold_replies();
    assert_fails(mark().await, Unavailable, "min_replicas");
    assert!(primary.keys().is_empty());

    primary.run(("ACL", "SETUSER", "default", "-wait"));
    assert_fails(mark().await, Rejected, "+wait");
    primary.run(("ACL", "SETUSER", "default", "+wait"));
    relay.mend();
    assert!(mark().await.unwrap());
}

#[tokio::test]
async fn a_wait_that_is_told_not_now_is_no_grant_and_no_failure() {
    let (primary, relay, replica) = replicated();
    let locker = builder().min_replicas(1).connect(primary.url()).await.unwrap();
    relay.hold_replies();
    let request = enqueue(&locker, locker.lock(["a"])).await;
    eventually("its WAIT is cut short", || {
        let blocked = primary.clients().into_iter().find(|client| client.contains("flags=b"));
        let id = blocked.and_then(|it| Some(it.split(['=', ' ']).nth(1)?.to_owned()));
        id.is_some_and(|id| primary.get(("CLIENT", "UNBLOCK", id, "ERROR")))
    })
    .await;
    eventually("it waits again", || is_waiting_for_replicas(&primary)).await;
    assert!(!request.is_finished());
    relay.mend();
    let _guard = soon(request).await.unwrap().unwrap();
    assert_eq!(replica.keys(), ["lock:a"]);
}

#[tokio::test]
async fn a_wait_that_is_told_to_go_elsewhere_is_tried_again() {
    let (primary, to_replica, _replica) = replicated();
    let relay = Relay::to(&primary);
    let locker = builder().min_replicas(1).connect(relay.url()).await.unwrap();
    to_replica.hold_replies();
    // Only a call's second `WAIT` has a limit of five digits.
    relay.answer("WAIT\r\n$1\r\n1\r\n$5", "-ERR WAIT cannot be used with replica instances.");
    let waits = primary.calls("wait");
    let request = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it tries again", || primary.calls("wait") > waits + 1).await;
    to_replica.mend();
    soon(request).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_script_that_is_refused_waits_for_no_replica() {
    let (primary, relay, _replica) = replicated();
    let builder = builder().min_replicas(1).response_timeout(3600 * SECOND);
    let locker = builder.connect(primary.url()).await.unwrap();
    let guard = locker.lock(["a"]).await.unwrap();
    // After a write that the replica never gets, every `WAIT` takes all of its time.
    relay.hold_replies();
    guard.release().await.unwrap();
    primary.run(("CONFIG", "SET", "maxmemory", 1));
    let marks = numbered(10).map(|key| locker.try_set(key, "", 3600 * SECOND));
    for mark in soon(futures_util::future::join_all(marks)).await {
        assert_fails(mark, Rejected, "OOM");
    }
}

#[tokio::test]
async fn a_user_without_the_right_to_wait_is_told_at_connect() {
    let server = Server::start();
    server.add_user(false);
    assert_fails(
        builder().min_replicas(1).connect(as_user(&server.url())).await,
        Rejected,
        "+wait",
    );
    server.add_user(true);
    builder().min_replicas(1).connect(as_user(&server.url())).await.unwrap();
}

#[tokio::test]
async fn each_lease_in_a_call_is_judged_by_its_own_length() {
    let (primary, relay, _replica) = replicated();
    let builder = builder().min_replicas(1).runtime(tokio::runtime::Handle::current());
    let locker = builder.connect(primary.url()).await.unwrap();
    relay.delay(300 * MS);
    // On this one thread, both are in the mail before the driver next runs.
    let short = locker.lock(["short"]).lease(100 * MS).into_future();
    let long = locker.lock(["long"]).into_future();
    let guard = tokio::select! { biased; early = short => panic!("{early:?}"), guard = long => guard.unwrap() };
    let token =
        primary.get::<String>(("GET", "lock:long")).split(['-', ' ']).nth(2).map(String::from);
    assert_eq!(token.as_deref(), Some("2"), "its first attempt was rolled back");
    guard.release().await.unwrap();
}
