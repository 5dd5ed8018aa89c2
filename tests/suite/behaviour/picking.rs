//! `lock_any`, and `split`.

use std::cell::RefCell;
use std::collections::BTreeSet;

use batchlock::ErrorKind::{Busy, InvalidInput, Lost};
use batchlock::{Guard, Locker};
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

on_every_store! {
    lock_any_takes_the_first_free_keys,
    lock_any_skips_what_is_held_or_the_callers_own,
    lock_any_looks_past_thousands_of_held_keys,
    workers_that_ask_together_each_get_their_share,
    eight_workers_of_one_locker_drain_their_jobs,
    each_key_of_a_split_is_freed_with_its_own_guard,
    split_keys_are_lost_together,
    a_split_guard_lends_only_its_own_key,
    borrowed_and_lent_keys_can_be_split,
}

fn keys(guard: &Guard) -> String {
    Vec::from_iter(guard.keys()).join(" ")
}

async fn lock_any_takes_the_first_free_keys(locker: Locker) {
    let (candidates, mut guards) = (["e", "a", "e", "d", "b", "c"], Vec::new());
    for (at_most, expected) in [(0, ""), (2, "a e"), (1, "d"), (usize::MAX, "b c"), (9, "")] {
        let guard = locker.lock_any(candidates, at_most).await.unwrap();
        assert_eq!(keys(&guard), expected);
        assert!(guard.fences().all(|(_, fence)| fence > 0) && !guard.is_lost());
        guards.push(guard);
        let held: usize = guards.iter().map(|guard| guard.keys().len()).sum();
        assert_eq!(held_keys(&locker).await.len(), held);
    }
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    assert!(held_keys(&locker).await.is_empty());

    for request in
        [locker.lock_any(["a"], 1).shared(["b"]), locker.lock_any(["a"], 1).permit("b", 1)]
    {
        assert_fails(request.await, InvalidInput, "do not combine");
    }
    assert_fails(locker.lock_any(0.., 1).await, InvalidInput, "more than 10000 keys");
}

async fn lock_any_skips_what_is_held_or_the_callers_own(locker: Locker) {
    let _others = locker.lock(["a"]).shared(["b"]).permit("c", 5).await.unwrap();
    locker.try_set("d", "foreign", 600 * SECOND).await.unwrap();
    let pick = async |_| locker.lock_any(["a", "b", "c", "d", "e", "f"], 9).wait(FOR_EVER).await;
    assert_eq!(keys(&locker.lock(["e"]).run(pick).await.unwrap().unwrap()), "f");
}

async fn lock_any_looks_past_thousands_of_held_keys(locker: Locker) {
    let job = |number| format!("{{{}}}{number}", number / 1500);
    // The keys are detached, so that only the store knows that they are held.
    locker.lock((1..3100).map(job)).await.unwrap().detach(600 * SECOND).await.unwrap();
    let guard = locker.lock_any((0..5000).map(job), 3).await.unwrap();
    assert_eq!(keys(&guard), "{0}0 {2}3100 {2}3101");
}

async fn workers_that_ask_together_each_get_their_share(locker: Locker) {
    let pick = |worker: usize| locker.lock_any((0..100).map(|it| (it + 7 * worker) % 100), 2);
    let guards = try_join_all((0..50).map(|worker| pick(worker).into_future())).await.unwrap();
    assert_eq!(BTreeSet::from_iter(guards.iter().flat_map(Guard::keys)).len(), 100);
}

async fn eight_workers_of_one_locker_drain_their_jobs(locker: Locker) {
    drain_jobs([(); 8].map(|()| locker.clone()), 1500).await;
}

/// Each worker does the jobs that it has locked, unless they are already done. No job may have two
/// workers at once, and no worker may get nothing while many jobs are left.
pub async fn drain_jobs(workers: [Locker; 8], jobs: usize) {
    let (to_do, begun) =
        (RefCell::new(BTreeSet::from_iter(0..jobs)), RefCell::new(BTreeSet::new()));
    join_all(workers.iter().map(async |locker| {
        while !to_do.borrow().is_empty() {
            let front = Vec::from_iter(to_do.borrow().iter().copied().take(400));
            let guard = locker.lock_any(&front, 25).wait(FOR_EVER).await.unwrap();
            assert!(guard.keys().len() == 25 || front.len() < 400, "it got only {guard:?}");
            let work = guard.split().into_iter().map(async |guard| {
                let job: usize = keys(&guard).parse().unwrap();
                if to_do.borrow().contains(&job) {
                    assert!(begun.borrow_mut().insert(job), "job {job} was begun twice");
                    tokio::task::yield_now().await;
                    to_do.borrow_mut().remove(&job);
                }
                guard.release().await.unwrap();
            });
            join_all(work).await;
            tokio::task::yield_now().await;
        }
    }))
    .await;
    assert_eq!((begun.into_inner().len(), held_keys(&workers[0]).await.len()), (jobs, 0));
    assert!(workers.iter().all(|locker| locker.stats().busy() == 0));
}

