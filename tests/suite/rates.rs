//! Rates between lockers, over time, and under faults.

use std::cell::{Cell, RefCell};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use batchlock::ErrorKind::{Busy, Closed, InvalidInput, Unavailable};
use batchlock::{Locker, MemoryStore, Permit, Request};
use futures_util::future::{join_all, try_join_all};
use testkit::{Quorum, Server, eventually, soon};
use tokio::time::{Instant, sleep};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn rate(locker: &Locker, limit: u32, window: Duration, weight: u32) -> Request {
    locker.lock_permits(Permit::new("rate", limit).per(window).weight(weight))
}

#[tokio::test(start_paused = true)]
async fn a_saturated_rate_gives_nearly_its_limit_and_never_more() {
    // A waiter that weighs 3 can leave 2 unused in each window, which must be under 5% of the limit. The
    // second rate has too many grants to keep them apart.
    for (limit, windows) in [(60, 10), (3000, 4)] {
        let (store, started, grants) =
            (MemoryStore::new(), Instant::now(), RefCell::new(Vec::new()));
        let lockers = [paused_on(&store), paused_on(&store), paused_on(&store)];
        let caller = async |number: u32| {
            sleep(number * MS).await;
            while started.elapsed() < windows * SECOND {
                let weight = 1 + number % 3;
                drop(rate(&lockers[number as usize % 3], limit, SECOND, weight).await.unwrap());
                grants.borrow_mut().extend((0..weight).map(|_| started.elapsed()));
                sleep(MS).await;
            }
        };
        join_all((0..9).map(caller)).await;
        let (grants, limit) = (grants.into_inner(), limit as usize);
        assert!(grants.windows(limit + 1).all(|run| run[limit] - run[0] >= SECOND));
        let given = grants.partition_point(|at| *at < windows * SECOND);
        assert!(given * 100 >= limit * windows as usize * 95, "{given} of {limit} a second");
    }
}

/// An exclusive key's fence is the time at which the server began the call. Redis before 7.2 lets time pass
/// inside a script, so the grant lies between that time and its arrival, on this machine's one clock.
#[tokio::test]
async fn redis_never_grants_more_in_any_window_by_its_own_clock() {
    let (server, grants) = (Server::start(), RefCell::new(Vec::new()));
    let lockers: [_; 3] = lockers(server.url()).await;
    let caller = async |number: usize| {
        for _ in 0..20 {
            let request =
                lockers[number % 3].lock([number]).permits(Permit::new("rate", 7).per(20 * MS));
            let fence = request.await.unwrap().fence(number.to_string()).unwrap();
            grants
                .borrow_mut()
                .push((UNIX_EPOCH + Duration::from_micros(fence), SystemTime::now()));
        }
    };
    soon(join_all((0..12).map(caller))).await;
    let mut grants = grants.into_inner();
    grants.sort_unstable();
    for run in grants.windows(8) {
        let ((first_began, _), (_, last_arrived)) = (run[0], run[7]);
        assert!(last_arrived >= first_began + 20 * MS, "{run:?}");
    }
}

#[tokio::test]
async fn a_heavy_waiter_is_not_starved_by_light_ones_in_other_lockers_or_nested_ones() {
    let (server, is_served) = (Server::start(), Cell::new(false));
    let [heavy, light @ ..] = lockers::<3>(server.url()).await;
    let light = async |number: usize| {
        let (locker, outer) = (&light[number % 2], light[number % 2].lock([number]).await.unwrap());
        while !is_served.get() {
            let request = rate(locker, 100, 1500 * MS, 1).wait([NO_WAIT, HOUR][number / 2 % 2]);
            drop(if number < 4 { request.await } else { outer.lend(request).await });
            sleep(100 * MS).await;
        }
    };
    let heavy = async {
        eventually("the rate is in use", || server.keys().contains(&"lock:rate".into())).await;
        drop(rate(&heavy, 100, 1500 * MS, 100).await.unwrap());
        is_served.set(true);
    };
    soon(async { tokio::join!(join_all((0..8).map(light)), heavy) }).await;
}

#[tokio::test]
async fn a_waiter_asks_again_only_when_there_is_room() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for _ in 0..40 {
        drop(rate(&locker, 40, 2 * SECOND, 1).await.unwrap());
    }
    let (before, started) = (server.script_calls(), Instant::now());
    drop(rate(&locker, 40, 2 * SECOND, 40).await.unwrap());
    let heartbeats = started.elapsed().as_millis() as u64 / 500;
    assert!(server.script_calls() - before <= heartbeats + 8, "{}", server.script_calls() - before);
}

