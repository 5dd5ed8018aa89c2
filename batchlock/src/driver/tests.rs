use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use testkit::{Server, soon};

use crate::api::locker::Locker;
use crate::protocol::ErrorKind;

/// Counts its wake-ups, and checks that each could use the locker.
struct Witness(Locker, AtomicUsize);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        assert!(self.0.engine().is_unlocked(), "woken under the mutex");
        self.1.fetch_add(1, Ordering::Relaxed);
    }
}

/// The driver shares the test's only thread, so nothing else can be holding the mutex.
async fn connect(url: &str) -> Locker {
    Locker::builder().runtime(tokio::runtime::Handle::current()).connect(url).await.unwrap()
}

#[tokio::test]
async fn callers_are_woken_after_the_mutex_is_unlocked() {
    let locker = connect("memory://").await;
    let woken = Arc::new(Witness(locker.clone(), AtomicUsize::new(0)));
    let waker = Waker::from(woken.clone());
    let cx = &mut Context::from_waker(&waker);
    let (released, freed) = (locker.lock(["a"]).await.unwrap(), locker.lock(["b"]).await.unwrap());
    let (mut waiter, mut watcher) = (pin!(locker.lock(["a"]).into_future()), pin!(freed.lost()));
    assert!(waiter.as_mut().poll(cx).is_pending() && watcher.as_mut().poll(cx).is_pending());

    drop(released);
    locker.force_release(["b"]).await.unwrap();
    assert_eq!(woken.1.load(Ordering::Relaxed), 2);
    assert!(matches!(waiter.poll(cx), Poll::Ready(Ok(_))) && watcher.poll(cx).is_ready());
}

#[tokio::test]
async fn a_panic_under_the_mutex_loses_every_hold_and_closes_every_request() {
    let server = Server::start();
    for url in ["memory://", &server.url()] {
        let locker = connect(url).await;
        let guard = locker.lock(["a"]).await.unwrap();
        let mut waiter = pin!(locker.lock(["a"]).into_future());
        assert!(waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());

        locker.engine().panic_under_the_mutex();
        assert!(guard.is_lost());
        assert_eq!(soon(waiter).await.unwrap_err().kind(), ErrorKind::Closed);
        let late = soon(locker.lock(["b"]).into_future()).await;
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(soon(guard.release()).await.unwrap_err().kind(), ErrorKind::Lost);
    }
}

#[tokio::test]
async fn a_waker_that_panics_stops_the_engine_and_not_whoever_woke_it() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            panic!("a bug in an executor");
        }
    }
    let locker = connect("memory://").await;
    let (first, other) = (locker.lock(["a"]).await.unwrap(), locker.lock(["b"]).await.unwrap());
    let (mut waiter, waker) = (pin!(locker.lock(["a"]).into_future()), Arc::new(Bomb).into());
    assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(first);
    assert!(other.is_lost());
}

#[tokio::test]
async fn a_turn_sees_the_mail_that_was_posted_before_it() {
    let server = Server::start();
    let locker = connect(&server.url()).await;
    let (outer, other) = (locker.lock(["a"]).await.unwrap(), locker.lock(["b"]).await.unwrap());
    drop(other);
    assert!(outer.lend(locker.try_lock(["b"])).await.is_ok());
}

#[tokio::test]
async fn the_last_handle_blocks_no_task_and_no_thread_that_the_driver_may_need() {
    let locker = Locker::in_memory();
    assert!(locker.engine().may_block());
    assert!(!tokio::spawn(async move { locker.engine().may_block() }).await.unwrap());
    assert!(!connect("memory://").await.engine().may_block());
}
