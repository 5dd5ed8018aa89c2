//! Cycles of waits across lockers and processes. Those within one locker are with the tests of events.

use std::time::Duration;

use batchlock::{Error, Locker, MemoryStore, Permit, Request, Result};
use futures_util::future::{join_all, try_join_all};
use testkit::{Cluster, Quorum, Server, eventually, soon};
use tokio::time::{Instant, sleep};

use crate::support::*;

/// Each member holds its first request's keys, and then asks for its second's, one after the other. Returns
/// each member's result.
async fn nest(members: Vec<(Request, Request)>) -> Vec<Result<()>> {
    let (outer, inner): (Vec<_>, Vec<_>) = members.into_iter().unzip();
    let guards = try_join_all(outer.into_iter().map(Request::into_future)).await.unwrap();
    let mut waits = Vec::new();
    for (number, (guard, inner)) in (0u32..).zip(guards.into_iter().zip(inner)) {
        waits.push(async move {
            sleep(number * 10 * MS).await;
            guard.lend(inner.run(async |_| ())).await
        });
    }
    join_all(waits).await
}

/// Member `n` holds `key:n`, and wants the key of the member that `next` gives.
fn ring(lockers: &[Locker], size: usize, next: impl Fn(usize) -> usize) -> Vec<(Request, Request)> {
    let lock = |n: usize, key: usize, label| {
        lockers[n % lockers.len()]
            .lock([format!("key:{key}")])
            .label(format!("{label} {n}"))
            .wait(Duration::MAX)
    };
    (0..size).map(|n| (lock(n, n, "outer"), lock(n, next(n), "inner"))).collect()
}

/// Checks that one request has failed, for a deadlock. Returns its position and its error.
#[track_caller]
fn only_victim(results: &[Result<()>]) -> (usize, &Error) {
    let failed = results.iter().enumerate().filter_map(|(n, it)| Some((n, it.as_ref().err()?)));
    let [victim] = Vec::from_iter(failed)[..] else { panic!("{results:?}") };
    assert!(victim.1.is_deadlock(), "{}", victim.1);
    victim
}

