//! Kept keys, as Redis and other lockers see them.

use std::cell::Cell;
use std::time::Duration;

use batchlock::ErrorKind::{Busy, Unavailable};
use batchlock::Mode::{Exclusive, Shared};
use batchlock::{Locker, Result, locked};
use testkit::{Relay, Server, eventually, soon};

use crate::behaviour::keeping::{LONG, cycle, save_up_fences};
use crate::support::*;

fn clock(server: &Server) -> u64 {
    let (seconds, micros): (u64, u64) = server.get("TIME");
    seconds * 1_000_000 + micros
}

#[tokio::test]
async fn a_grant_has_a_thousand_fences_that_need_no_call() {
    let server = Server::start();
    let locker = builder().keep(LONG).connect(server.url()).await.unwrap();
    save_up_fences(&locker, &["a"]).await;
    let (before, batch) = (server.script_calls(), || locker.lock(numbered(9).chain(["a".into()])));
    let first = cycle(batch()).await;
    for turn in 1..1000 {
        assert_eq!(cycle(batch()).await, first + turn);
    }
    let counter: u64 = server.get(("GET", COUNTER));
    assert_eq!((server.script_calls() - before, counter), (1, first + 999));
    assert!(counter <= clock(&server));

    // The release and the next acquire share a call.
    assert!(cycle(batch()).await > counter);
    assert_eq!(server.script_calls() - before, 2);
}

#[tokio::test]
async fn a_grant_owns_no_fence_that_another_may_have_had() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    // The counter is just behind the clock, and then far ahead of it.
    for lead in [0; 50].into_iter().chain([60_000_000]) {
        let mut latest = cycle(locker.lock(["a"])).await + lead;
        if lead > 0 {
            server.run(("SET", COUNTER, latest));
        }
        for _ in 0..3 {
            let fence = cycle(locker.lock(["a"]).keep(LONG)).await;
            assert!(latest < fence && fence <= server.get(("GET", COUNTER)));
            latest = fence;
        }
    }
}

#[tokio::test]
async fn a_grant_on_a_missing_counter_has_only_its_own_fence() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let fence = cycle(locker.lock(["a"]).keep(LONG)).await;
    assert_eq!(fence, server.get::<u64>(("GET", COUNTER)));
}

#[tokio::test]
async fn a_batch_asks_only_for_the_keys_that_are_not_kept() {
    let server = Server::start();
    let locker = builder().keep(LONG).connect(server.url()).await.unwrap();
    save_up_fences(&locker, &["a"]).await;
    let (fence, record) =
        (cycle(locker.lock(["a"])).await, || server.get::<String>(("GET", "lock:a")));
    let (first, before) = (record(), server.script_calls());
    assert_eq!(cycle(locker.lock(["a", "b"])).await, fence + 1);
    assert_eq!((record(), server.script_calls() - before), (first, 1));
}

#[tokio::test]
async fn a_kept_key_is_busy_elsewhere_until_its_locker_closes() {
    for mode in [Exclusive, Shared] {
        let server = Server::start();
        let [locker, other] = lockers(server.url()).await;
        cycle(in_mode(&locker, "a", mode).keep(LONG)).await;
        assert_eq!(kind(other.try_lock(["a"]).await), Busy);

        // Nor does a body that is still running leave anything kept.
        let guard = locker.lock(["b"]).keep(LONG).await.unwrap();
        let body = async {
            eventually("the idle key is free", || server.keys() == ["lock:b"]).await;
            guard.lend(cycle(in_mode(&locker, "a", mode).keep(LONG))).await;
            drop(guard);
        };
        soon(async { tokio::join!(locker.close(), body) }).await;
        assert!(server.keys().is_empty());
    }
}

#[tokio::test]
async fn dropping_the_locker_frees_what_it_kept() {
    let server = Server::start();
    cycle(connect(server.url()).await.lock(["a"]).keep(LONG)).await;
    eventually("the key is free", || server.keys().is_empty()).await;
}

