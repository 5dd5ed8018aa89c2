//! A downgrade, as other lockers see it and under faults.

use batchlock::ErrorKind::{Busy, Lost};
use batchlock::{Guard, Locker};
use testkit::{Server, eventually, soon};

use crate::support::*;

async fn write_and_read(locker: &Locker) -> (Guard, Guard) {
    let writer = locker.lock(["a"]).await.unwrap();
    let reader = writer.lend(locker.lock_shared(["a"])).await.unwrap();
    (writer, reader)
}

#[tokio::test]
async fn other_lockers_readers_enter_and_their_writer_does_not() {
    let server = Server::start();
    let [locker, reading, writing] = lockers(server.url()).await;
    let (writer, reader) = write_and_read(&locker).await;
    let next_reader = enqueue(&reading, reading.lock_shared(["a"])).await;
    eventually("the reader waits", || rows(&server, "a") == 1).await;
    let next_writer = enqueue(&writing, writing.lock(["a"])).await;
    eventually("the writer waits", || rows(&server, "a") == 2).await;
    writer.release().await.unwrap();
    soon(next_reader).await.unwrap().unwrap().release().await.unwrap();
    assert!(!next_writer.is_finished() && shares(&server, "a") == 1);
    reader.release().await.unwrap();
    drop(soon(next_writer).await.unwrap().unwrap());
}

#[tokio::test]
async fn a_downgrade_whose_reply_is_lost_takes_effect_once() {
    let (server, relay, locker) = relayed().await;
    let (writer, reader) = write_and_read(&locker).await;
    relay.lose_reply_to("lock:a");
    writer.release().await.unwrap();
    assert_eq!(shares(&server, "a"), 1);
    reader.release().await.unwrap();
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn a_downgrade_that_finds_another_holder_loses_both_and_leaves_that_alone() {
    let server = Server::start();
    let (writer, reader) = write_and_read(&connect(server.url()).await).await;
    server.run(("SET", "lock:a", "theirs"));
    assert_eq!((kind(writer.release().await), kind(reader.release().await)), (Lost, Lost));
    assert_eq!(server.get::<String>(("GET", "lock:a")), "theirs");
}

#[tokio::test]
async fn a_downgraded_key_displaces_its_own_exclusive_record_from_a_snapshot() {
    let mut server = Server::start();
    let (writer, reader) = write_and_read(&connect(server.url()).await).await;
    server.run("SAVE");
    writer.release().await.unwrap();
    server.restart_from_snapshot();
    eventually("it is restored", || server.get::<String>(("TYPE", "lock:a")) == "zset").await;
    reader.release().await.unwrap();
}

#[tokio::test]
async fn a_downgrade_in_a_grace_does_not_stop_others_from_restoring() {
    let mut server = Server::start();
    let relay = testkit::Relay::to(&server);
    let (locker, late) =
        (connect(server.url() + "?grace=3s").await, connect(relay.url() + "?grace=3s").await);
    let ((writer, reader), other) =
        (write_and_read(&locker).await, late.lock(["b"]).await.unwrap());
    let written = writer.fence("a");
    relay.cut();
    server.restart();
    writer.release().await.unwrap();
    relay.mend();
    eventually("both are restored", || server.keys() == ["lock:a", "lock:b"]).await;
    assert!(locker.lock_shared(["a"]).await.unwrap().fence("a") > written);
    assert_eq!(kind(late.try_lock(["a"]).await), Busy);
    reader.release().await.and(other.release().await).unwrap();
}
