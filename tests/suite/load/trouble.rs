//! Trouble with one server, or with one key, affects no other.

use batchlock::ErrorKind::{Closed, Rejected, Unavailable};
use batchlock::OnLost;
use futures_util::future::join_all;
use testkit::{Cluster, Server, eventually, soon};

use crate::support::*;

/// The servers of the keys "dead" and "live".
fn two_primaries(cluster: &Cluster) -> [&Server; 2] {
    let owners = ["lock:dead", "lock:live"].map(|key| cluster.owner(key));
    assert_ne!(owners[0], owners[1]);
    owners.map(|owner| &cluster.nodes[owner])
}

#[tokio::test]
async fn a_frozen_primary_does_not_stop_the_renewal_of_the_rest_of_a_batch() {
    let cluster = Cluster::start();
    let ([frozen, healthy], locker) = (two_primaries(&cluster), connect(cluster.url()).await);
    let request = locker.lock(["dead", "live"]).lease(2 * SECOND).on_lost(OnLost::Finish);
    let body = request.run(async |held| {
        frozen.process.freeze();
        held.lost().await;
        let renewals = healthy.calls("pexpire");
        eventually("the healthy key outlasts another lease", || {
            assert_eq!(healthy.keys(), ["lock:live"]);
            healthy.calls("pexpire") >= renewals + 3
        })
        .await;
        frozen.process.thaw();
    });
    soon(body).await.unwrap();
}

#[tokio::test]
async fn a_frozen_primary_fails_only_the_requests_that_need_it() {
    let cluster = Cluster::start();
    let locker = builder().response_timeout(2 * SECOND).connect(cluster.url()).await.unwrap();
    two_primaries(&cluster)[0].process.freeze();
    let (both, live) = tokio::join!(biased; locker.lock(["dead", "live"]), locker.lock(["live"]));
    assert_eq!(kind(both), Unavailable);
    live.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_frozen_primarys_backlog_holds_up_no_other_server() {
    let cluster = Cluster::start();
    let locker = connect(cluster.url()).await;
    two_primaries(&cluster)[0].process.freeze();
    let tagged = (0..5000).map(|index| format!("{{lock:dead}}{index}"));
    let stuck = [
        enqueue(&locker, locker.lock(tagged)).await,
        enqueue(&locker, locker.lock(["dead", "live"])).await,
    ];
    locker.lock(["live"]).run(async |_| ()).await.unwrap();
    assert!(!stuck.iter().any(|task| task.is_finished()));
}

#[tokio::test]
async fn requests_that_never_reached_a_server_leave_nothing_to_send_when_it_is_back() {
    let mut server = Server::start();
    server.process.kill();
    let locker = builder().response_timeout(2 * SECOND).connect_lazy(server.url()).unwrap();
    let results = join_all(numbered(2000).map(|key| locker.lock([key]).into_future())).await;
    assert!(results.into_iter().all(|result| kind(result) == Unavailable));
    server.restart();
    locker.ping().await.unwrap();
    locker.close().await;
    // A release would look for its keys. Only a fragment that was in flight when its request timed
    // out needs a release.
    let looked_for: u64 = server.info("keyspace_misses").unwrap();
    assert!(looked_for < 20, "{looked_for} keys");
}

#[tokio::test]
async fn a_helper_key_of_the_wrong_type_is_named_and_loses_no_hold() {
    for (helper, fix) in [("lines", "a hash"), ("fence", "a string")] {
        let server = Server::start();
        let locker = connect(server.url()).await;
        let guard = locker.lock(["held"]).lease(SHORT_LEASE).await.unwrap();
        let name = [b"lock:\xff", helper.as_bytes()].concat();
        server.run(("DEL", &name));
        server.run(("RPUSH", &name, "item"));
        let text =
            format!("\"lock:\\xff{helper}\" to be {fix}, but it has another type; delete it");
        assert_fails(locker.lock(["a"]).await, Rejected, &text);
        assert_eq!(server.keys(), ["lock:held"]);

        let renewals = server.calls("pexpire");
        eventually("the hold is renewed", || server.calls("pexpire") > renewals).await;
        server.run(("DEL", &name));
        locker.lock(["a"]).run(async |_| ()).await.unwrap();
        guard.release().await.unwrap();
    }
}

#[test]
fn the_child_of_a_fork_is_told_so_and_leaves_its_parents_locks_alone() {
    let server = Server::start();
    let mut worker = worker(&server.url(), "fork");
    for _ in ["lock", "ping", "list", "release"] {
        let line = worker.line().unwrap();
        assert!(line.starts_with(&format!("{Closed:?}")) && line.contains("forked"), "{line}");
    }
    assert_eq!(worker.line().unwrap(), "the parent still has [\"dropped\", \"released\"]");
    assert!(worker.wait().success());
}
