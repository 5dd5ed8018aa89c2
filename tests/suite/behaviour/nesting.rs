use std::future::pending;

use batchlock::ErrorKind::{Busy, Lost};
use batchlock::{Locker, OnLost};
use tokio::task::LocalSet;

use crate::support::*;

on_every_store! {
    only_a_nested_call_enters_freely,
    a_borrower_takes_and_frees_only_new_keys,
    a_borrower_that_outlives_its_lender_keeps_the_key,
    a_borrower_that_outlives_its_lender_keeps_to_its_max_hold,
    a_borrower_is_lost_with_its_lender,
    nested_requests_go_first,
}

on_a_quorum! {
    only_a_nested_call_enters_freely,
    a_borrower_takes_and_frees_only_new_keys,
    a_borrower_is_lost_with_its_lender,
    nested_requests_go_first,
}

async fn only_a_nested_call_enters_freely(locker: Locker) {
    let two_branches = async || {
        let (first, second) = tokio::join!(biased; locker.try_lock(["a"]), locker.try_lock(["a"]));
        assert_eq!(kind(second), Busy);
        first.unwrap().release().await.unwrap();
    };
    two_branches().await;
    let body = locker.lock(["a"]).run(async |_| {
        two_branches().await;
        let request = || locker.try_lock(["a"]).into_future();
        assert_eq!(kind(tokio::spawn(request()).await.unwrap()), Busy);
        let local = LocalSet::new();
        assert_eq!(kind(local.run_until(local.spawn_local(request())).await.unwrap()), Busy);
        locker.try_lock(["a"]).run(async |_| request().await.is_ok()).await.unwrap()
    });
    assert!(body.await.unwrap());
}

async fn a_borrower_takes_and_frees_only_new_keys(locker: Locker) {
    let outer = locker.lock(["a", "b"]).await.unwrap();
    let inner = outer.lend(locker.try_lock(["b", "c"]).lease(SHORT_LEASE)).await.unwrap();
    assert_eq!(inner.fence("b"), outer.fence("b"));
    assert_eq!(held_keys(&locker).await, ["a", "b", "c"]);
    assert!(locker.holders(["b"]).await.unwrap()[0].ttl().unwrap() > SHORT_LEASE);
    inner.release().await.unwrap();
    assert_eq!(held_keys(&locker).await, ["a", "b"]);
    outer.release().await.unwrap();
}

async fn a_borrower_that_outlives_its_lender_keeps_the_key(locker: Locker) {
    let lender = locker.lock(["a", "b"]).lease(SHORT_LEASE);
    let borrower = lender.run(async |_| locker.lock(["a"]).await.unwrap()).await.unwrap();
    assert_eq!(kind(locker.lock(["a"]).wait(SHORT_LEASE * 3 / 2).await), Busy);
    assert_eq!(held_keys(&locker).await, ["a"]);
    borrower.release().await.unwrap();
    assert!(held_keys(&locker).await.is_empty());
}

async fn a_borrower_that_outlives_its_lender_keeps_to_its_max_hold(locker: Locker) {
    let borrow =
        async |_| tokio::try_join!(locker.lock(["a"]).max_hold(SECOND), locker.lock(["b"]));
    let (stuck, unlimited) = locker.lock(["a", "b"]).run(borrow).await.unwrap().unwrap();
    let next = locker.lock(["a"]).await.unwrap();
    assert!(stuck.is_lost() && next.fence("a") > stuck.fence("a"));
    assert_fails(stuck.release().await, Lost, "max_hold");
    next.release().await.and(unlimited.release().await).unwrap();
}

async fn a_borrower_is_lost_with_its_lender(locker: Locker) {
    let lose_the_lender = async |_| {
        locker.force_release(["top"]).await.unwrap();
        pending::<()>().await;
    };
    let top = locker.lock(["top", "a"]).await.unwrap();
    let middle = top.lend(locker.lock(["a", "b"])).await.unwrap();
    assert_eq!(kind(middle.lend(locker.lock(["b"]).run(lose_the_lender)).await), Lost);
    assert_eq!(kind(top.lend(locker.lock(["a"]).on_lost(OnLost::Finish)).await), Lost);
    drop((top, middle));

    let outer = locker
        .lock(["top"])
        .run(async |_| locker.lock(["top"]).on_lost(OnLost::Finish).run(lose_the_lender).await);
    assert_eq!(kind(outer.await), Lost, "any cancel wins");

    let lender = locker.lock(["a"]).await.unwrap();
    lender.lend(locker.lock(["a"]).max_hold(SECOND)).await.unwrap().lost().await;
    lender.release().await.expect("a borrower's loss is not its lender's");
    assert!(held_keys(&locker).await.is_empty());
}

async fn nested_requests_go_first(locker: Locker) {
    let (outer, blocker) =
        (locker.lock(["outer"]).await.unwrap(), locker.lock(["a"]).await.unwrap());
    let older = enqueue(&locker, locker.lock(["a"])).await;
    let (nested, ()) =
        tokio::join!(biased; outer.lend(locker.lock(["a"])), async { drop(blocker) });
    let fence = nested.unwrap().fence("a");
    assert!(older.await.unwrap().unwrap().fence("a") > fence);
}
