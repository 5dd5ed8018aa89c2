//! What waiting costs Redis. Each refusal reads one TTL, so `PTTL` counts the attempts.

use batchlock::{Backoff, Locker};
use futures_util::future::join_all;
use testkit::{Cluster, Server, eventually, soon};

use super::renewals_elsewhere;
use crate::support::*;

/// The attempts that a waiter may still make once its locker has subscribed. One is its first
/// attempt or its last poll, one makes up for wake-ups that it may have missed, and one finds the
/// holder for the warning of a long wait.
const ATTEMPTS: u64 = 3;

/// The attempts while a short lease is renewed this often, once `lockers` have subscribed.
async fn attempts_while_idle(server: &Server, lockers: &[Locker], renewals: u64) -> u64 {
    eventually("they listen", || subscribers(server) == lockers.len()).await;
    // The server confirmed each subscription before it answers this, so the locker knows of it.
    for locker in lockers {
        locker.holders(["a"]).await.unwrap();
    }
    let before = server.calls("pttl");
    renewals_elsewhere(renewals).await;
    server.calls("pttl") - before
}

/// Each row's priority and locker.
fn places(server: &Server, key: &str) -> Vec<String> {
    queue(server, key).lines().map(|row| row.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

#[tokio::test]
async fn idle_lockers_make_no_attempts_and_are_served_in_order() {
    const LOCKERS: usize = 40;
    let server = Server::start();
    let guard = connect(server.url()).await.lock(["leader"]).await.unwrap();
    let (lockers, mut waiters) =
        (join_all((0..LOCKERS).map(|_| connect(server.url()))).await, Vec::new());
    for (count, locker) in (1..).zip(&lockers) {
        let request = locker.lock(["leader"]);
        waiters.push(tokio::spawn(request.run(async |held| held.fence("leader"))));
        eventually("it is in the queue", || rows(&server, "leader") == count).await;
    }
    let attempts = attempts_while_idle(&server, &lockers, 6).await;
    assert!(attempts <= ATTEMPTS * LOCKERS as u64, "{attempts} attempts");
    drop(guard);
    assert!(soon(join_all(waiters)).await.into_iter().map(|it| it.unwrap().unwrap()).is_sorted());
}

#[tokio::test]
async fn waiters_on_distinct_keys_make_no_attempts_and_miss_no_key() {
    const WAITERS: usize = 3000;
    let server = Server::start();
    let (holder, locker) = (connect(server.url()).await, connect(server.url()).await);
    let _guard = holder.lock(numbered(WAITERS)).await.unwrap();
    let wait = |key| tokio::spawn(locker.lock([key]).wait(3600 * SECOND).run(async |_| ()));
    let mut waiters = Vec::from_iter(numbered(WAITERS).map(wait));
    eventually("all have a row", || queues(&server) == WAITERS).await;
    let attempts = attempts_while_idle(&server, std::slice::from_ref(&locker), 14).await;
    assert!(attempts <= ATTEMPTS * WAITERS as u64, "{attempts} attempts");

    // A plain `DEL` sends no wake-up, and no warning will cause another attempt.
    server.run(("DEL", "lock:key:1234"));
    soon(waiters.swap_remove(1234)).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_waiter_for_another_key_costs_a_call_one_read() {
    const CYCLES: u64 = 1000;
    let server = Server::start();
    let (locker, other) = (connect(server.url()).await, connect(server.url()).await);
    let _guard = locker.lock(["other"]).await.unwrap();
    let _waiter = enqueue(&other, other.lock(["other"])).await;
    eventually("it is in the queue", || rows(&server, "other") == 1).await;
    for _ in 0..CYCLES {
        locker.lock(["a"]).run(async |_| ()).await.unwrap();
    }
    // A release reads the clock only to open the queues.
    let [clock_reads, queue_reads] = ["time", "hmget"].map(|name| server.calls(name));
    assert!(
        clock_reads < CYCLES * 3 / 2 && queue_reads < CYCLES * 5 / 2,
        "{clock_reads}, {queue_reads}"
    );
}

#[tokio::test]
async fn a_poll_rewrites_no_row() {
    let server = Server::start();
    server.run(("SET", "lock:a", "foreign"));
    let locker = builder().backoff(Backoff::fixed(MS)).connect(server.url()).await.unwrap();
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it polls", || server.calls("pttl") >= 500).await;
    let (writes, polls) = (server.calls("hset") + server.calls("hdel"), server.calls("pttl"));
    assert!(writes < polls / 4, "{writes} writes in {polls} polls");
}

#[tokio::test]
async fn rows_that_are_lost_come_back_with_their_priorities() {
    let server = Server::start();
    let _guard = connect(server.url()).await.lock(["a"]).await.unwrap();
    let mut waiters = Vec::new();
    for locker in [connect(server.url()).await, connect(server.url()).await] {
        waiters.push(enqueue(&locker, locker.lock(["a"])).await);
    }
    eventually("both listen and have heartbeats", || server.get::<usize>(("HLEN", QUEUES)) == 3)
        .await;
    let before = places(&server, "a");
    server.run(("DEL", QUEUES));
    eventually("they are back", || places(&server, "a") == before).await;
}

#[tokio::test]
async fn an_old_row_counts_only_while_its_locker_sends_heartbeats() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let (seconds, _): (u64, u64) = server.get("TIME");
    let (heartbeat, in_seconds) = (b"\xfftheirs", |later: u64| (seconds + later) * 1_000_000);
    let is_refused = async |beats_until: u64| {
        // Written two seconds ago, so it has 7.5 s left.
        let row =
            format!("1 theirs +{}\n", server.get::<(u64, u64)>("TIME").0 * 1_000_000 + 7_500_000);
        server.run(("HSET", QUEUES, "lock:a", row, heartbeat, format!("1 host {beats_until}\n")));
        server.run(("PERSIST", QUEUES));
        locker.try_lock(["a"]).run(async |_| ()).await.is_err()
    };
    assert_eq!(
        [is_refused(in_seconds(3600)).await, is_refused(in_seconds(0)).await],
        [true, false]
    );
}

#[tokio::test]
async fn the_last_waiter_to_leave_takes_its_heartbeat_along() {
    let server = Server::start();
    let _guard = connect(server.url()).await.lock(["a"]).await.unwrap();
    let locker = connect(server.url()).await;
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    let fields = || server.get::<usize>(("HLEN", QUEUES));
    eventually("it sends a heartbeat", || fields() == 2).await;
    // A first heartbeat has the row posted again, and a post still unanswered would be withdrawn
    // too. That post leaves before the second heartbeat, and is answered before the call that
    // follows.
    let names: Vec<Vec<u8>> = server.get(("HKEYS", QUEUES));
    let name = names.iter().find(|name| name[0] == 0xff).unwrap();
    let heartbeat = || server.get::<Option<String>>(("HGET", QUEUES, name));
    let first = heartbeat();
    eventually("it sends another heartbeat", || heartbeat() > first).await;
    locker.holders(["a"]).await.unwrap();
    let before = server.calls("hdel");
    locker.close().await;
    assert_eq!(server.calls("hdel") - before, 2, "its row's queue, and its heartbeat");
}

#[tokio::test]
async fn busy_names_the_holder_of_now_however_long_the_wait() {
    let server = Server::start();
    let (holder, locker) = (connect(server.url()).await, connect(server.url()).await);
    let _guard = holder.lock(["a"]).label("first").await.unwrap();
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it listens", || subscribers(&server) == 1).await;
    renewals_elsewhere(1).await;
    server.run(("SET", "lock:a", "batchlock/1 other-1 1 1 host second"));
    let error = locker.lock(["a"]).wait(SECOND).await.unwrap_err();
    assert_eq!(error.holder().unwrap().label(), Some("second"));
}

#[tokio::test]
async fn a_primary_that_is_down_makes_no_other_keys_waiters_poll() {
    let mut cluster = Cluster::start();
    let (holder, locker) = (connect(cluster.url()).await, connect(cluster.url()).await);
    let owner = cluster.owner("lock:a");
    let _guard = holder.lock(["a"]).await.unwrap();
    cluster.nodes[(owner + 1) % 3].process.kill();
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    assert!(attempts_while_idle(&cluster.nodes[owner], &[locker], 4).await <= ATTEMPTS);
}
