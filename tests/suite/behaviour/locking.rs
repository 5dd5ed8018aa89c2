use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use batchlock::ErrorKind::{Busy, Closed, InvalidInput};
use batchlock::{Locker, Result};
use futures_util::FutureExt;
use futures_util::future::join_all;
use testkit::eventually;

use crate::support::*;

on_every_store! {
    a_batch_is_all_or_nothing,
    keys_are_free_after_every_exit,
    bad_input_is_refused_with_nothing_written,
    ten_thousand_keys_and_any_text_are_valid,
    waiters_go_in_order_and_fences_grow,
    close_fails_waiters_and_waits_for_holders,
}

on_a_quorum! {
    keys_are_free_after_every_exit,
    ten_thousand_keys_and_any_text_are_valid,
    waiters_go_in_order_and_fences_grow,
    close_fails_waiters_and_waits_for_holders,
}

async fn a_batch_is_all_or_nothing(locker: Locker) {
    let guard = locker.lock(["b", "a", "b"]).label("first").await.unwrap();
    assert_eq!(guard.keys().collect::<Vec<_>>(), ["a", "b"]);

    let error = locker.try_lock(["c", "b"]).await.unwrap_err();
    let holder = error.holder().unwrap();
    assert_eq!(
        (holder.key(), holder.label(), holder.pid()),
        ("b", Some("first"), Some(std::process::id()))
    );
    assert!(holder.acquired_at().unwrap() > SystemTime::now() - 60 * SECOND);
    assert_fails(Err::<(), _>(error), Busy, r#"key "b" is held by "first""#);

    // This time only the store knows that a key is taken.
    assert!(locker.try_set("marker", "x", 3600 * SECOND).await.unwrap());
    let batch = numbered(20).chain(["marker".into()]);
    assert_fails(locker.lock(batch).wait(50 * MS).await, Busy, "foreign value \"x\"");
    assert_eq!(held_keys(&locker).await, ["a", "b", "marker"]);

    let waiter = enqueue(&locker, locker.lock(["a", "z"])).await;
    locker.try_lock(["z"]).await.unwrap().release().await.unwrap();
    drop(guard);
    let guard = waiter.await.unwrap().unwrap();
    let stats = locker.stats();
    assert_eq!(
        (stats.held(), stats.waiting(), stats.granted(), stats.busy(), stats.lost()),
        (1, 0, 3, 2, 0)
    );
    assert!(stats.waited() >= 50 * MS);
    guard.release().await.unwrap();
}

async fn keys_are_free_after_every_exit(locker: Locker) {
    let request = || locker.try_lock(["a", "b"]);
    let held = request().run(async |held| held).await.unwrap();
    assert!(held.is_lost(), "a view that outlives its body must not look held");
    assert_eq!(request().run(async |_| Err::<(), _>("no")).await.unwrap(), Err("no"));

    let panic = AssertUnwindSafe(request().run(async |_| panic!("boom"))).catch_unwind().await;
    assert_eq!(panic.map(|_: Result<()>| ()).unwrap_err().downcast_ref(), Some(&"boom"));

    let task = tokio::spawn(request().run(async |_| pending::<()>().await));
    eventually("the body starts", || locker.stats().held() == 1).await;
    task.abort();
    assert!(task.await.unwrap_err().is_cancelled());

    let guard = request().await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    drop(request().await.unwrap());
    assert!(locker.holders(["a", "b"]).await.unwrap().is_empty());
    assert_eq!(locker.lock([""; 0]).run(async |held| held.keys().len()).await.unwrap(), 0);
}

async fn bad_input_is_refused_with_nothing_written(locker: Locker) {
    assert_fails(locker.lock(numbered(10_001)).await, InvalidInput, "10000");
    assert_fails(locker.lock(0u64..).await, InvalidInput, "10000");
    assert_fails(locker.lock(std::iter::repeat("a")).await, InvalidInput, "10000");
    assert_fails(locker.lock(["a", ""]).await, InvalidInput, "empty");
    assert_fails(locker.lock(["a".into(), "é".repeat(2049)]).await, InvalidInput, "4096");
    assert_fails(locker.lock(["a"]).lease(99 * MS).await, InvalidInput, "100 ms");
    assert_fails(locker.lock(["a"]).lease(Duration::MAX).await, InvalidInput, "10 years");
    assert_fails(locker.lock(["a"]).max_hold(Duration::ZERO).await, InvalidInput, "max_hold");
    assert_fails(locker.lock(["a"]).label("x".repeat(4097)).await, InvalidInput, "label");
    assert_fails(locker.try_set("a", "v", Duration::ZERO).await, InvalidInput, "ttl");
    assert_fails(locker.try_set("", "v", SECOND).await, InvalidInput, "empty");
    assert_fails(locker.force_release([""]).await, InvalidInput, "empty");
    assert!(held_keys(&locker).await.is_empty());
    drop(locker.lock(["a"]).wait(Duration::MAX).max_hold(Duration::MAX).await.unwrap());
}

async fn ten_thousand_keys_and_any_text_are_valid(locker: Locker) {
    let odd =
        ["a b", "\r\n\0", "{", "}{x}", "*?[", "%s%d", "ÿfence", "'\"]]", "🔒"].map(String::from);
    let keys: Vec<_> = odd.into_iter().chain(["x".repeat(4096)]).chain(numbered(9990)).collect();
    let label = "a label\n%s 'ü'";
    let guard = locker.lock(keys.iter().chain(&keys).chain(&keys)).label(label).await.unwrap();
    assert_eq!(guard.fences().filter(|(_, fence)| *fence > 0).count(), 10_000);
    for holder in locker.holders(&keys[..10]).await.unwrap() {
        assert_eq!(holder.label(), Some(label));
    }
    assert!(held_keys(&locker).await.iter().eq(guard.keys()));
    guard.release().await.unwrap();
    assert!(held_keys(&locker).await.is_empty());
}

async fn waiters_go_in_order_and_fences_grow(locker: Locker) {
    let grants = Mutex::new(Vec::new());
    let take = async |turn: usize| {
        let request = locker.lock(["hot".to_owned(), format!("own:{turn}")]);
        request
            .run(async |held| grants.lock().unwrap().push((turn, held.fence("hot").unwrap())))
            .await
            .unwrap();
    };
    join_all((0..25).map(take)).await;
    let grants = grants.into_inner().unwrap();
    assert!(grants.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1), "{grants:?}");
    assert!(grants[24].1 < 1 << 53);
}

async fn close_fails_waiters_and_waits_for_holders(locker: Locker) {
    let guard = locker.lock(["a"]).await.unwrap();
    let waiter = enqueue(&locker, locker.lock(["a"])).await;
    let mut closing = Box::pin(locker.close());
    assert!(closing.as_mut().now_or_never().is_none());
    assert_eq!(kind(waiter.await.unwrap()), Closed);
    assert_eq!(kind(locker.lock(["b"]).await), Closed);
    assert_eq!(kind(locker.ping().await), Closed);
    guard.lend(locker.lock(["b"])).await.unwrap().release().await.unwrap();
    assert!(closing.as_mut().now_or_never().is_none());
    guard.release().await.unwrap();
    closing.await;
    assert_eq!(kind(locker.lock(["a"]).await), Closed);
    locker.close().await;
}
