use std::time::{Duration, Instant};

use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::{Locker, Mode, Permit, Request};
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

on_every_store!(
    a_permit_stays_spent_after_its_body_and_says_when_it_returns,
    a_permit_returns_while_its_body_runs,
    tries_that_come_together_get_exactly_the_limit,
    a_refused_batch_spends_nothing,
    a_rate_is_not_held_lent_or_lost,
    waiters_go_in_order_and_never_sooner_than_the_rate_allows,
    a_nested_try_does_not_pass_a_waiter,
    a_key_cannot_be_both_a_rate_and_anything_else,
    bad_windows_are_refused,
);

const HOUR: Duration = Duration::from_secs(3600);

fn hourly(limit: u32, weight: u32) -> Permit {
    Permit::new("rate", limit).weight(weight).per(HOUR)
}

fn try_to_spend(locker: &Locker, limit: u32, weight: u32) -> Request {
    locker.lock_permits(hourly(limit, weight)).wait(NO_WAIT)
}

async fn spent(locker: &Locker) -> u32 {
    let holders = locker.holders(["rate"]).await.unwrap();
    assert!(holders.iter().all(|holder| holder.mode() == Mode::Rate));
    holders.iter().map(|holder| holder.weight()).sum()
}

async fn a_permit_stays_spent_after_its_body_and_says_when_it_returns(locker: Locker) {
    locker.lock_permits(hourly(10, 4).per(HOUR / 2)).run(async |_| ()).await.unwrap();
    try_to_spend(&locker, 10, 6).label("first").run(async |_| ()).await.unwrap();
    for (weight, returns) in [(1, HOUR / 2), (4, HOUR / 2), (5, HOUR)] {
        let error = try_to_spend(&locker, 10, weight).await.unwrap_err();
        assert_eq!((error.kind(), error.key()), (Busy, Some("rate")));
        let pause = error.retry_after().unwrap();
        assert!((returns - 60 * SECOND..=returns + MS).contains(&pause), "{error}");
    }
    assert_eq!(locker.force_release(["rate"]).await.unwrap(), 1);
    drop(try_to_spend(&locker, 10, 10).await.unwrap());
}

async fn a_permit_returns_while_its_body_runs(locker: Locker) {
    let request = || locker.lock_permits(Permit::new("rate", 1).per(100 * MS));
    let first = request().await.unwrap();
    drop(request().await.unwrap());
    first.release().await.unwrap();
}

async fn tries_that_come_together_get_exactly_the_limit(locker: Locker) {
    for (limit, weight, granted) in [(1, 1, 1), (100, 1, 100), (100, 7, 14), (5000, 1, 1000)] {
        let results =
            join_all((0..1000).map(|_| try_to_spend(&locker, limit, weight).run(async |_| ())))
                .await;
        assert!(results[..granted].iter().all(Result::is_ok));
        assert!(
            results[granted..]
                .iter()
                .all(|it| it.as_ref().is_err_and(|it| it.retry_after().is_some()))
        );
        assert_eq!(spent(&locker).await, granted as u32 * weight);
        locker.force_release(["rate"]).await.unwrap();
    }
}

/// On a cluster the keys are in several slots, so the rate is granted and then refunded.
async fn a_refused_batch_spends_nothing(locker: Locker) {
    let keys = Vec::from_iter(numbered(20));
    let permits = try_join_all(keys.iter().map(|key| locker.lock_permit(key, 1).into_future()))
        .await
        .unwrap();
    for key in &keys {
        let error = try_to_spend(&locker, 3, 2).permit(key, 1).await.unwrap_err();
        assert_eq!((error.key(), error.retry_after()), (Some(&**key), None));
    }
    assert_eq!(spent(&locker).await, 0);
    drop(permits);
    drop(try_to_spend(&locker, 3, 3).await.unwrap());
    assert_eq!(kind(locker.try_lock(keys).permits(hourly(3, 1)).await), Busy);
    assert_eq!(held_keys(&locker).await, ["rate"]);
}

