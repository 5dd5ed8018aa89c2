//! Waiting between lockers: order, wake-ups, and what happens when none comes.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use batchlock::{Backoff, Locker};
use futures_util::future::join_all;
use testkit::{Cluster, Relay, SentinelSet, Server, eventually, soon};
use tokio::task::JoinSet;

use crate::support::*;

#[tokio::test]
async fn a_released_key_goes_to_the_oldest_waiter_of_any_locker() {
    let server = Server::start();
    let lockers = lockers::<3>(server.url()).await;
    let guard = lockers[0].lock(["hot"]).await.unwrap();
    let mut waiters = Vec::new();
    for (turn, index) in [1, 2, 0, 0, 2, 1, 1, 0, 2].into_iter().enumerate() {
        waiters.push(enqueue(&lockers[index], lockers[index].lock(["hot"])).await);
        lockers[index].ping().await.unwrap();
        eventually("its locker is in the queue", || rows(&server, "hot") >= (turn + 1).min(2))
            .await;
    }
    drop(guard);
    // A waiter that was served out of turn would keep the key, and the waiter before it would never
    // finish.
    for waiter in waiters {
        drop(soon(waiter).await.unwrap().unwrap());
    }
}

/// Passes a key back and forth. By timers alone, each pass would take a heartbeat.
async fn passes_by_wake_up(url: &str) {
    let slow_poller = || builder().backoff(Backoff::fixed(3600 * SECOND)).connect(url);
    let lockers = [slow_poller().await.unwrap(), slow_poller().await.unwrap()];
    let mut guard = lockers[0].lock(["a", "b"]).await.unwrap();
    for pass in 1..=200 {
        let next = &lockers[pass % 2];
        let waiter = enqueue(next, next.lock(["a", "b"])).await;
        next.holders(["a", "b"]).await.unwrap();
        drop(guard);
        guard = waiter.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn waiters_are_woken_by_one_server() {
    soon(passes_by_wake_up(&Server::start().url())).await;
}

#[tokio::test]
async fn waiters_are_woken_by_a_cluster() {
    soon(passes_by_wake_up(&Cluster::start().url())).await;
}

#[tokio::test]
async fn waiters_are_woken_under_sentinel() {
    soon(passes_by_wake_up(&SentinelSet::start().url())).await;
}

/// Narrow batches keep every key busy until a wide batch has had five turns.
async fn a_wide_batch_gets_its_turn(url: &str) {
    let lockers = lockers::<4>(url.to_owned()).await;
    let (in_use, stop) =
        (Arc::new([const { AtomicBool::new(false) }; 12]), Arc::new(AtomicBool::new(false)));
    let work = async |locker: &Locker, keys: Vec<usize>, in_use: &[AtomicBool]| {
        let body = locker.lock(&keys).run(async |_| {
            assert!(
                keys.iter().all(|key| !in_use[*key].swap(true, SeqCst)),
                "two holders of one key"
            );
            tokio::time::sleep(2 * MS).await;
            keys.iter().for_each(|key| in_use[*key].store(false, SeqCst));
        });
        body.await.unwrap();
    };
    let narrow = join_all((0..24).map(async |caller: usize| {
        let mut rng = fastrand::Rng::with_seed(caller as u64);
        while !stop.load(SeqCst) {
            let keys = if caller < 18 {
                vec![caller % 12]
            } else {
                (0..3).map(|n| (rng.usize(..4) * 3 + n) % 12).collect()
            };
            work(&lockers[caller % 4], keys, &*in_use).await;
        }
    }));
    let wide = async {
        for _ in 0..5 {
            work(&lockers[0], (0..12).collect(), &*in_use).await;
        }
        stop.store(true, SeqCst);
    };
    tokio::join!(narrow, wide);
}

#[tokio::test]
async fn a_wide_batch_gets_its_turn_on_one_server() {
    soon(a_wide_batch_gets_its_turn(&Server::start().url())).await;
}

#[tokio::test]
async fn a_wide_batch_gets_its_turn_on_a_cluster() {
    soon(a_wide_batch_gets_its_turn(&Cluster::start().url())).await;
}

#[tokio::test]
async fn a_release_before_the_subscription_is_not_missed() {
    let server = Server::start();
    let relay = Relay::to(&server);
    let (holder, locker) = (connect(server.url()).await, connect(relay.url()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    relay.hold_replies();
    let waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it is refused", || rows(&server, "a") == 1).await;
    guard.release().await.unwrap();
    assert_eq!(subscribers(&server), 0);
    relay.mend();
    drop(soon(waiter).await.unwrap().unwrap());
}

#[tokio::test]
async fn a_waiter_that_is_not_woken_gets_the_key_at_its_next_attempt() {
    let server = Server::start();
    let holder = connect(server.url()).await;
    let mishaps: [&dyn Fn(); 3] =
        [&|| server.run(("DEL", "lock:a")), &|| server.run(("PEXPIRE", "lock:a", 1)), &|| {
            server.run(("CLIENT", "KILL", "TYPE", "pubsub"));
            server.run(("DEL", "lock:a"));
        }];
    for mishap in mishaps {
        let (locker, guard) = (connect(server.url()).await, holder.lock(["a"]).await.unwrap());
        let waiter = enqueue(&locker, locker.lock(["a"])).await;
        eventually("it listens", || subscribers(&server) == 1).await;
        mishap();
        let before = server.script_calls();
        let next = soon(waiter).await.unwrap().unwrap();
        assert!(server.script_calls() - before <= 2, "it spun");
        drop((next, guard));
        locker.close().await;
        eventually("it has gone", || subscribers(&server) == 0).await;
    }
}

#[tokio::test]
async fn a_killed_subscription_comes_back() {
    let server = Server::start();
    let (holder, locker) = (connect(server.url()).await, connect(server.url()).await);
    let _guard = holder.lock(["a"]).await.unwrap();
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    for _ in 0..2 {
        eventually("it listens", || subscribers(&server) == 1).await;
        server.run(("CLIENT", "KILL", "TYPE", "pubsub"));
    }
}

#[tokio::test]
async fn a_foreign_holder_is_polled_at_the_backoffs_pace() {
    let server = Server::start();
    server.run(("SET", "lock:a", "foreign"));
    let locker = builder().backoff(Backoff::fixed(20 * MS)).connect(server.url()).await.unwrap();
    let (start, before) = (Instant::now(), server.script_calls());
    let waiter = enqueue(&locker, locker.lock(["a"])).await;
    // At the pace of heartbeats, this many would outlast the test's patience.
    eventually("it polls", || server.script_calls() > before + 120).await;
    assert!(start.elapsed() > 110 * 20 * MS);
    server.run(("DEL", "lock:a"));
    drop(soon(waiter).await.unwrap().unwrap());
}

#[tokio::test]
async fn five_thousand_waiters_share_three_connections() {
    let server = Server::start();
    let (holder, locker) = (connect(server.url()).await, connect(server.url()).await);
    let guard = holder.lock(numbered(5000)).await.unwrap();
    let waiters: Vec<_> =
        numbered(5000).map(|key| tokio::spawn(locker.lock([key]).run(async |_| ()))).collect();
    eventually("all have a row", || queues(&server) == 5000).await;
    waiters.iter().step_by(2).for_each(|waiter| waiter.abort());
    eventually("half have left", || queues(&server) == 2500).await;
    guard.release().await.unwrap();
    for waiter in waiters.into_iter().skip(1).step_by(2) {
        soon(waiter).await.unwrap().unwrap();
    }
    eventually("the holder has one connection left, and the waiters three", || {
        (server.clients().len(), subscribers(&server)) <= (4, 1)
    })
    .await;
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn dead_waiters_all_expire_together() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let (guard, mut doomed) =
        (locker.lock(["shared"]).await.unwrap(), worker(&server.url(), "wait"));
    eventually("its lockers are in the queue", || rows(&server, "shared") == 10).await;
    doomed.kill();
    eventually("its connections are gone", || server.clients().len() == 1).await;
    guard.release().await.unwrap();
    let before = server.script_calls();
    locker.lock(["shared"]).await.unwrap().release().await.unwrap();
    // Rows outlast their locker by about two heartbeats. Even with pub/sub not yet up, that is a
    // few attempts.
    assert!(server.script_calls() - before <= 12, "{} calls", server.script_calls() - before);
    let is_lasting = |key: &Vec<u8>| key == COUNTER || key == MARKER;
    eventually("only the lasting helpers are left", || server.raw_keys().iter().all(is_lasting))
        .await;
}

#[tokio::test]
async fn dead_queues_are_swept_while_others_wait() {
    let server = Server::start();
    server.run(("SET", "lock:a", "foreign"));
    let locker = connect(server.url()).await;
    server.run(("HSET", QUEUES, "lock:abandoned", "5 deadlocker 1\n"));
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("the dead queue is gone", || {
        (rows(&server, "a"), rows(&server, "abandoned")) == (1, 0)
    })
    .await;
}

#[tokio::test]
async fn a_batch_in_all_queues_steps_back_for_a_holders_spawned_task() {
    let server = Server::start();
    let lockers = lockers::<2>(server.url()).await;
    let order = Arc::new(Mutex::new(Vec::new()));
    let mut holder = lockers[0].lock(["a"]).await.unwrap();
    let mut tasks = JoinSet::new();
    let log = order.clone();
    tasks.spawn(lockers[1].lock(["a", "b"]).run(async move |_| log.lock().unwrap().push("batch")));
    // Bounce the batch between its two queues until it is in both.
    for (blocked_on, next) in [("a", "b"), ("b", "a")].into_iter().cycle().take(8) {
        eventually("the batch moves", || {
            rows(&server, blocked_on) == 1 && rows(&server, next) == 0
        })
        .await;
        holder = lockers[0].lock([next]).await.unwrap();
    }
    eventually("it is in both", || rows(&server, "a") + rows(&server, "b") == 2).await;
    let log = order.clone();
    let spawned = tokio::spawn(
        lockers[0].lock(["b"]).run(async move |_| log.lock().unwrap().push("spawned")),
    );
    soon(spawned).await.unwrap().unwrap();
    holder.release().await.unwrap();
    soon(tasks.join_all()).await;
    assert_eq!(*order.lock().unwrap(), ["spawned", "batch"]);
}
