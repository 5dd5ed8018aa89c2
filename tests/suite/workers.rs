//! Worker batches between lockers.

use batchlock::ErrorKind::{Lost, Unavailable};
use batchlock::{Guard, Locker, Request};
use futures_util::future::join_all;
use testkit::{Cluster, Relay, Server, eventually, soon};
use tokio::task::JoinSet;

use crate::behaviour::picking::drain_jobs;
use crate::support::*;

#[tokio::test]
async fn eight_lockers_drain_ten_thousand_jobs_and_none_joins_a_queue() {
    let server = Server::start();
    let workers = lockers(server.url()).await;
    let queue_writes = server.calls("hset");
    soon(drain_jobs(workers, 10_000)).await;
    assert_eq!((server.calls("hset"), server.calls("subscribe")), (queue_writes, 0));
}

#[tokio::test]
async fn lock_any_skips_a_free_key_that_is_promised_to_a_waiter() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    // It does not even pass a waiter whose priority is ahead of the server's clock.
    let row = "9000000000000000 00112233445566778899aabb +9000000000000000\n";
    server.run(("HSET", QUEUES, "lock:a", row));
    let outer = locker.lock_any(["a", "b"], 2).await.unwrap();
    let nested = outer.lend(locker.lock_any(["a", "c"], 2)).await.unwrap();
    assert!(outer.keys().chain(nested.keys()).eq(["b", "c"]));
}

#[tokio::test]
async fn lock_any_keeps_no_more_than_it_wants_where_a_call_is_split_on_its_way() {
    let server = Server::with("cluster-enabled yes");
    server.serve_every_slot();
    server.run(("ACL", "SETUSER", "default", "-cluster", "-info"));
    let locker = builder().connect_lazy(server.url()).unwrap();
    let guard = locker.lock_any(numbered(20), 2).await.unwrap();
    assert!(guard.keys().eq(["key:0", "key:1"]));
    assert_eq!(held_keys(&locker).await, ["key:0", "key:1"]);
}

#[tokio::test]
async fn a_release_that_finds_its_key_gone_loses_the_rest_of_the_split() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let [a, b] = locker.lock(["a", "b"]).await.unwrap().split().try_into().unwrap();
    server.run(("DEL", "lock:a"));
    assert_eq!(kind(a.release().await), Lost);
    assert!(b.is_lost());
}

#[tokio::test]
async fn another_locker_resumes_after_the_first_has_closed_and_ahead_of_a_third() {
    let (server, cluster) = (Server::start(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let [first, third, resumers @ ..] = lockers::<6>(url).await;
        let ticket = first.lock(numbered(20)).await.unwrap().detach(600 * SECOND).await.unwrap();
        first.close().await;
        let waiter = enqueue(&third, third.lock(numbered(20))).await;
        let resume = |it: &batchlock::Locker| it.lock(numbered(20)).resume(&ticket).into_future();
        let results = join_all(resumers.iter().map(resume)).await;
        let [guard] = Vec::from_iter(results.into_iter().flatten()).try_into().unwrap();
        assert!(held_keys(&third).await.len() == 20 && !waiter.is_finished());
        guard.release().await.unwrap();
        soon(waiter).await.unwrap().unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn a_detach_never_takes_a_key_that_came_free() {
    let (server, cluster) = (Server::start(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let [locker, operator] = lockers(url).await;
        let guard = locker.lock(numbered(9)).await.unwrap();
        operator.force_release(["key:4"]).await.unwrap();
        assert_fails(guard.detach(600 * SECOND).await, Lost, "key:4");
        assert_eq!((held_keys(&locker).await.len(), locker.stats().lost()), (0, 1));
    }
}

#[tokio::test]
async fn a_detach_that_is_not_confirmed_frees_its_keys() {
    let server = Server::start();
    let relay = testkit::Relay::to(&server);
    let locker = builder().response_timeout(SECOND).connect(relay.url()).await.unwrap();
    let guard = locker.lock(["a"]).await.unwrap();
    relay.hold_replies();
    assert_eq!(kind(guard.detach(600 * SECOND).await), Unavailable);
    relay.mend();
    eventually("the key is free", || server.keys().is_empty()).await;
}

/// Starts 8 workers on each of 4 lockers. Each repeats its request until that gets a key. Then this
/// frees "job:2", while "job:1" stays held.
async fn workers_around_a_held_job(
    ask: fn(&Locker) -> Request,
) -> (Server, Relay, Guard, JoinSet<Guard>) {
    let server = Server::start();
    let (relay, mut workers) = (Relay::to(&server), JoinSet::new());
    relay.delay(MS);
    let both = connect(server.url()).await.lock(["job:1", "job:2"]).await.unwrap();
    let [job_1, job_2] = both.split().try_into().unwrap();
    for locker in lockers::<4>(relay.url()).await.into_iter().cycle().take(32) {
        workers.spawn(async move {
            loop {
                if let Some(guard) = ask(&locker).await.ok().filter(|it| it.keys().len() > 0) {
                    return guard;
                }
            }
        });
    }
    let calls = server.script_calls();
    eventually("they have all asked often", || server.script_calls() > calls + 500).await;
    assert_eq!(server.calls("hset"), 0, "a request that never waits had a row in a queue");
    job_2.release().await.unwrap();
    (server, relay, job_1, workers)
}

#[tokio::test]
async fn workers_do_not_keep_each_other_from_the_last_free_job() {
    let (_server, _relay, _held, mut workers) =
        workers_around_a_held_job(|locker| locker.lock_any(["job:1", "job:2"], 1)).await;
    let guard = soon(workers.join_next()).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(guard.keys()), ["job:2"]);
}

#[tokio::test]
async fn nor_do_tries_that_always_fail_keep_anyone_from_it() {
    let (server, _relay, _held, _workers) =
        workers_around_a_held_job(|locker| locker.try_lock(["job:2", "job:1"])).await;
    connect(server.url()).await.try_lock(["job:2"]).await.unwrap().release().await.unwrap();
}
