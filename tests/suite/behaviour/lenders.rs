//! A borrower depends on a lender only for the keys that it has from it, and only while it has them.

use batchlock::ErrorKind::Busy;
use batchlock::{Locker, OnLost};

use crate::support::*;

on_every_store! {
    a_lenders_max_hold_frees_only_the_keys_that_it_lent,
    a_borrower_is_not_lost_with_a_hold_that_it_has_no_key_from,
    a_borrower_is_not_lost_with_the_rest_of_a_split_lender,
    the_rest_of_a_split_borrower_is_not_lost_with_its_lender,
    a_nested_guard_lends_what_its_outer_guards_still_hold,
}

on_a_quorum! {
    a_lenders_max_hold_frees_only_the_keys_that_it_lent,
    a_borrower_is_not_lost_with_a_hold_that_it_has_no_key_from,
    the_rest_of_a_split_borrower_is_not_lost_with_its_lender,
}

async fn a_lenders_max_hold_frees_only_the_keys_that_it_lent(locker: Locker) {
    let finishing = |keys: &[&str]| locker.lock(keys).on_lost(OnLost::Finish);
    let innermost = async |held: batchlock::Held| {
        held.lost().await;
        // A spawned request borrows nothing, so it waits until the key has been freed.
        let elsewhere = |request: batchlock::Request| tokio::spawn(request.into_future());
        let _outer = elsewhere(locker.lock(["outer"])).await.unwrap().unwrap();
        for key in ["own", "deep"] {
            assert_eq!(kind(elsewhere(locker.try_lock([key])).await.unwrap()), Busy);
        }
        assert_eq!(held_keys(&locker).await, ["deep", "outer", "own"]);
    };
    let inner = async |_| finishing(&["outer", "own", "deep"]).run(innermost).await;
    let outer = async |_| finishing(&["outer", "own"]).run(inner).await;
    finishing(&["outer"]).max_hold(2 * SECOND).run(outer).await.unwrap().unwrap().unwrap();
    locker.try_lock(["outer", "own", "deep"]).await.unwrap().release().await.unwrap();
}

async fn a_borrower_is_not_lost_with_a_hold_that_it_has_no_key_from(locker: Locker) {
    let first = locker.lock(["a"]).await.unwrap();
    let middle = first.lend(locker.lock(["a", "b"])).await.unwrap();
    let (of_a, of_b) =
        middle.lend(async { (locker.lock(["a"]).await, locker.lock(["b"]).await) }).await;
    middle.release().await.unwrap();
    locker.force_release(["a"]).await.unwrap();
    tokio::join!(first.lost(), of_a.as_ref().unwrap().lost());
    of_b.unwrap().release().await.unwrap();
}

async fn a_borrower_is_not_lost_with_the_rest_of_a_split_lender(locker: Locker) {
    let [a, r] = locker.lock(["a"]).shared(["r"]).await.unwrap().split().try_into().unwrap();
    let borrower = a.lend(locker.lock(["a"])).await.unwrap();
    a.release().await.unwrap();
    locker.force_release(["r"]).await.unwrap();
    r.lost().await;
    borrower.release().await.unwrap();
}

async fn the_rest_of_a_split_borrower_is_not_lost_with_its_lender(locker: Locker) {
    let lender = locker.lock(["a"]).await.unwrap();
    let [a, own] =
        lender.lend(locker.lock(["a", "own"])).await.unwrap().split().try_into().unwrap();
    a.release().await.unwrap();
    locker.force_release(["a"]).await.unwrap();
    lender.lost().await;
    own.release().await.unwrap();
}

async fn a_nested_guard_lends_what_its_outer_guards_still_hold(locker: Locker) {
    let [a, sibling] = locker.lock(["a", "sibling"]).await.unwrap().split().try_into().unwrap();
    let (mut b, mut c) = (locker.lock(["b"]).await.unwrap(), locker.lock(["c"]).await.unwrap());
    b.nest_in(&a);
    c.nest_in(&b);
    let in_a_body = async |_| c.lend(locker.try_lock(["a", "b", "c", "body"])).await.map(drop);
    locker.lock(["body"]).run(in_a_body).await.unwrap().unwrap();
    assert_eq!(kind(c.lend(locker.try_lock(sibling.keys())).await), Busy);

    b.release().await.unwrap();
    let _rival = locker.lock(["b"]).await.unwrap();
    assert_eq!(kind(c.lend(locker.try_lock(["b"])).await), Busy);
    c.lend(locker.try_lock(["a"])).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_guard_of_another_locker_lends_nothing() {
    let (ours, theirs) = (Locker::in_memory(), Locker::in_memory());
    // Each is its locker's first request, so only their lockers tell them apart.
    let (_unrelated, outer) = (ours.lock(["a"]).await.unwrap(), theirs.lock(["a"]).await.unwrap());
    let mut inner = ours.lock(["b"]).await.unwrap();
    inner.nest_in(&outer);
    assert_eq!(kind(inner.lend(ours.try_lock(["a"])).await), Busy);
}

#[tokio::test]
async fn a_long_chain_of_nested_guards_can_end_outermost_first() {
    let locker = Locker::in_memory();
    let mut innermost = locker.lock([0]).await.unwrap();
    for key in 1..50_000 {
        let mut next = locker.lock([key]).await.unwrap();
        next.nest_in(&innermost);
        innermost = next;
    }
    drop(innermost);
    assert!(held_keys(&locker).await.is_empty());
}