#[tokio::test]
async fn the_builders_keep_is_cut_to_a_third_of_the_lease_and_can_be_turned_off() {
    let server = Server::start();
    let locker = builder().keep(FOR_EVER).connect(server.url()).await.unwrap();
    cycle(locker.lock(["a"]).keep(Duration::ZERO)).await;
    assert!(server.keys().is_empty());
    cycle(locker.lock(["a"]).lease(SHORT_LEASE)).await;
    eventually("the key is free", || server.keys().is_empty()).await;
    cycle(locker.lock(["a"])).await;
    assert_eq!(server.keys(), ["lock:a"]);
}

/// The callers of the locker that keeps the key never pause, so only the end of its `keep` can let
/// the waiter in.
#[tokio::test]
async fn a_waiter_elsewhere_gets_its_turn_among_callers_that_keep() {
    for mode in [Exclusive, Shared] {
        let server = Server::start();
        let [locker, other] = lockers(server.url()).await;
        let (turns, highest) = (Cell::new(0), Cell::new(0));
        let caller = async || {
            while turns.get() < 10 {
                let guard = in_mode(&locker, "a", mode).keep(10 * MS).await.unwrap();
                assert!(highest.replace(guard.fence("a").unwrap()) <= highest.get());
                tokio::time::sleep(MS).await;
            }
        };
        let waiter = async {
            for _ in 0..10 {
                let guard = other.lock(["a"]).await.unwrap();
                assert!(highest.replace(guard.fence("a").unwrap()) < highest.get());
                assert_eq!(locker.stats().held(), 0);
                turns.set(turns.get() + 1);
            }
        };
        soon(async { tokio::join!(caller(), caller(), caller(), waiter) }).await;
    }
}

#[tokio::test]
async fn two_lockers_that_each_keep_half_of_a_batch_do_not_wait_for_each_other() {
    let server = Server::start();
    let [one, other] = lockers(server.url()).await;
    for (locker, key) in [(&one, "a"), (&other, "b")] {
        save_up_fences(locker, &[key]).await;
        locker.lock([key]).keep(LONG).await.unwrap().release().await.unwrap();
    }
    let _waiter = enqueue(&one, one.lock(["a", "b"]).keep(LONG)).await;
    eventually("the half that it cannot use is free", || server.keys() == ["lock:b"]).await;
    soon(cycle(other.lock(["a", "b"]).keep(LONG))).await;
}

#[tokio::test]
async fn a_kept_key_is_given_up_once_its_server_has_lost_it() {
    let server = Server::start();
    let [locker, other] = lockers(server.url()).await;
    save_up_fences(&locker, &["a"]).await;
    let guard = locker.lock(["a", "b"]).keep(LONG).await.unwrap();
    let [a, b] = guard.split().try_into().unwrap();
    a.release().await.unwrap();
    server.run("FLUSHALL");
    server.run(("CLIENT", "KILL", "TYPE", "normal"));
    soon(b.lost()).await;
    let _theirs = other.lock(["a"]).await.unwrap();
    assert_eq!(kind(locker.try_lock(["a"]).keep(LONG).await), Busy);
}

#[tokio::test]
async fn a_key_is_not_handed_on_while_redis_is_silent_and_another_has_it() {
    let server = Server::start();
    let relay = Relay::to(&server);
    let keeping = builder().lease(SHORT_LEASE).keep(LONG).response_timeout(SHORT_LEASE);
    let (locker, other) =
        (keeping.connect(relay.url()).await.unwrap(), connect(server.url()).await);
    save_up_fences(&locker, &["a"]).await;
    let guard = locker.lock(["a"]).await.unwrap();
    relay.silence();
    drop(guard);
    let _theirs = other.lock(["a"]).await.unwrap();
    assert_eq!(kind(locker.try_lock(["a"]).await), Unavailable);
}

#[tokio::test]
async fn the_attribute_keeps() {
    #[locked(keys = "a", keep = "10m", locker = locker, held = held)]
    async fn sell(locker: &Locker) -> Result<Option<u64>> {
        Ok(held.fence("a"))
    }
    let server = Server::start();
    let locker = connect(server.url()).await;
    save_up_fences(&locker, &["a"]).await;
    let (first, before) = (sell(&locker).await.unwrap(), server.script_calls());
    assert!(sell(&locker).await.unwrap() > first);
    assert_eq!((server.keys(), server.script_calls()), (vec!["lock:a".into()], before));
}
