//! Nested requests by the thousand. The engine's own tests count its steps on such families.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

use batchlock::{Locker, Result};
use futures_util::future::{LocalBoxFuture, join_all};
use testkit::{Server, soon};

use crate::support::*;

/// Three bodies ask for the key again and again, so that one of them is always waiting.
async fn a_plain_waiter_is_served(nested: &Locker, plain: &Locker) {
    let (is_served, blocker) = (Cell::new(false), nested.lock(["hot"]).await.unwrap());
    let stream = |outer| {
        nested.lock([outer]).run(async |_| {
            while !is_served.get() {
                nested.lock(["hot"]).run(async |_| tokio::time::sleep(2 * MS).await).await.unwrap();
            }
        })
    };
    let waiter = async {
        testkit::eventually("the streams wait", || nested.stats().granted() == 4).await;
        let waiter = enqueue(plain, plain.lock(["hot"])).await;
        drop(blocker);
        drop(waiter.await.unwrap().unwrap());
        is_served.set(true);
    };
    let (streams, ()) = soon(async { tokio::join!(join_all((0..3).map(stream)), waiter) }).await;
    assert!(streams.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_stream_of_nested_requests_does_not_starve_a_plain_waiter_here() {
    let locker = builder().in_memory().unwrap();
    a_plain_waiter_is_served(&locker, &locker).await;
}

#[tokio::test]
async fn a_stream_of_nested_requests_does_not_starve_a_plain_waiter_elsewhere() {
    let server = Server::start();
    a_plain_waiter_is_served(&connect(server.url()).await, &connect(server.url()).await).await;
}

#[tokio::test]
async fn a_nested_request_passes_a_queue_that_alone_holds_it_back() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let outer = locker.lock(["outer"]).await.unwrap();
    for wait in [0, 1, 3600] {
        // Someone heads the free key's queue for good, as a batch that waits for "outer" would.
        server.run(("HSET", QUEUES, "lock:a", "1 batch +9000000000000000\n"));
        server.run(("PERSIST", QUEUES));
        let nested = locker.lock(["a"]).wait(wait * SECOND);
        soon(outer.lend(nested)).await.unwrap().release().await.unwrap();
        assert_eq!(rows(&server, "a"), 1);
    }
}

#[test]
fn each_level_of_a_recursion_is_polled_a_few_times() {
    const DEPTH: usize = 1000;
    fn recurse<'a>(
        locker: &'a Locker,
        depth: usize,
        polls: &'a Cell<usize>,
    ) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let body = async |_| {
                if depth > 1 {
                    recurse(locker, depth - 1, polls).await
                }
            };
            let mut level = pin!(locker.lock(["key"]).run(body));
            let counted = poll_fn(|cx| {
                polls.set(polls.get() + 1);
                level.as_mut().poll(cx)
            });
            counted.await.unwrap();
        })
    }
    let test = || {
        let (locker, polls) = (builder().in_memory().unwrap(), Cell::new(0));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(recurse(&locker, DEPTH, &polls));
        assert!(polls.get() <= 8 * DEPTH, "{} polls", polls.get());
    };
    std::thread::Builder::new().stack_size(256 << 20).spawn(test).unwrap().join().unwrap();
}
