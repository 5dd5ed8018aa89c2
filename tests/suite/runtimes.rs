//! Lockers and callers on different runtimes, which stop, stall or pause.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::Thread;

use batchlock::ErrorKind::{Busy, Closed};
use batchlock::Locker;
use testkit::{PATIENCE, Server};

use crate::support::*;

#[test]
fn a_lock_can_start_on_one_runtime_and_end_on_another() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = Server::start();
    let guard =
        runtime().block_on(async { connect(server.url()).await.lock(["a"]).await.unwrap() });
    std::thread::spawn(move || runtime().block_on(guard.release())).join().unwrap().unwrap();
    assert!(server.keys().is_empty());
}

/// An executor that is not tokio's.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(std::thread::current())).into();
    let (mut future, deadline) = (pin!(future.into_future()), std::time::Instant::now() + PATIENCE);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        std::thread::park_timeout(PATIENCE);
        assert!(std::time::Instant::now() < deadline, "it was not woken");
    }
}

#[test]
fn callers_work_on_any_executor_even_inside_a_tokio_task() {
    let server = Server::start();
    let scenario = |url| {
        block_on(async {
            let locker = connect(url).await;
            let guard = locker.lock(["a"]).await.unwrap();
            for _ in 0..300 {
                guard.lend(locker.lock(["a"]).run(async |_| ())).await.unwrap();
            }
            assert_eq!(kind(locker.lock(["a"]).wait(10 * MS).await), Busy);
            guard.release().await.unwrap();
            assert!(held_keys(&locker).await.is_empty());
            locker.close().await;
        });
    };
    for url in [server.url(), "memory://".into()] {
        scenario(url.clone());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(runtime.spawn(async move { scenario(url) })).unwrap();
    }
}

#[tokio::test]
async fn a_tight_loop_with_no_round_trip_lets_other_tasks_run() {
    let locker = builder().in_memory().unwrap();
    let guard = locker.lock(["a"]).await.unwrap();
    for keys in [&["a"][..], &["b"], &[]] {
        let other = tokio::spawn(async {});
        for _ in 0..1000 {
            guard.lend(locker.lock(keys).run(async |_| ())).await.unwrap();
        }
        assert!(other.is_finished(), "{keys:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guard_can_be_dropped_and_a_lock_taken_as_its_thread_exits() {
    thread_local!(static KEPT: RefCell<Option<Box<dyn Send>>> = const { RefCell::new(None) });
    let server = Server::start();
    for url in [server.url(), "memory://".into()] {
        let runtime = tokio::runtime::Handle::current();
        let locker = builder().runtime(runtime.clone()).connect(url).await.unwrap();
        let (guard, last) = (locker.lock(["a"]).await.unwrap(), locker.clone());
        let thread = std::thread::spawn(move || {
            let lock = move || block_on(last.lock(["b"]).run(async |_| ())).unwrap();
            KEPT.set(Some(Box::new((guard, OnDrop(lock.clone())))));
            // tokio's and batchlock's own thread-locals are made later, and so are destroyed first.
            drop(runtime.enter());
            lock();
        });
        thread.join().unwrap();
        assert!(locker.try_lock(["a", "b"]).await.is_ok());
    }
}

#[test]
fn holds_are_lost_when_the_lockers_runtime_stops() {
    let (home, caller) =
        (tokio::runtime::Runtime::new().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let locker = builder().runtime(home.handle().clone()).in_memory().unwrap();
    let guard = caller.block_on(locker.lock(["a"]).into_future()).unwrap();
    drop(home);
    assert!(guard.is_lost());
    assert_eq!(kind(caller.block_on(locker.lock(["b"]).into_future())), Closed);
}

#[tokio::test(start_paused = true)]
async fn a_locker_on_a_paused_runtime_follows_its_clock() {
    let locker = Locker::builder().runtime(tokio::runtime::Handle::current()).in_memory().unwrap();
    let start = tokio::time::Instant::now();
    let guard = locker.lock(["a"]).max_hold(3600 * SECOND).await.unwrap();
    assert_eq!((kind(locker.lock(["a"]).await), start.elapsed().as_secs()), (Busy, 30));
    guard.lost().await;
    assert_eq!(start.elapsed().as_secs(), 3600);
}

#[test]
fn a_body_checks_the_clock_itself_when_the_driver_is_stalled_too() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (home, caller) = (runtime(), runtime());
    let locker = builder().runtime(home.handle().clone()).in_memory().unwrap();
    let (mut polls, started) = (0, tokio::sync::Notify::new());
    let mut call = Box::pin(locker.lock(["a"]).lease(SHORT_LEASE).run(async |_| {
        started.notify_one();
        std::future::poll_fn(|_| {
            polls += 1;
            Poll::<()>::Pending
        })
        .await;
    }));
    home.block_on(async {
        tokio::select! { biased; () = started.notified() => (), _ = &mut call => panic!() }
    });
    std::thread::sleep(SHORT_LEASE);
    assert!(caller.block_on(async { futures_util::poll!(&mut call) }).is_pending());
    assert_eq!(kind(home.block_on(call)), batchlock::ErrorKind::Lost);
    assert_eq!(polls, 1);
}
