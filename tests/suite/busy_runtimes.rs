//! A locker does its I/O on a runtime that keeps it busy. It must go on when that runtime stops.

use batchlock::{Guard, Locker};
use testkit::{Server, wait_until};
use tokio::runtime::{Builder, Runtime};

use crate::support::*;

/// Runs `test` with each kind of runtime, over TCP and over a Unix socket.
fn with_each_runtime(test: impl Fn(&Server, &Locker, Runtime)) {
    let server = Server::start();
    for url in [server.url(), format!("redis+unix://{}", server.socket().display())] {
        let locker = pollster::block_on(connect(url));
        for mut kind in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            test(&server, &locker, kind.worker_threads(1).enable_all().build().unwrap());
            wait_until("no key is left", || server.keys().is_empty());
        }
    }
}

/// Keeps the locker busy for long enough to draw its I/O to this runtime, and then takes a key.
async fn lock_after_a_burst(locker: Locker) -> Guard {
    for key in numbered(300) {
        locker.lock([key]).run(async |_| ()).await.unwrap();
    }
    locker.lock(["held"]).lease(SHORT_LEASE).await.unwrap()
}

/// Runs `blocked` on the runtime's only thread, right after a burst.
fn block_after_a_burst(runtime: &Runtime, locker: &Locker, blocked: impl FnOnce(Guard)) {
    let ((send_guard, guard), (unblock, block)) =
        (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
    let burst = lock_after_a_burst(locker.clone());
    let task = runtime.spawn(async move {
        send_guard.send(burst.await).unwrap();
        let _ = block.recv();
    });
    std::thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(task));
        let _unblock = unblock;
        blocked(guard.recv().unwrap());
    });
}

fn wait_for_more_than_a_lease_of_renewals(server: &Server, guard: &Guard) {
    let before = server.calls("pexpire");
    wait_until("it is renewed", || server.calls("pexpire") >= before + 4 || guard.is_lost());
    assert!(!guard.is_lost());
}

/// Takes and frees a key from a thread that has no runtime.
fn assert_works(locker: &Locker) {
    let locker = locker.clone();
    let call = std::thread::spawn(move || {
        pollster::block_on(locker.lock(["other"]).run(async |_| ())).unwrap()
    });
    wait_until("the call ends", || call.is_finished());
    call.join().unwrap();
}

#[test]
fn a_hold_is_renewed_while_the_runtime_is_blocked() {
    with_each_runtime(|server, locker, runtime| {
        block_after_a_burst(&runtime, locker, |guard| {
            wait_for_more_than_a_lease_of_renewals(server, &guard);
        });
    });
}

#[test]
fn another_thread_can_lock_while_the_runtime_is_blocked() {
    with_each_runtime(|_, locker, runtime| {
        block_after_a_burst(&runtime, locker, |_guard| assert_works(locker));
    });
}

#[test]
fn a_call_that_is_cancelled_just_before_the_runtime_blocks_frees_its_keys() {
    with_each_runtime(|server, locker, runtime| {
        runtime.block_on(async {
            let _guard = lock_after_a_burst(locker.clone()).await;
            let (held, mut sent) =
                (locker.lock(["a"]).await.unwrap(), locker.lock(["b"]).into_future());
            let _ = futures_util::poll!(std::pin::Pin::new(&mut sent));
            tokio::task::yield_now().await;
            drop((held, sent));
            wait_until("both are freed", || server.keys() == ["lock:held"]);
        });
    });
}

#[test]
fn the_locker_and_its_holds_outlive_the_runtime() {
    with_each_runtime(|server, locker, runtime| {
        let guard = runtime.block_on(runtime.spawn(lock_after_a_burst(locker.clone()))).unwrap();
        drop(runtime);
        assert_works(locker);
        wait_for_more_than_a_lease_of_renewals(server, &guard);
        pollster::block_on(guard.release()).unwrap();
    });
}

#[test]
fn runtimes_can_come_and_go_in_the_middle_of_calls() {
    let server = Server::start();
    let locker = pollster::block_on(connect(server.url()));
    let guard = pollster::block_on(locker.lock(["held"]).into_future()).unwrap();
    for round in 0..40 {
        let mut kind = [Builder::new_current_thread, Builder::new_multi_thread][round % 2]();
        let runtime = kind.enable_all().build().unwrap();
        let work = |key: String, locker: Locker| async move {
            loop {
                locker.lock([&key]).run(async |_| ()).await.unwrap();
            }
        };
        let tasks = Vec::from_iter(numbered(4).map(|key| runtime.spawn(work(key, locker.clone()))));
        let before = server.script_calls();
        runtime
            .block_on(testkit::eventually("it is busy", || server.script_calls() > before + 100));
        assert!(tasks.iter().all(|task| !task.is_finished()));
    }
    wait_until("only the guard's key is left", || server.keys() == ["lock:held"]);
    assert!(!guard.is_lost());
}

#[test]
fn callers_may_be_on_a_runtime_with_no_io_or_timers() {
    let server = Server::start();
    let runtime = Builder::new_current_thread().build().unwrap();
    let guard = runtime.block_on(async { lock_after_a_burst(connect(server.url()).await).await });
    runtime.block_on(guard.release()).unwrap();
    assert!(server.keys().is_empty());
}
