//! A server whose memory fills up during a hold.

use batchlock::ErrorKind::Rejected;
use testkit::{Server, eventually, soon};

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
async fn rows_are_renewed_and_removed_though_that_rewrites_their_key() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let permit = |label: &str| locker.lock_permit("a", 3).lease(SHORT_LEASE).label(label);
    let (large, small) = (permit(&"x".repeat(4096)).await.unwrap(), permit("").await.unwrap());
    server.run(("CONFIG", "SET", "maxmemory", 1));
    assert_fails(permit("").await, Rejected, "OOM");
    for guard in [large, small] {
        let renewals = server.calls("pexpire");
        eventually("it outlasts its lease", || server.calls("pexpire") >= renewals + 4).await;
        guard.release().await.unwrap();
    }
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn eviction_is_a_loss() {
    let server = Server::with("maxmemory-policy volatile-lru");
    let guard = connect(server.url()).await.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    server.run(("CONFIG", "SET", "maxmemory", 1));
    soon(guard.lost()).await;
    assert_fails(guard.release().await, batchlock::ErrorKind::Lost, "evicted");
}
