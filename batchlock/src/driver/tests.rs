use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use super::*;
use crate::{ErrorKind, Locker};

/// Counts its wake-ups, and checks that each could use the locker.
struct Probe(Locker, AtomicUsize);

impl Wake for Probe {
    fn wake(self: Arc<Self>) {
        assert!(self.0.engine().is_unlocked(), "woken under the mutex");
        self.1.fetch_add(1, Ordering::Relaxed);
    }
}

/// The driver shares the test's only thread, so nothing else can be holding the mutex.
fn locker() -> Locker {
    Locker::builder().runtime(tokio::runtime::Handle::current()).in_memory().unwrap()
}

#[tokio::test]
async fn callers_are_woken_after_the_mutex_is_unlocked() {
    let locker = locker();
    let woken = Arc::new(Probe(locker.clone(), AtomicUsize::new(0)));
    let waker = Waker::from(woken.clone());
    let cx = &mut Context::from_waker(&waker);
    let (released, evicted) =
        (locker.lock(["a"]).await.unwrap(), locker.lock(["b"]).await.unwrap());
    let (mut waiter, mut watcher) = (pin!(locker.lock(["a"]).into_future()), pin!(evicted.lost()));
    assert!(waiter.as_mut().poll(cx).is_pending() && watcher.as_mut().poll(cx).is_pending());

    drop(released);
    locker.force_release(["b"]).await.unwrap();
    assert_eq!(woken.1.load(Ordering::Relaxed), 2);
    assert!(matches!(waiter.poll(cx), Poll::Ready(Ok(_))) && watcher.poll(cx).is_ready());
}

#[tokio::test]
async fn a_panic_under_the_mutex_loses_every_hold_and_closes_every_request() {
    let locker = locker();
    let guard = locker.lock(["a"]).await.unwrap();
    let mut waiter = pin!(locker.lock(["a"]).into_future());
    assert!(waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());

    locker.engine().panic_under_the_mutex();
    assert!(guard.is_lost());
    assert_eq!(waiter.await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(locker.lock(["b"]).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
}