async fn each_key_of_a_split_is_freed_with_its_own_guard(locker: Locker) {
    let batch = locker.lock(["d", "a"]).shared(["b"]).permit("c", 1).lease(SHORT_LEASE);
    let whole = batch.await.unwrap();
    let (before, fences) = (whole.held(), Vec::from_iter(whole.fences().map(|(_, it)| it)));
    let (parts, ()) = tokio::join!(biased; async { tokio::task::yield_now().await; whole.split() }, before.lost());
    assert_eq!(Vec::from_iter(parts.iter().map(keys)), ["a", "b", "c", "d"]);
    assert!(parts.iter().flat_map(Guard::fences).map(|(_, fence)| fence).eq(fences));
    assert!(before.is_lost() && parts.iter().all(|part| !part.is_lost()));

    let [a, b, c, d] = parts.try_into().unwrap();
    let (seen, waiter) = (a.held(), enqueue(&locker, locker.lock(["a"])).await);
    a.release().await.unwrap();
    seen.lost().await;
    let _next = waiter.await.unwrap().unwrap();
    drop(b);
    assert_eq!(kind(locker.lock(["d"]).wait(SHORT_LEASE * 3 / 2).await), Busy, "it is renewed");
    assert_eq!((held_keys(&locker).await.join(" "), locker.stats().held()), ("a c d".into(), 2));

    let (seen, [d]) = (d.held(), d.split().try_into().unwrap());
    assert!(seen.is_lost());
    d.release().await.and(c.release().await).unwrap();
    assert_eq!((held_keys(&locker).await.join(" "), locker.stats().held()), ("a".into(), 1));
    assert!(locker.lock([""; 0]).await.unwrap().split().is_empty() && locker.stats().held() == 1);
}

async fn split_keys_are_lost_together(locker: Locker) {
    let batch = || locker.lock(["a", "b"]).shared(["c"]);
    let [a, b, c] = batch().await.unwrap().split().try_into().unwrap();
    a.release().await.unwrap();
    let (_, forced) = tokio::join!(b.lost(), locker.force_release(["c"]));
    assert_eq!((forced.unwrap(), held_keys(&locker).await), (1, vec!["b".to_owned()]));
    assert_eq!((kind(c.release().await), kind(b.release().await)), (Lost, Lost));
    assert_eq!((held_keys(&locker).await.len(), locker.stats().lost()), (0, 1));

    let mut parts = batch().max_hold(SECOND).await.unwrap().split();
    parts.pop();
    let _next = locker.lock(["a", "b", "c"]).await.unwrap();
    assert!(parts.iter().all(Guard::is_lost));
}

async fn a_split_guard_lends_only_its_own_key(locker: Locker) {
    let [a, b] = locker.lock(["a", "b"]).await.unwrap().split().try_into().unwrap();
    assert_eq!(kind(a.lend(locker.try_lock(["b"])).await), Busy);
    let borrower = a.lend(locker.try_lock(["a"])).await.unwrap();
    a.release().await.and(b.release().await).unwrap();
    assert_eq!(held_keys(&locker).await, ["a"]);
    borrower.release().await.unwrap();
    assert!(held_keys(&locker).await.is_empty());
}

async fn borrowed_and_lent_keys_can_be_split(locker: Locker) {
    let lender = locker.lock(["a", "b"]).await.unwrap();
    let borrower = lender.lend(locker.lock(["a", "b", "c"])).await.unwrap();
    let [a, b, c] = borrower.split().try_into().unwrap();
    let [lent_a, lent_b] = lender.split().try_into().unwrap();
    let ends = [(a, "a b c"), (lent_b, "a b c"), (lent_a, "b c"), (c, "b"), (b, "")];
    for (guard, left) in ends {
        guard.release().await.unwrap();
        assert_eq!(held_keys(&locker).await.join(" "), left);
    }
}
