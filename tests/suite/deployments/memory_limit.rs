//! A server whose memory fills up during a hold.

use batchlock::ErrorKind::Rejected;
use testkit::{Server, eventually};

use crate::support::*;

#[tokio::test]
async fn without_eviction_acquires_are_rejected_while_holds_go_on() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a", "b"]).lease(SHORT_LEASE).await.unwrap();
    server.run(("CONFIG", "SET", "maxmemory", 1));
    assert_fails(locker.lock(["c", "d"]).await, Rejected, "OOM");
    let renewals = server.calls("pexpire");
    eventually("it outlasts its lease", || server.calls("pexpire") >= renewals + 8).await;
    guard.release().await.unwrap();
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn shares_are_renewed_downgraded_and_removed_though_that_writes_to_their_key() {
    let server = Server::start();
    server.add_user(false);
    let (one, other) =
        (connect(server.url()).await, connect(testkit::as_user(&server.url())).await);
    let permit = |locker: &batchlock::Locker| locker.lock_permit("a", 3).lease(SHORT_LEASE);
    let writer = one.lock(["b"]).lease(SHORT_LEASE).await.unwrap();
    let reader = writer.lend(one.lock_shared(["b"])).await.unwrap();
    let guards = [permit(&one).await.unwrap(), permit(&other).await.unwrap(), reader];
    server.run(("CONFIG", "SET", "maxmemory", 1));
    assert_fails(permit(&one).await, Rejected, "OOM");
    writer.release().await.unwrap();
    let renewals = server.calls("zadd");
    eventually("they outlast their lease", || server.calls("zadd") >= renewals + 12).await;
    for guard in guards {
        guard.release().await.unwrap();
    }
    assert!(server.keys().is_empty());
}
