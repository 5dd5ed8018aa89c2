//! What locks cost Redis, from the server's own command counts.

use futures_util::future::{join_all, try_join_all};
use testkit::{Server, eventually};

use crate::support::*;

#[tokio::test]
async fn acquire_and_release_are_one_call_each_at_any_size() {
    let server = Server::start();
    // A lease that is longer than the grace would be renewed if the server were slow to answer.
    let builder = builder().grace(3600 * SECOND).max_keys(100_000);
    let locker = builder.connect(server.url()).await.unwrap();
    let queue_reads = server.calls("hmget");
    for size in [1, 10, 1001, 10_000, 100_000] {
        let before = server.script_calls();
        let guard = locker.lock(numbered(size)).await.unwrap();
        assert_eq!((server.script_calls() - before, server.keys().len()), (1, size));
        guard.release().await.unwrap();
        assert_eq!((server.script_calls() - before, server.keys().len()), (2, 0));
    }
    assert_eq!((server.calls("publish"), server.calls("subscribe")), (0, 0));
    assert_eq!(server.calls("hmget"), queue_reads);
}

#[tokio::test]
async fn every_other_kind_of_batch_is_one_call_each_way_too() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let mixed = || locker.lock(["a", "b"]).shared(["c", "d"]).permit("e", 2);
    for request in [mixed(), locker.lock_shared(numbered(100)), locker.lock_any(numbered(100), 9)] {
        let before = server.script_calls();
        let guard = request.await.unwrap();
        assert_eq!(server.script_calls() - before, 1);
        guard.release().await.unwrap();
        assert_eq!(server.script_calls() - before, 2);
    }
    let guard = mixed().await.unwrap();
    let before = server.script_calls();
    let parts = guard.split();
    assert_eq!((server.script_calls() - before, parts.len()), (0, 5));
}

#[tokio::test]
async fn readers_share_calls_and_one_row() {
    let server = Server::start();
    let locker =
        builder().runtime(tokio::runtime::Handle::current()).connect(server.url()).await.unwrap();
    let before = server.script_calls();
    let order = |sku| locker.lock([sku]).shared(["tenant"]).into_future();
    let _guards = try_join_all(numbered(1000).map(order)).await.unwrap();
    assert!(server.script_calls() - before <= 50, "{} calls", server.script_calls() - before);
    assert_eq!(locker.holders(["tenant"]).await.unwrap().len(), 1);
}

#[tokio::test]
async fn held_keys_and_empty_batches_send_nothing() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a", "b"]).await.unwrap();
    let before = server.script_calls();
    guard
        .lend(locker.lock(["a"]).run(async |_| locker.lock(["a", "b"]).run(async |_| ()).await))
        .await
        .unwrap()
        .unwrap();
    locker.lock([""; 0]).run(async |_| ()).await.unwrap();
    assert_eq!(server.script_calls(), before);
}

#[tokio::test]
async fn ready_operations_and_due_renewals_share_calls() {
    let server = Server::start();
    let locker =
        builder().runtime(tokio::runtime::Handle::current()).connect(server.url()).await.unwrap();
    let before = server.script_calls();
    let guards =
        join_all(numbered(2000).map(|key| locker.lock([key]).lease(3 * SHORT_LEASE).into_future()))
            .await;
    let renewals = server.calls("pexpire");
    eventually("every key is renewed", || server.calls("pexpire") >= renewals + 2000).await;
    assert!(server.script_calls() - before <= 20, "{} calls", server.script_calls() - before);
    assert!(guards.iter().all(|guard| !guard.as_ref().unwrap().is_lost()));
}

#[tokio::test]
async fn ten_thousand_waiters_cost_what_one_does() {
    let server = Server::start();
    let (holder, locker) = (connect(server.url()).await, connect(server.url()).await);
    let _guard = holder.lock(["hot"]).await.unwrap();
    let _first = enqueue(&locker, locker.lock(["hot"])).await;
    eventually("the locker listens", || subscribers(&server) == 1).await;

    let (start, before) = (std::time::Instant::now(), server.script_calls());
    let _rest: Vec<_> =
        (1..10_000).map(|_| tokio::spawn(locker.lock(["hot"]).into_future())).collect();
    eventually("all wait", || locker.stats().waiting() == 10_000).await;
    let all_in = server.script_calls();
    eventually("the locker sends heartbeats", || server.script_calls() >= all_in + 3).await;
    // One waiter costs a call for each heartbeat, and two more on subscribing.
    let calls = server.script_calls() - before;
    assert!(
        u128::from(calls) <= 3 + start.elapsed().as_millis() / 400,
        "{calls} calls in {:?}",
        start.elapsed()
    );
    assert_eq!(rows(&server, "hot"), 1);
}

/// ElastiCache Serverless allows at most 3,999 arguments in a command.
#[tokio::test]
async fn calls_that_merge_requests_have_at_most_3999_arguments() {
    let server = Server::with("slowlog-log-slower-than 0\nslowlog-max-len 1000000");
    let builder = builder().prefix("{app}:").runtime(tokio::runtime::Handle::current());
    let locker = builder.connect(server.url()).await.unwrap();
    let take_all = || {
        try_join_all(numbered(3000).map(|key| locker.lock([key]).lease(30 * SECOND).into_future()))
    };
    let guards = take_all().await.unwrap();
    // A lost connection has every lease renewed at once.
    server.run(("CLIENT", "KILL", "TYPE", "normal"));
    eventually("they are renewed", || server.calls("pexpire") >= 3000).await;
    assert_eq!(locker.force_release(numbered(3000)).await.unwrap(), 3000);
    drop(guards);

    // One release, behind which thousands of acquires are ready to share its call.
    let batch = locker.lock(numbered(3000)).await.unwrap();
    let (next, ()) = tokio::join!(take_all(), async {
        eventually("they wait", || locker.stats().waiting() == 3000).await;
        drop(batch);
    });
    drop(next.unwrap());

    // The log gives 31 arguments of a long command, and then "... (N more arguments)".
    type Entry = (u64, u64, u64, Vec<Vec<u8>>, String, String);
    let more = |(.., arguments, _, _): Entry| {
        String::from_utf8_lossy(arguments.get(31)?).split(['(', ' ']).nth(2)?.parse::<usize>().ok()
    };
    let log: Vec<Entry> = server.get(("SLOWLOG", "GET", 1_000_000));
    let most = 31 + log.into_iter().filter_map(more).max().unwrap();
    assert!((3000..=3999).contains(&most), "a command had {most} arguments");
}
