//! Shared keys and permits between lockers and processes, which crash and disagree about the time.

use std::cell::Cell;
use std::process::Command;

use batchlock::ErrorKind::{Busy, Lost};
use batchlock::Guard;
use batchlock::Mode::{Permit, Shared};
use futures_util::future::{join_all, try_join_all};
use testkit::{Process, Server, eventually, soon};

use crate::support::*;

fn holding(server: &Server, job: &str) -> Process {
    let process = worker(&server.url(), job);
    assert_eq!(process.line().unwrap(), "holding");
    process
}

fn ttl_ms(server: &Server, key: &str) -> i64 {
    server.get(("PTTL", format!("lock:{key}")))
}

#[tokio::test]
async fn a_writer_enters_once_the_readers_then_inside_have_left() {
    for mode in [Shared, Permit] {
        let server = Server::start();
        let [writer, readers @ ..] = lockers::<4>(server.url()).await;
        let (mut inside, entries) = (Vec::new(), Cell::new(0));
        for reader in &readers {
            inside.push(in_mode(reader, "a", mode).await.unwrap());
        }
        let waiter = enqueue(&writer, writer.lock(["a"])).await;
        eventually("the writer is in the queue", || rows(&server, "a") == 1).await;
        // Each would overlap its own last hold, if it could.
        let again = join_all(readers.iter().zip(inside).map(async |(reader, guard)| {
            assert_eq!(kind(in_mode(reader, "a", mode).wait(NO_WAIT).await), Busy);
            let next = enqueue(reader, in_mode(reader, "a", mode)).await;
            guard.release().await.unwrap();
            let _next = next.await.unwrap().unwrap();
            entries.set(entries.get() + 1);
        }));
        let write = async {
            let guard = waiter.await.unwrap().unwrap();
            assert_eq!(entries.get(), 0);
            guard.release().await.unwrap();
        };
        soon(async { tokio::join!(again, write) }).await;
    }
}