async fn a_rate_is_not_held_lent_or_lost(locker: Locker) {
    let guard = locker.lock(["seat"]).permits(hourly(3, 1)).lease(SHORT_LEASE).await.unwrap();
    assert!(guard.keys().eq(["seat"]) && guard.fence("seat").is_some());
    drop(guard.lend(try_to_spend(&locker, 3, 2)).await.unwrap());
    assert_eq!(kind(guard.lend(try_to_spend(&locker, 3, 1)).await), Busy);
    locker.force_release(["rate"]).await.unwrap();
    assert_eq!(kind(locker.lock(["seat"]).wait(SHORT_LEASE).await), Busy);
    let ticket = guard.detach(HOUR).await.unwrap();
    drop(locker.lock(["seat"]).resume(ticket).await.unwrap());
    for _ in 0..2 {
        drop(locker.lock(["a"]).permits(hourly(3, 1)).keep(600 * SECOND).await.unwrap());
    }
    assert_eq!(spent(&locker).await, 2);
}

async fn waiters_go_in_order_and_never_sooner_than_the_rate_allows(locker: Locker) {
    let (window, started, order) = (50 * MS, Instant::now(), &std::sync::Mutex::new(Vec::new()));
    let weights = [3, 1, 3, 2, 2, 3, 1, 3];
    let spend = |(number, weight)| {
        let request = locker.lock_permits(Permit::new("rate", 3).per(window).weight(weight));
        request.run(async move |_| order.lock().unwrap().push((number, started.elapsed())))
    };
    try_join_all(weights.into_iter().enumerate().map(spend)).await.unwrap();
    // No two neighbours fit in one window.
    for (position, (number, at)) in order.lock().unwrap().iter().enumerate() {
        assert!(*number == position && window * position as u32 <= *at, "{number} began at {at:?}");
    }
}

async fn a_nested_try_does_not_pass_a_waiter(locker: Locker) {
    drop(try_to_spend(&locker, 10, 1).await.unwrap());
    let _heavy = enqueue(&locker, locker.lock_permits(hourly(10, 10))).await;
    let outer = locker.lock(["a"]).await.unwrap();
    // A nested request counts as a second older than it is.
    tokio::time::sleep(1100 * MS).await;
    for wait in [NO_WAIT, 1500 * MS] {
        let error = outer.lend(try_to_spend(&locker, 10, 1).wait(wait)).await.unwrap_err();
        assert!(error.retry_after() > Some(HOUR / 2), "{error}");
    }
}

async fn a_key_cannot_be_both_a_rate_and_anything_else(locker: Locker) {
    let assert_clash = |result: batchlock::Result<batchlock::Guard>| {
        assert_eq!(result.as_ref().unwrap_err().key(), Some("rate"));
        assert_fails(result, InvalidInput, "both with and without `per`");
    };
    for mode in MODES {
        assert_clash(in_mode(&locker, "rate", mode).permits(hourly(LIMIT, 1)).await);
        let held = in_mode(&locker, "rate", mode).await.unwrap();
        assert_clash(locker.lock_permits(hourly(LIMIT, 1)).await);
        assert_clash(held.lend(locker.lock_permits(hourly(LIMIT, 1))).await);
        held.release().await.unwrap();
    }
    drop(try_to_spend(&locker, LIMIT, 1).await.unwrap());
    for mode in MODES {
        assert_clash(in_mode(&locker, "rate", mode).await);
    }
    assert!(locker.lock_any(["rate", "a"], 2).await.unwrap().keys().eq(["a"]));
    assert_eq!(spent(&locker).await, 1);
}

async fn bad_windows_are_refused(locker: Locker) {
    for window in [Duration::ZERO, MS / 2, Duration::MAX] {
        assert_fails(locker.lock_permits(hourly(1, 1).per(window)).await, InvalidInput, "per is");
    }
    let two = locker.lock_permits(hourly(2, 1)).permits(hourly(2, 1).per(SECOND));
    assert_fails(two.await, InvalidInput, "give each limit its own key");
    drop(locker.lock_permits(hourly(1, 1).per(10 * 365 * 24 * HOUR)).await.unwrap());
}
