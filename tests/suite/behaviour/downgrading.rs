use batchlock::ErrorKind::{Busy, Lost};
use batchlock::Mode::{Exclusive, Shared};
use batchlock::{Guard, Locker, Mode, OnLost};

use crate::support::*;

on_every_store!(
    the_key_becomes_shared_with_a_new_fence_and_waiting_readers_enter,
    only_the_keys_that_are_read_stay_held,
    the_next_request_after_a_dropped_writer_finds_the_key_shared,
    a_key_is_downgraded_only_when_its_last_writer_ends,
    the_reader_is_renewed_and_outlives_the_writers_max_hold,
    it_works_for_a_split_a_kept_key_and_a_reader_that_detaches,
    a_key_that_is_gone_is_not_brought_back,
);

async fn write_and_read(locker: &Locker) -> (Guard, Guard) {
    let writer = locker.lock(["a"]).await.unwrap();
    let reader = writer.lend(locker.lock_shared(["a"]).label("reader")).await.unwrap();
    (writer, reader)
}

async fn modes(locker: &Locker) -> Vec<(String, Mode)> {
    locker.list("", 9).await.unwrap().iter().map(|it| (it.key().into(), it.mode())).collect()
}

async fn the_key_becomes_shared_with_a_new_fence_and_waiting_readers_enter(locker: Locker) {
    let (writer, reader) = write_and_read(&locker).await;
    let (written, token) = (writer.fence("a"), reader.fence_token());
    let next_reader = enqueue(&locker, locker.lock_shared(["a"])).await;
    let next_writer = enqueue(&locker, locker.lock(["a"])).await;
    writer.release().await.unwrap();
    let (next_reader, read) = (next_reader.await.unwrap().unwrap(), reader.fence("a"));
    assert!(read > written && next_reader.fence("a") == read && reader.fence_token() != token);
    assert_eq!(locker.holders(["a"]).await.unwrap()[0].label(), Some("reader"));
    next_reader.release().await.unwrap();
    assert!(!next_writer.is_finished());
    reader.release().await.unwrap();
    assert!(next_writer.await.unwrap().unwrap().fence("a") > read);
}

async fn only_the_keys_that_are_read_stay_held(locker: Locker) {
    let body = async |_| {
        let reader = locker.lock_shared(["a", "c"]).await.unwrap();
        (reader, locker.lock(["d"]).await.unwrap())
    };
    let _guards = locker.lock(["a", "b", "c", "d"]).run(body).await.unwrap();
    assert_eq!(
        modes(&locker).await,
        [("a".into(), Shared), ("c".into(), Shared), ("d".into(), Exclusive)]
    );
}

async fn the_next_request_after_a_dropped_writer_finds_the_key_shared(locker: Locker) {
    let (writer, reader) = write_and_read(&locker).await;
    let written = writer.fence("a");
    drop(writer);
    assert!(locker.lock_shared(["a"]).wait(NO_WAIT).await.unwrap().fence("a") > written);
    drop(reader);

    let (writer, reader) = write_and_read(&locker).await;
    drop((writer, reader));
    locker.try_lock(["a"]).await.unwrap().release().await.unwrap();

    let writer = locker.lock(["a"]).await.unwrap();
    let reader = writer.lend(locker.lock_shared(["a"])).await.unwrap();
    let nested = locker.lock_shared(["a"]).on_lost(OnLost::Fail).run(async |_| drop(writer));
    reader.lend(nested).await.and(reader.release().await).unwrap();
}

async fn a_key_is_downgraded_only_when_its_last_writer_ends(locker: Locker) {
    let outer = locker.lock(["a"]).await.unwrap();
    let inner = outer.lend(locker.lock(["a"])).await.unwrap();
    let _reader = inner.lend(locker.lock_shared(["a"])).await.unwrap();
    inner.release().await.unwrap();
    assert_eq!(kind(locker.lock_shared(["a"]).wait(NO_WAIT).await), Busy);
    outer.release().await.unwrap();
    assert_eq!(modes(&locker).await, [("a".into(), Shared)]);
}

async fn the_reader_is_renewed_and_outlives_the_writers_max_hold(locker: Locker) {
    let writer = locker.lock(["a"]).lease(SHORT_LEASE).max_hold(SHORT_LEASE).await.unwrap();
    let reader = writer.lend(locker.lock_shared(["a"])).await.unwrap();
    writer.release().await.unwrap();
    assert_eq!(kind(locker.lock(["a"]).wait(2 * SHORT_LEASE).await), Busy);
    reader.release().await.unwrap();
}

async fn it_works_for_a_split_a_kept_key_and_a_reader_that_detaches(locker: Locker) {
    let [a, b] =
        locker.lock(["a", "b"]).keep(600 * SECOND).await.unwrap().split().try_into().unwrap();
    let [reader] = a.lend(locker.lock_shared(["a"])).await.unwrap().split().try_into().unwrap();
    a.release().await.unwrap();
    assert!(reader.fence("a") > b.fence("b"));
    let ticket = reader.detach(600 * SECOND).await.unwrap();
    assert_eq!(modes(&locker).await, [("a".into(), Shared), ("b".into(), Exclusive)]);
    locker
        .lock_shared(["a"])
        .resume(ticket)
        .await
        .unwrap()
        .release()
        .await
        .and(b.release().await)
        .unwrap();
}

async fn a_key_that_is_gone_is_not_brought_back(locker: Locker) {
    let (writer, reader) = write_and_read(&locker).await;
    locker.force_release(["a"]).await.unwrap();
    assert_eq!((kind(writer.release().await), reader.is_lost()), (Lost, true));
    assert!(modes(&locker).await.is_empty());
}
