use std::future::pending;

use batchlock::ErrorKind::{Busy, Lost};
use batchlock::{Locker, OnLost};

use crate::support::*;

on_every_store! {
    renewal_goes_on_while_the_runtime_is_blocked,
    max_hold_ends_a_lock_that_is_never_let_go,
    one_lost_key_loses_the_batch,
}

on_a_quorum! {
    max_hold_ends_a_lock_that_is_never_let_go,
    one_lost_key_loses_the_batch,
}

async fn renewal_goes_on_while_the_runtime_is_blocked(locker: Locker) {
    let guard = locker.lock(["a", "b"]).lease(SHORT_LEASE).await.unwrap();
    std::thread::sleep(SHORT_LEASE * 3 / 2);
    assert!(!guard.is_lost());
    let holders = locker.holders(["a", "b"]).await.unwrap();
    assert_eq!(holders.iter().filter(|holder| holder.ttl().unwrap() <= SHORT_LEASE).count(), 2);
    guard.release().await.unwrap();
}

async fn max_hold_ends_a_lock_that_is_never_let_go(locker: Locker) {
    let stuck = locker.lock(["a"]).max_hold(SECOND).await.unwrap();
    let next = locker.lock(["a"]).await.unwrap();
    assert!(stuck.is_lost() && next.fence("a") > stuck.fence("a"));
    assert_fails(stuck.release().await, Lost, "max_hold");
    next.release().await.expect("the late release leaves the new holder alone");

    let body = locker.lock(["a"]).max_hold(SECOND).run(async |_| pending::<()>().await);
    assert_eq!(kind(body.await), Lost);
    assert_eq!(locker.stats().lost(), 2);
}

async fn one_lost_key_loses_the_batch(locker: Locker) {
    let cancelled = locker.lock(["a", "b"]).run(async |_| {
        locker.force_release(["a"]).await.unwrap();
        pending::<()>().await;
    });
    assert_fails(cancelled.await, Lost, r#"key "a""#);

    let request = locker.lock(["a", "b"]).lease(SHORT_LEASE).on_lost(OnLost::Finish);
    let finished = request.run(async |held| {
        locker.force_release(["a"]).await.unwrap();
        held.lost().await;
        let (a, b) = (locker.try_lock(["a"]), locker.lock(["b"]).wait(SHORT_LEASE * 3 / 2));
        tokio::spawn(a.into_future()).await.unwrap().unwrap().release().await.unwrap();
        assert_eq!(
            kind(tokio::spawn(b.into_future()).await.unwrap()),
            Busy,
            "the other key stays held"
        );
        "value"
    });
    assert_eq!(finished.await.unwrap(), "value");
    assert!(held_keys(&locker).await.is_empty());
}