#[tokio::test]
async fn a_writer_beside_its_own_lockers_reader_keeps_other_readers_out() {
    let server = Server::start();
    let [locker, other] = lockers(server.url()).await;
    let reader = locker.lock_shared(["a"]).await.unwrap();
    let writer = enqueue(&locker, locker.lock(["a"])).await;
    eventually("the writer is in the queue", || rows(&server, "a") == 1).await;
    assert_fails(other.lock_shared(["a"]).wait(NO_WAIT).await, Busy, "earlier waiter");
    drop(reader);
    soon(writer).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn three_readers_in_three_processes_enter_together_after_a_writer() {
    let server = Server::start();
    let guard = connect(server.url()).await.lock(["shared"]).await.unwrap();
    let readers = [(); 3].map(|()| worker(&server.url(), "read"));
    eventually("all wait", || rows(&server, "shared") == 3).await;
    guard.release().await.unwrap();
    assert!(readers.iter().all(|reader| reader.line().unwrap() == "holding"));
}

#[tokio::test]
async fn a_reader_with_a_short_lease_does_not_shorten_a_long_one() {
    let server = Server::start();
    let [long, other] = lockers(server.url()).await;
    let guard = long.lock_shared(["a"]).await.unwrap();
    for short in [&other, &long] {
        let joined = short.lock_shared(["a"]).lease(SHORT_LEASE).await.unwrap();
        assert_eq!(kind(other.lock(["a"]).wait(SHORT_LEASE / 2).await), Busy);
        assert!(ttl_ms(&server, "a") > 3_000_000);
        joined.release().await.unwrap();
        assert!(ttl_ms(&server, "a") > 3_000_000);
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_reader_with_a_long_lease_lengthens_the_one_that_it_joins() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let short = locker.lock_shared(["a"]).lease(60 * SECOND).await.unwrap();
    let long = locker.lock_shared(["a"]).await.unwrap();
    eventually("it is renewed", || ttl_ms(&server, "a") > 3_000_000).await;
    long.release().await.and(short.release().await).unwrap();
}

#[tokio::test]
async fn a_dead_readers_share_ends_with_its_own_lease() {
    let server = Server::start();
    let [reader, writer] = lockers(server.url()).await;
    let mut doomed = holding(&server, "read");
    let guard = reader.lock_shared(["shared"]).lease(SHORT_LEASE).await.unwrap();
    doomed.kill();
    while writer.holders(["shared"]).await.unwrap().len() > 1 {
        assert_eq!(kind(writer.lock(["shared"]).wait(50 * MS).await), Busy);
    }
    guard.release().await.unwrap();
    writer.try_lock(["shared"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn readers_enter_when_the_writer_that_they_wait_behind_dies() {
    let server = Server::start();
    let [long, other] = lockers(server.url()).await;
    let _long = long.lock_shared(["shared"]).await.unwrap();
    let mut writer = worker(&server.url(), "hold");
    eventually("the writer waits", || rows(&server, "shared") == 1).await;
    let behind = join_all([&long, &other].map(|it| enqueue(it, it.lock_shared(["shared"])))).await;
    eventually("the readers wait", || rows(&server, "shared") == 3).await;
    assert!(behind.iter().all(|reader| !reader.is_finished()));
    writer.kill();
    assert!(soon(try_join_all(behind)).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_dead_holders_permit_returns_once() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let permit = || locker.lock_permit("shared", 2).lease(SHORT_LEASE);
    let (mut doomed, renewed) = (holding(&server, "permit"), permit().await.unwrap());
    let [first, second] = [enqueue(&locker, permit()).await, enqueue(&locker, permit()).await];
    doomed.kill();
    let _first = soon(first).await.unwrap().unwrap();
    assert_eq!(kind(permit().wait(SHORT_LEASE).await), Busy);
    assert!(!second.is_finished());
    renewed.release().await.unwrap();
    soon(second).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn processes_with_different_limits_are_each_held_to_their_own() {
    let server = Server::start();
    let [two, five] = lockers(server.url()).await;
    let mut held = Vec::<Guard>::new();
    for (locker, limit, total) in [(&two, 2, 2), (&five, 5, 5), (&two, 2, 5)] {
        while let Ok(permit) = locker.lock_permit("a", limit).wait(NO_WAIT).await {
            held.push(permit);
        }
        assert_eq!(held.len(), total);
    }
    let waiter = enqueue(&two, two.lock_permit("a", 2)).await;
    try_join_all(held.drain(..3).map(Guard::release)).await.unwrap();
    assert_eq!((two.holders(["a"]).await.unwrap().len(), waiter.is_finished()), (2, false));
    held.pop();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn clients_whose_clocks_differ_by_an_hour_see_no_difference() {
    for (offset, is_ahead) in [("+1h", true), ("-1h", false)] {
        let server = Server::start();
        let locker = connect(server.url()).await;
        let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
        command.args([&server.url(), "permit"]).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let permit = || locker.lock_permit("shared", 2).lease(SHORT_LEASE);
        let (kept, given_up) = (permit().await.unwrap(), permit().await.unwrap());
        let mut skewed =
            Process::spawn(command.env("LD_PRELOAD", faketime_library()).env("FAKETIME", offset));
        eventually("it waits", || rows(&server, "shared") == 1).await;
        let row = queue(&server, "shared");
        let priority: u64 = row.split(' ').next().unwrap().parse().unwrap();
        let (now, _): (u64, u64) = server.get("TIME");
        assert!(now.abs_diff(priority / 1_000_000) < 600, "its place goes by its own clock");
        given_up.release().await.unwrap();
        assert_eq!(skewed.line().unwrap(), "holding");
        let later = enqueue(&locker, permit()).await;

        assert_eq!(kind(permit().wait(SHORT_LEASE * 3 / 2).await), Busy);
        let [one, two] = &locker.holders(["shared"]).await.unwrap()[..] else { panic!() };
        let theirs = if is_ahead { two } else { one };
        assert_ne!(theirs.pid(), Some(std::process::id()));
        assert!(one.acquired_at().unwrap() + 3000 * SECOND < two.acquired_at().unwrap(), "no skew");
        assert!(theirs.ttl() <= Some(SECOND) && !later.is_finished());
        skewed.kill();
        soon(later).await.unwrap().unwrap().release().await.and(kept.release().await).unwrap();
    }
}

#[tokio::test]
async fn a_set_nx_client_gets_a_shared_key_when_the_last_reader_leaves() {
    let server = Server::start();
    let set_nx = || server.get::<bool>(("SET", "lock:a", "theirs", "NX", "PX", 600_000));
    let [one, other] = lockers(server.url()).await;
    for guard in [one.lock_shared(["a"]).await, other.lock_shared(["a"]).await] {
        assert!(!set_nx());
        guard.unwrap().release().await.unwrap();
    }
    assert!(set_nx());
    for mode in [Shared, Permit] {
        assert_fails(in_mode(&one, "a", mode).wait(NO_WAIT).await, Busy, "theirs");
    }
    server.run(("RPUSH", "lock:list", "item"));
    assert_fails(one.lock_shared(["b", "list"]).wait(NO_WAIT).await, Busy, "not a string");
}

#[tokio::test]
async fn a_reader_never_joins_a_share_that_is_gone() {
    let server = Server::start();
    let [locker, other] = lockers(server.url()).await;
    let stale = locker.lock_shared(["a"]).await.unwrap();
    other.force_release(["a"]).await.unwrap();
    let between = other.lock(["a"]).run(async |held| held.fence("a")).await.unwrap();
    let next = locker.lock_shared(["a"]).await.unwrap();
    assert!(next.fence("a") > between && stale.is_lost());
    assert_eq!(kind(stale.release().await), Lost);
    next.release().await.unwrap();
}

#[tokio::test]
async fn a_renewal_never_brings_a_freed_share_back() {
    let server = Server::start();
    let [locker, other] = lockers(server.url()).await;
    let evicted = locker.lock_permit("a", 2).lease(SHORT_LEASE).await.unwrap();
    other.force_release(["a"]).await.unwrap();
    let _next = other.lock_permit("a", 2).await.unwrap();
    soon(evicted.lost()).await;
    assert_eq!(other.holders(["a"]).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_key_ends_with_its_last_share_even_if_a_longer_one_has_left() {
    let server = Server::start();
    let [long, short] = lockers(server.url()).await;
    let guard = long.lock_shared(["a"]).await.unwrap();
    let _short = short.lock_shared(["a"]).lease(60 * SECOND).await.unwrap();
    guard.release().await.unwrap();
    assert!((30_000..=60_001).contains(&ttl_ms(&server, "a")));
}

#[tokio::test]
async fn a_key_has_room_for_a_hundred_thousand_permits_and_no_more() {
    let server = Server::start();
    // Listing them all takes seconds in an unoptimized build.
    let on_redis = builder().response_timeout(60 * SECOND).connect(server.url()).await.unwrap();
    for locker in [on_redis, builder().in_memory().unwrap()] {
        let permit = || locker.lock_permit("a", u32::MAX);
        let mut guards = Vec::new();
        for _ in 0..100 {
            guards.extend(try_join_all((0..1000).map(|_| permit().into_future())).await.unwrap());
        }
        assert_eq!(kind(permit().wait(NO_WAIT).await), Busy);
        let next = enqueue(&locker, permit()).await;
        guards.pop();
        let _last = soon(next).await.unwrap().unwrap();
        let holders = locker.holders(["a"]).await.unwrap();
        assert!(
            holders.len() == 100_000 && holders.is_sorted_by_key(batchlock::Holder::acquired_at)
        );
        assert_eq!(locker.force_release(["a"]).await.unwrap(), 1);
        assert!(held_keys(&locker).await.is_empty());
    }
}

#[tokio::test]
async fn the_shares_of_thousands_of_dead_holders_are_all_dropped() {
    let (server, relay, doomed) = relayed().await;
    let locker = connect(server.url()).await;
    let _alive = locker.lock_permit("a", 2501).await.unwrap();
    let permit = |_| doomed.lock_permit("a", 2501).lease(3 * SECOND).into_future();
    let _guards = try_join_all((0..2500).map(permit)).await.unwrap();
    relay.cut();
    soon(async { while locker.holders(["a"]).await.unwrap().len() > 1 {} }).await;
    let _next = locker.lock_permit("a", 2).wait(NO_WAIT).await.unwrap();
    assert_eq!(server.get::<usize>(("ZCARD", "lock:a")), 5);
}

#[tokio::test]
async fn a_reader_that_joins_a_shorter_lease_has_its_own_from_its_grant_on() {
    let shorter: [fn(batchlock::Request) -> _; 2] =
        [|it| it.max_hold(2 * SECOND), |it| it.lease(2 * SECOND)];
    join_all(shorter.map(async |shorten| {
        let (server, relay, locker) = relayed().await;
        let first = shorten(locker.lock_shared(["k"])).await.unwrap();
        // No renewal gets through from now on. Only that script has no helper keys.
        relay.answer("\r\n$1\r\n1\r\n$6\r\nlock:k\r\n$1", "-LOADING");
        let second = locker.lock_shared(["k"]).await.unwrap();
        first.release().await.unwrap();
        relay.cut();
        assert!(server.get::<u64>(("PTTL", "lock:k")) > 3_000_000);
        assert!(tokio::time::timeout(3 * SECOND, second.lost()).await.is_err());
    }))
    .await;
}