/// The grants of one call have the same fence.
#[tokio::test]
async fn a_lockers_waiters_share_a_turn_only_while_there_is_plenty_of_room() {
    for (limit, is_plenty) in [(32, false), (1000, true)] {
        let store = MemoryStore::new();
        let lockers = [paused_on(&store), paused_on(&store)];
        drop(rate(&lockers[0], limit, HOUR, limit).await.unwrap());
        let mut waiters = Vec::new();
        for (number, locker) in (0..20).zip(lockers.iter().cycle()) {
            waiters.push(enqueue(locker, rate(locker, limit, HOUR, 1).shared([number])).await);
            sleep(2 * MS).await;
        }
        lockers[0].force_release(["rate"]).await.unwrap();
        let guards = soon(try_join_all(waiters)).await.unwrap().into_iter().map(Result::unwrap);
        let fences = Vec::from_iter(guards.map(|guard| guard.fences().next().unwrap().1));
        assert_eq!(fences.is_sorted_by(|a, b| a < b), !is_plenty, "{fences:?}");
    }
}

#[tokio::test]
async fn a_key_stays_small_however_many_grants_it_has() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for _ in 0..20 {
        let spend = |_| rate(&locker, 20_000, HOUR, 1).label("x".repeat(4096)).into_future();
        try_join_all((0..1000).map(spend)).await.unwrap();
        assert!(server.get::<u64>(("MEMORY", "USAGE", "lock:rate", "SAMPLES", 0)) < 200_000);
    }
    let holders = locker.holders(["rate"]).await.unwrap();
    assert_eq!(holders.iter().map(|holder| holder.weight()).sum::<u32>(), 20_000);
    assert_fails(rate(&locker, 20_000, HOUR, 1).wait(NO_WAIT).await, Busy, "rate of 20000");
}

#[tokio::test]
async fn a_grant_whose_reply_is_lost_is_spent_once() {
    for limit in [1, 5] {
        let (server, relay, locker) = relayed().await;
        relay.lose_reply_to("lock:rate");
        drop(rate(&locker, limit, HOUR, 1).wait(NO_WAIT).await.unwrap());
        assert_eq!(server.get::<f64>(("ZSCORE", "lock:rate", "batchlock/3 rate")), -1.0);
    }
}

#[tokio::test]
async fn a_request_that_is_cancelled_before_its_answer_is_refunded() {
    let (server, relay, locker) = relayed().await;
    drop(rate(&locker, 9, HOUR, 1).await.unwrap());
    relay.hold_replies();
    let cancelled = enqueue(&locker, rate(&locker, 9, HOUR, 8)).await;
    eventually("it is spent", || shares(&server, "rate") == 2).await;
    cancelled.abort();
    assert!(cancelled.await.is_err());
    relay.mend();
    drop(rate(&locker, 9, HOUR, 8).wait(NO_WAIT).await.unwrap());
}

#[tokio::test]
async fn tries_that_wait_together_are_each_answered_after_a_cancellation_an_outage_or_a_close() {
    let (server, relay, _) = relayed().await;
    let locker = builder().response_timeout(SECOND).connect(relay.url()).await.unwrap();
    let three = async || {
        let try_once = || enqueue(&locker, rate(&locker, 99, HOUR, 1).wait(NO_WAIT));
        [try_once().await, try_once().await, try_once().await]
    };
    relay.hold_replies();
    let [first, second, third] = three().await;
    first.abort();
    assert!(first.await.is_err());
    relay.mend();
    assert!(second.await.unwrap().and(third.await.unwrap()).is_ok());
    assert_eq!(server.get::<f64>(("ZSCORE", "lock:rate", "batchlock/3 rate")), -2.0);

    relay.cut();
    assert!(
        try_join_all(three().await).await.unwrap().into_iter().all(|it| kind(it) == Unavailable)
    );
    let (waiting, ()) = (three().await, locker.close().await);
    assert!(try_join_all(waiting).await.unwrap().into_iter().all(|it| kind(it) == Closed));
}

#[tokio::test]
async fn another_lockers_use_of_the_key_without_per_is_an_error_for_whoever_comes_second() {
    let server = Server::start();
    let [one, other] = lockers(server.url()).await;
    for mode in MODES {
        let held = in_mode(&other, "rate", mode).label("theirs").await.unwrap();
        assert_fails(
            rate(&one, 9, HOUR, 1).await,
            InvalidInput,
            "without `per`, here and by \"theirs\"",
        );
        held.release().await.unwrap();
    }
    drop(rate(&one, 9, HOUR, 1).await.unwrap());
    for mode in MODES {
        assert_fails(in_mode(&other, "rate", mode).await, InvalidInput, "key \"rate\"");
    }
    eventually("no row is left", || queues(&server) == 0).await;
}

#[tokio::test]
async fn a_quorum_has_no_rates() {
    let quorum = Quorum::start(3);
    let locker = builder().connect_quorum(quorum.urls()).await.unwrap();
    assert_fails(rate(&locker, 9, HOUR, 1).await, InvalidInput, "rates");
}

#[tokio::test]
async fn weights_are_restored_after_a_restart() {
    let mut server = Server::start();
    let locker = connect(server.url() + "?grace=1s").await;
    let take = |weight| locker.lock_permits(Permit::new("gpu", 80).weight(weight));
    let guard = take(60).await.unwrap();
    server.restart();
    let _rest = take(20).await.unwrap();
    assert_eq!(kind(take(1).wait(NO_WAIT).await), Busy);
    guard.release().await.unwrap();
}
