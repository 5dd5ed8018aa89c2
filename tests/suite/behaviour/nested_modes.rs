//! The table of what a nested request gets, by its mode and that of the body around it.

use std::pin::pin;

use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::Locker;
use batchlock::Mode::{self, Exclusive, Permit, Shared};
use futures_util::poll;

use crate::support::*;

on_every_store! {
    exclusive_inside_exclusive_borrows_alone,
    permit_inside_exclusive_borrows_alone,
    permit_inside_permit_borrows_that_one_alone,
    shared_inside_exclusive_borrows_beside_other_readers,
    shared_inside_shared_borrows_even_past_a_waiting_writer,
    the_other_four_are_errors_at_once,
    the_innermost_body_counts,
    mere_waiters_hold_a_nested_reader_back_only_for_a_while,
}

/// Two siblings: the first borrows, and the second gets in beside it or after it.
async fn assert_borrows(locker: &Locker, outer: Mode, inner: Mode, is_alone: bool) {
    let lender = in_mode(locker, "a", outer).await.unwrap();
    let nested = || lender.lend(in_mode(locker, "a", inner).wait(NO_WAIT));
    let first = nested().await.unwrap();
    assert_eq!(first.fence("a"), lender.fence("a"));
    let second = nested().await;
    assert_eq!(second.as_ref().err().map(|it| it.kind()), is_alone.then_some(Busy));
    let [holder] = &locker.holders(["a"]).await.unwrap()[..] else { panic!("it took another") };
    assert_eq!(holder.mode(), outer);

    drop((first, second));
    let last = nested().await.unwrap();
    lender.release().await.unwrap();
    assert_eq!(kind(locker.try_lock(["a"]).await), Busy, "a borrower keeps the key");
    last.release().await.unwrap();
    assert!(held_keys(locker).await.is_empty());
}

async fn exclusive_inside_exclusive_borrows_alone(locker: Locker) {
    assert_borrows(&locker, Exclusive, Exclusive, true).await;
}

async fn permit_inside_exclusive_borrows_alone(locker: Locker) {
    assert_borrows(&locker, Exclusive, Permit, true).await;
}

async fn permit_inside_permit_borrows_that_one_alone(locker: Locker) {
    assert_borrows(&locker, Permit, Permit, true).await;

    let (one, other) = (locker.lock_permit("a", 2).await, locker.lock_permit("a", 2).await);
    let borrow = async |lender: &batchlock::Guard| {
        lender.lend(locker.lock_permit("a", 1).wait(NO_WAIT)).await.unwrap()
    };
    let _each_lends_its_own = (borrow(&one.unwrap()).await, borrow(&other.unwrap()).await);
}

async fn shared_inside_exclusive_borrows_beside_other_readers(locker: Locker) {
    assert_borrows(&locker, Exclusive, Shared, false).await;

    let lender = locker.lock(["a"]).await.unwrap();
    let reader = lender.lend(locker.lock_shared(["a"])).await.unwrap();
    assert_eq!(kind(locker.lock_shared(["a"]).wait(NO_WAIT).await), Busy, "a stranger got in");
    let mut writer = pin!(lender.lend(locker.lock(["a"])));
    let mut later = pin!(lender.lend(locker.lock_shared(["a"])));
    for _ in 0..2 {
        assert!(poll!(&mut writer).is_pending() && poll!(&mut later).is_pending());
    }
    lender.lend(reader.lend(locker.lock_shared(["a"]).wait(NO_WAIT))).await.map(drop).unwrap();
    drop(reader);
    let writer = writer.await.unwrap();
    assert!(poll!(&mut later).is_pending());
    drop(writer);
    later.await.unwrap().release().await.unwrap();
}

async fn shared_inside_shared_borrows_even_past_a_waiting_writer(locker: Locker) {
    assert_borrows(&locker, Shared, Shared, false).await;

    let reader = locker.lock_shared(["a"]).await.unwrap();
    let writer = enqueue(&locker, locker.lock(["a"])).await;
    let mut nested = Box::pin(reader.lend(locker.lock_shared(["a"])));
    // It needs no call, though it may yield once.
    let borrowed = match poll!(&mut nested) {
        std::task::Poll::Pending => poll!(&mut nested),
        ready => ready,
    };
    assert!(matches!(borrowed, std::task::Poll::Ready(Ok(_))) && !writer.is_finished());
}

async fn the_other_four_are_errors_at_once(locker: Locker) {
    let _elsewhere = locker.lock(["0"]).await.unwrap();
    for (outer, inner) in
        [(Shared, Exclusive), (Permit, Exclusive), (Permit, Shared), (Shared, Permit)]
    {
        let body = async |_| in_mode(&locker, "a", inner).shared(["0", "b"]).wait(FOR_EVER).await;
        let nested = in_mode(&locker, "a", outer).run(body).await.unwrap();
        assert_fails(nested, InvalidInput, "make the outer request exclusive");
        assert_eq!(held_keys(&locker).await, ["0"]);
    }
}

async fn the_innermost_body_counts(locker: Locker) {
    let write = async |_| locker.lock(["a"]).await;
    let read = async |_| locker.lock_shared(["a"]).run(write).await.unwrap();
    assert_eq!(kind(locker.lock(["a"]).run(read).await.unwrap()), InvalidInput);
}

/// The writer waits for a reader, which waits for the nested one's ancestor.
async fn mere_waiters_hold_a_nested_reader_back_only_for_a_while(locker: Locker) {
    for mode in [Shared, Permit] {
        let (outer, reader) = (locker.lock(["outer"]).await, in_mode(&locker, "a", mode).await);
        let writer = enqueue(&locker, locker.lock(["a"])).await;
        // A nested request counts as a second older.
        assert_eq!(kind(in_mode(&locker, "a", mode).wait(SECOND * 11 / 10).await), Busy);
        let nested = outer.unwrap().lend(in_mode(&locker, "a", mode).wait(FOR_EVER)).await.unwrap();
        assert!(!writer.is_finished());
        drop((reader, nested));
        writer.await.unwrap().unwrap().release().await.unwrap();
    }
}