fn paused_lockers(count: usize) -> Vec<Locker> {
    let store = MemoryStore::new();
    (0..count).map(|_| paused_on(&store)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_ring_of_any_size_loses_its_youngest_request_within_two_seconds() {
    for (size, lockers) in [(2, 2), (3, 3), (6, 2), (5, 5), (60, 60), (300, 300)] {
        for step in [1, size - 1] {
            let started = Instant::now();
            let results = nest(ring(&paused_lockers(lockers), size, |n| (n + step) % size)).await;
            let (victim, error) = only_victim(&results);
            assert!(victim == size - 1 && started.elapsed() < 2 * SECOND + size as u32 * 10 * MS);
            for n in 0..size {
                let (holder, next) =
                    (format!(r#""outer {n}" (pid {} on "#, std::process::id()), (n + step) % size);
                let link = format!(
                    r#"holds key "key:{n}", and inside it "inner {n}" waits for key "key:{next}""#
                );
                assert!([holder, link].iter().all(|it| error.to_string().contains(it)), "{error}");
            }
        }
    }
}

#[tokio::test]
async fn so_does_one_on_every_set_up() {
    let (server, cluster, quorum) = (Server::start(), Cluster::start(), Quorum::start(3));
    let on_quorum =
        try_join_all((0..6).map(|_| builder().connect_quorum(quorum.urls()))).await.unwrap();
    let set_ups = [
        lockers::<6>(server.url()).await.into(),
        lockers::<6>(cluster.url()).await.into(),
        on_quorum,
    ];
    for results in soon(join_all(set_ups.iter().map(|it| nest(ring(it, 6, |n| (n + 5) % 6))))).await
    {
        only_victim(&results);
    }
}

#[tokio::test]
async fn a_cycle_with_another_process_names_that_process() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let ours = locker.lock(["ours"]).await.unwrap();
    let other = worker(&server.url(), "nest");
    eventually("it waits", || rows(&server, "ours") == 1).await;
    let error = soon(ours.lend(locker.lock(["theirs"]))).await.unwrap_err();
    let pid = error.holder().unwrap().pid().unwrap();
    let theirs = format!(r#""worker::nest" (pid {pid} on "#);
    assert!(
        error.is_deadlock() && pid != std::process::id() && error.to_string().contains(&theirs)
    );
    drop(ours);
    assert_eq!(other.line().unwrap(), "granted");
}

#[tokio::test]
async fn a_holder_that_died_while_it_waited_is_in_no_cycle() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let ours = locker.lock(["ours"]).await.unwrap();
    let mut other = worker(&server.url(), "nest");
    eventually("it waits", || rows(&server, "ours") == 1).await;
    other.kill();
    drop(soon(ours.lend(locker.lock(["theirs"]))).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_cycle_is_found_through_readers_heavy_permits_and_any_key_of_a_batch() {
    let [one, other, bystander] = &paused_lockers(3)[..] else { panic!() };
    let gpu = |locker: &Locker, weight| locker.lock_permits(Permit::new("gpu", 80).weight(weight));
    let _read = bystander.lock_shared(["a"]).await.unwrap();
    for (held, wanted) in [
        (one.lock_shared(["a"]), other.lock(["a"]).wait(30 * SECOND)),
        (one.lock(["b"]), other.lock_shared(["b"])),
        (gpu(one, 50), gpu(other, 31)),
        (one.lock(["b"]), other.lock(["a", "b"]).wait(30 * SECOND)),
    ] {
        let results = nest(vec![(other.lock(["z"]), wanted), (held, one.lock(["z"]))]).await;
        let is_deadlock = |result: &Result<()>| result.as_ref().is_err_and(Error::is_deadlock);
        assert!(!is_deadlock(&results[0]) && is_deadlock(&results[1]), "{results:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_permit_that_another_can_return_is_not_failed() {
    let [one, other, bystander] = &paused_lockers(3)[..] else { panic!() };
    let gpu = |locker: &Locker, weight| locker.lock_permits(Permit::new("gpu", 80).weight(weight));
    let returned = gpu(bystander, 30).await.unwrap();
    let members = vec![
        (other.lock(["z"]), gpu(other, 30).wait(Duration::MAX)),
        (gpu(one, 50), one.lock(["z"]).wait(Duration::MAX)),
    ];
    let (results, ()) =
        tokio::join!(nest(members), async { drop((sleep(100 * SECOND).await, returned)) });
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}

#[tokio::test(start_paused = true)]
async fn neither_a_chain_nor_a_waiter_beside_a_cycle_is_failed() {
    let lockers = paused_lockers(21);
    let end = lockers[20].lock(["key:99"]).await.unwrap();
    let chain = nest(ring(&lockers, 20, |n| n.checked_sub(1).unwrap_or(99)));
    let (results, ()) = tokio::join!(chain, async { drop((sleep(100 * SECOND).await, end)) });
    assert!(results.iter().all(Result::is_ok), "{results:?}");

    assert_eq!(
        only_victim(&nest(ring(&lockers, 20, |n| if n == 0 { 1 } else { n - 1 })).await).0,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_cycle_that_outlasts_an_outage_is_broken_soon_after_it() {
    let store = MemoryStore::new();
    let lockers = [paused_on(&store), paused_on(&store)];
    let outage = async {
        sleep(SECOND / 2).await;
        store.set_available(false);
        sleep(3 * SECOND).await;
        store.set_available(true);
        Instant::now()
    };
    let (results, mended) = tokio::join!(nest(ring(&lockers, 2, |n| 1 - n)), outage);
    assert!(only_victim(&results).0 == 1 && mended.elapsed() < 5 * SECOND);
}
