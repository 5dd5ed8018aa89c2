//! `Locker::enclosing`.

use batchlock::{Locker, MemoryStore, OnLost};
use futures_util::future::join_all;

use crate::support::*;

/// The keys of the body that is found.
fn found(locker: &Locker, key: &str) -> Option<String> {
    locker.enclosing(key).map(|held| Vec::from_iter(held.keys()).join(" "))
}

#[tokio::test]
async fn it_finds_the_innermost_body_that_has_the_key_in_any_mode() {
    let locker = builder().in_memory().unwrap();
    let all = || ["a", "b", "c", "d"].map(|key| found(&locker, key).unwrap_or_default());
    let outer = locker.lock(["a"]).shared(["b"]).run(async |outer| {
        assert_eq!(locker.enclosing('a').unwrap().fence_token(), outer.fence_token());
        // `join_all` gives each of this many futures a waker of its own.
        let inner = || locker.lock_shared(["a"]).permit("c", 2).run(async |_| all());
        for seen in join_all((0..40).map(|_| inner())).await {
            assert_eq!(seen.unwrap(), ["a c", "a b", "a c", ""]);
        }
        assert_eq!(all(), ["a b", "a b", "", ""]);
    });
    outer.await.unwrap();
    assert_eq!(all(), [""; 4]);
}

#[tokio::test]
async fn it_finds_nothing_of_a_sibling_another_task_or_another_locker() {
    let store = MemoryStore::new();
    let [locker, other] = [(); 2].map(|()| builder().memory_store(&store).unwrap());
    let (start, started) = tokio::sync::oneshot::channel();
    let body = locker.lock(["a"]).run(async |_| {
        start.send(()).unwrap();
        let (local, in_a_task) = (tokio::task::LocalSet::new(), locker.clone());
        let task = local.spawn_local(async move { found(&in_a_task, "a") });
        assert_eq!((local.run_until(task).await.unwrap(), found(&other, "a")), (None, None));
        let through_another = other.lock(["b"]).run(async |_| found(&locker, "a"));
        assert_eq!(through_another.await.unwrap().as_deref(), Some("a"));
        // This is how rayon would run an unrelated call on top of the body.
        let not_awaited = locker.lock(["c"]).run(async |_| found(&locker, "a"));
        assert_eq!(pollster::block_on(not_awaited).unwrap(), None);
    });
    let sibling = async {
        started.await.unwrap();
        found(&locker, "a")
    };
    let (body, seen) = tokio::join!(body, sibling);
    assert_eq!((body.unwrap(), seen), ((), None));
}

#[tokio::test]
async fn a_guard_is_found_only_while_it_lends_and_a_part_only_for_its_key() {
    let locker = builder().in_memory().unwrap();
    let both = async || ["a", "b"].map(|key| found(&locker, key).unwrap_or_default());
    let guard = locker.lock(["a", "b"]).await.unwrap();
    assert_eq!(both().await, [""; 2]);
    assert_eq!(guard.lend(both()).await, ["a b"; 2]);
    assert_eq!(guard.split()[1].lend(both()).await, ["", "b"]);
}

#[test]
fn it_finds_blocking_bodies() {
    let locker = builder().in_memory().unwrap();
    let inner = || locker.lock(["b"]).run_blocking(|_| ["a", "b"].map(|key| found(&locker, key)));
    let seen = locker.lock(["a"]).run_blocking(|_| inner()).unwrap().unwrap();
    assert_eq!(seen, [Some("a".into()), Some("b".into())]);
}

#[tokio::test]
async fn a_body_that_runs_on_after_a_loss_is_found_and_is_lost() {
    let locker = builder().in_memory().unwrap();
    let body = locker.lock(["a"]).on_lost(OnLost::Finish).run(async |_| {
        assert!(!locker.enclosing("a").unwrap().is_lost());
        locker.force_release(["a"]).await.unwrap();
        locker.enclosing("a").unwrap().is_lost()
    });
    assert!(body.await.unwrap());
}
