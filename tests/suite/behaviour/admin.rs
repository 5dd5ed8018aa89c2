use batchlock::Locker;

use crate::support::*;

on_every_store! {
    list_takes_its_prefix_literally,
    force_release_frees_any_holder_and_wakes_waiters,
    try_set_sets_a_key_once_and_it_expires,
}

on_a_quorum! {
    list_takes_its_prefix_literally,
}

async fn list_takes_its_prefix_literally(locker: Locker) {
    let _guard = locker.lock(["a*1", "a*2", "ab", "a[b]", "a\\", "b"]).await.unwrap();
    let list = async |prefix, limit| {
        let holders = locker.list(prefix, limit).await.unwrap();
        holders.iter().map(|holder| holder.key().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(list("a*", 9).await, ["a*1", "a*2"]);
    assert_eq!(list("a[b]", 9).await, ["a[b]"]);
    assert_eq!(list("a\\", 9).await, ["a\\"]);
    assert_eq!(list("a", 3).await.len(), 3);
    assert!(list("?", 9).await.is_empty() && list("", 0).await.is_empty());

    let holders = locker.holders(["free", "b"]).await.unwrap();
    let [holder] = &holders[..] else { panic!("{holders:?}") };
    assert_eq!((holder.key(), holder.label(), holder.host().is_some()), ("b", None, true));
}

async fn force_release_frees_any_holder_and_wakes_waiters(locker: Locker) {
    let guard = locker.lock(["a"]).await.unwrap();
    locker.try_set("b", "marker", 3600 * SECOND).await.unwrap();
    let waiter = enqueue(&locker, locker.lock(["a", "b"])).await;
    assert_eq!(locker.force_release(["a", "b", "free"]).await.unwrap(), 2);
    let next = waiter.await.unwrap().unwrap();
    assert!(guard.release().await.is_err());
    next.release().await.unwrap();
}

async fn try_set_sets_a_key_once_and_it_expires(locker: Locker) {
    assert!(locker.try_set("tick", "first", 3600 * SECOND).await.unwrap());
    assert!(!locker.try_set("tick", "first", SECOND).await.unwrap());
    let holder = locker.holders(["tick"]).await.unwrap().remove(0);
    assert_eq!((holder.value(), holder.pid(), holder.acquired_at()), (Some("first"), None, None));
    assert!(holder.ttl().unwrap() > 3000 * SECOND);

    assert!(locker.try_set("brief", "", 50 * MS).await.unwrap());
    let _guard = locker.lock(["brief"]).await.unwrap();
    assert!(!locker.try_set("brief", "", SECOND).await.unwrap());
}
