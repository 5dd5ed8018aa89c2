//! Lockers that share a `MemoryStore`.

use batchlock::ErrorKind::{Busy, Lost, Unavailable};
use batchlock::MemoryStore;
use testkit::soon;
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn lockers_on_their_own_threads_exclude_each_other() {
    let (store, count) = (MemoryStore::new(), std::sync::Arc::new(std::sync::Mutex::new(0)));
    let process = |_| {
        let (locker, count) = (builder().memory_store(&store.clone()).unwrap(), count.clone());
        tokio::spawn(async move {
            for _ in 0..200 {
                let _guard = locker.lock(["count"]).await.unwrap();
                let seen = *count.lock().unwrap();
                tokio::task::yield_now().await;
                *count.lock().unwrap() = seen + 1;
            }
        })
    };
    soon(futures_util::future::try_join_all((0..4).map(process))).await.unwrap();
    assert_eq!(*count.lock().unwrap(), 800);
}

#[tokio::test(start_paused = true)]
async fn they_are_woken_at_once_and_in_order_and_borrow_nothing() {
    let store = MemoryStore::new();
    let [holder, first] = [(); 2].map(|()| paused_on(&store));
    let guard = holder.lock(["a"]).await.unwrap();
    assert_eq!(kind(guard.lend(first.try_lock(["a"])).await), Busy);
    sleep(600 * SECOND).await;
    let first = enqueue(&first, first.lock(["a"])).await;
    sleep(MS).await;
    let late = paused_on(&store);
    let (late, start) = (enqueue(&late, late.lock(["a"])).await, Instant::now());
    drop(guard);
    let (earlier, is_late_waiting) =
        (first.await.unwrap().unwrap().fence("a"), !late.is_finished());
    assert!(is_late_waiting && late.await.unwrap().unwrap().fence("a") > earlier);
    assert_eq!(start.elapsed(), NO_WAIT);
}

#[tokio::test]
async fn another_prefix_or_another_store_is_another_world() {
    let store = MemoryStore::new();
    let _guard = builder().memory_store(&store).unwrap().lock(["a"]).await.unwrap();
    for other in [builder().prefix("b:").memory_store(&store), builder().in_memory()] {
        assert!(other.unwrap().try_lock(["a"]).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_fails_requests_and_short_leases_and_spares_the_rest() {
    let store = MemoryStore::new();
    let [locker, other] = [(); 2].map(|()| paused_on(&store));
    let (long, short) = (locker.lock(["a"]).await, locker.lock(["b"]).lease(SHORT_LEASE).await);
    let waiter = enqueue(&other, other.lock(["a"]).wait(FOR_EVER)).await;
    store.set_available(false);
    assert_fails(locker.lock(["c"]).await, Unavailable, "memory store");
    assert_eq!(
        (kind(locker.ping().await), kind(locker.list("", 1).await)),
        (Unavailable, Unavailable)
    );
    store.set_available(true);
    assert_fails(short.unwrap().release().await, Lost, "lease ended");
    long.unwrap().release().await.unwrap();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
    assert!(held_keys(&locker).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn clearing_it_loses_every_hold_and_fences_go_on_growing() {
    let store = MemoryStore::new();
    let [locker, other] = [(); 2].map(|()| paused_on(&store));
    for _ in 0..10_000 {
        drop(locker.lock(["a"]).await);
    }
    let guard = locker.lock(["a"]).await.unwrap();
    let (waiter, start) = (enqueue(&other, other.lock(["a"])).await, Instant::now());
    store.clear();
    guard.lost().await;
    assert!(waiter.await.unwrap().unwrap().fence("a") > guard.fence("a"));
    assert_eq!(start.elapsed(), NO_WAIT);
}
