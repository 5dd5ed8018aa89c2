//! Keys that stay with a locker between its requests.

use std::time::Duration;

use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::Mode::{Exclusive, Permit, Shared};
use batchlock::{Locker, Request};
use testkit::soon;

use crate::support::*;

on_every_store!(
    a_kept_key_changes_hands_under_its_first_record,
    fences_go_on_growing_when_a_lease_has_none_left,
    a_kept_key_has_one_holder_at_a_time_in_order,
    readers_of_a_kept_key_share_its_lease,
    a_kept_key_is_released_when_its_time_is_up,
    a_body_that_outlasts_the_time_holds_on_and_then_releases,
    any_other_request_has_an_idle_key_released,
    permits_and_requests_with_a_max_hold_never_keep,
    a_keep_over_a_third_of_the_lease_is_refused,
    a_key_that_was_forced_free_is_not_handed_on,
    a_kept_key_is_lent_split_and_detached_like_any_other,
);

/// Outlasts any test, and is within a third of the lease.
pub const LONG: Duration = Duration::from_secs(1000);

/// Makes sure that the next grant of `keys` has a thousand fences: one for each µs since the last.
pub async fn save_up_fences(locker: &Locker, keys: &[&str]) {
    locker.lock(keys).keep(Duration::ZERO).await.unwrap().release().await.unwrap();
    tokio::time::sleep(2 * MS).await;
}

/// Takes and ends a request, and returns the fence of "a".
pub async fn cycle(request: Request) -> u64 {
    request.run(async |held| held.fence("a").unwrap()).await.unwrap()
}

/// The values under "a". Each names its lease.
async fn records(locker: &Locker) -> Vec<String> {
    let holders = locker.holders(["a"]).await.unwrap();
    holders.iter().map(|holder| holder.value().unwrap().to_owned()).collect()
}

async fn a_kept_key_changes_hands_under_its_first_record(locker: Locker) {
    save_up_fences(&locker, &["a", "b"]).await;
    let mut fences = vec![cycle(locker.lock(["a", "b"]).keep(LONG).label("first")).await];
    let first = records(&locker).await;
    for keys in [&["a"][..], &["a", "b"]].repeat(50) {
        fences.push(cycle(locker.lock(keys).keep(MS).label("later")).await);
    }
    assert!(fences.is_sorted_by(|a, b| a < b), "{fences:?}");
    assert!(records(&locker).await == first && first[0].ends_with(" first"), "{first:?}");
    assert_eq!((locker.stats().held(), locker.stats().granted()), (0, 102));
}

async fn fences_go_on_growing_when_a_lease_has_none_left(locker: Locker) {
    let mut fences = Vec::new();
    for turn in 0..3500 {
        let keep = if turn % 1200 == 1199 { Duration::ZERO } else { LONG };
        fences.push(cycle(locker.lock(["a"]).keep(keep)).await);
    }
    assert!(fences.is_sorted_by(|a, b| a < b));
}

async fn a_kept_key_has_one_holder_at_a_time_in_order(locker: Locker) {
    save_up_fences(&locker, &["a"]).await;
    let mut guard = locker.lock(["a"]).keep(LONG).await.unwrap();
    assert_eq!(kind(locker.try_lock(["a"]).keep(LONG).await), Busy);
    let mut waiters = Vec::new();
    for keep in [LONG, LONG, Duration::ZERO, LONG, LONG] {
        waiters.push(enqueue(&locker, locker.lock(["a"]).keep(keep)).await);
    }
    for waiter in waiters {
        let fence = guard.fence("a");
        guard.release().await.unwrap();
        guard = soon(waiter).await.unwrap().unwrap();
        assert!(guard.fence("a") > fence && locker.stats().held() == 1);
    }
}

async fn readers_of_a_kept_key_share_its_lease(locker: Locker) {
    let read = || locker.lock_shared(["a"]).keep(LONG);
    let (fence, first) = (cycle(read()).await, records(&locker).await);
    let readers = [read().await.unwrap(), read().await.unwrap()];
    assert!(readers.iter().all(|reader| reader.fence("a") == Some(fence)));
    assert!(first.len() == 1 && records(&locker).await == first);

    let writer = enqueue(&locker, locker.lock(["a"]).keep(LONG)).await;
    assert_eq!(kind(read().wait(NO_WAIT).await), Busy);
    drop(readers);
    assert!(writer.await.unwrap().unwrap().fence("a") > Some(fence));
}

