//! Lockers and callers on different runtimes, which stop, stall or pause.

use batchlock::ErrorKind::{Busy, Closed};
use batchlock::Locker;
use testkit::Server;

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
            std::task::Poll::<()>::Pending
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