async fn a_kept_key_is_released_when_its_time_is_up(locker: Locker) {
    for mode in [Exclusive, Shared] {
        cycle(in_mode(&locker, "a", mode).keep(20 * MS)).await;
        while !records(&locker).await.is_empty() {}
    }
}

async fn a_body_that_outlasts_the_time_holds_on_and_then_releases(locker: Locker) {
    for mode in [Exclusive, Shared] {
        let guard = in_mode(&locker, "a", mode).keep(50 * MS).await.unwrap();
        // This key is kept for the same time, but is taken later, so it is released later.
        locker.lock(["b"]).keep(50 * MS).await.unwrap().release().await.unwrap();
        while held_keys(&locker).await != ["a"] {}
        guard.release().await.unwrap();
        assert!(records(&locker).await.is_empty());
    }
}

async fn any_other_request_has_an_idle_key_released(locker: Locker) {
    for (mode, other_mode) in [(Exclusive, Shared), (Shared, Exclusive)] {
        let others = [
            in_mode(&locker, "a", mode),
            in_mode(&locker, "a", mode).keep(LONG).lease(3 * LONG),
            in_mode(&locker, "a", mode).keep(LONG).max_hold(LONG),
            in_mode(&locker, "a", other_mode).keep(LONG),
            in_mode(&locker, "a", Permit).keep(LONG),
            locker.lock_any(["a"], 1).keep(LONG),
        ];
        for other in others {
            save_up_fences(&locker, &["a"]).await;
            let fence = cycle(in_mode(&locker, "a", mode).keep(LONG).label("kept")).await;
            let guard = other.wait(NO_WAIT).label("other").await.unwrap();
            let holders = locker.holders(["a"]).await.unwrap();
            assert_eq!(Vec::from_iter(holders.iter().map(|it| it.label())), [Some("other")]);
            assert!(guard.fence("a") > Some(fence));
        }
    }
    cycle(locker.lock(["a"]).keep(LONG)).await;
    assert!(locker.try_set("a", "done", LONG).await.unwrap());
}

async fn permits_and_requests_with_a_max_hold_never_keep(locker: Locker) {
    cycle(locker.lock(["a"]).keep(LONG).max_hold(LONG)).await;
    assert!(held_keys(&locker).await.is_empty());
    cycle(locker.lock_permit("a", 2).shared(["b"]).keep(LONG)).await;
    assert_eq!(held_keys(&locker).await, ["b"]);
}

async fn a_keep_over_a_third_of_the_lease_is_refused(locker: Locker) {
    let request = |keep| locker.lock(["a"]).keep(keep).lease(3 * LONG);
    for keep in [LONG + MS, FOR_EVER] {
        assert_fails(request(keep).await, InvalidInput, "over a third of the lease of 3000s");
    }
    assert!(held_keys(&locker).await.is_empty());
    cycle(request(LONG)).await;
}

async fn a_key_that_was_forced_free_is_not_handed_on(locker: Locker) {
    for (mode, is_in_use) in
        [(Exclusive, false), (Exclusive, true), (Shared, false), (Shared, true)]
    {
        save_up_fences(&locker, &["a"]).await;
        let request = || in_mode(&locker, "a", mode).keep(LONG);
        cycle(request()).await;
        let guard = Some(request().await.unwrap()).filter(|_| is_in_use);
        assert_eq!(locker.force_release(["a"]).await.unwrap(), 1);
        assert!(guard.as_ref().is_none_or(|guard| guard.is_lost()));
        let next = request().await.unwrap();
        assert!(!next.is_lost() && records(&locker).await.len() == 1);
    }
}

async fn a_kept_key_is_lent_split_and_detached_like_any_other(locker: Locker) {
    save_up_fences(&locker, &["a", "b"]).await;
    let request = || locker.lock(["a", "b"]).keep(LONG);
    cycle(request()).await;
    let guard = request().await.unwrap();
    assert_eq!(Some(guard.lend(cycle(locker.lock(["a"]))).await), guard.fence("a"));

    let [a, b] = guard.split().try_into().unwrap();
    b.release().await.unwrap();
    let (fence, ticket) = (a.fence("a"), a.detach(LONG).await.unwrap());
    assert_eq!(held_keys(&locker).await, ["a", "b"]);
    assert_eq!(kind(locker.try_lock(["a"]).keep(LONG).await), Busy);
    assert!(Some(cycle(locker.lock(["a"]).resume(ticket)).await) > fence);
    assert_eq!(held_keys(&locker).await, ["b"]);
}
