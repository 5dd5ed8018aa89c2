//! Whom the fence admits, refuses and makes wait.

use batchlock::{Locker, MemoryStore};
use futures_util::future::join_all;
use std::time::Duration;

use crate::support::*;

on_both_databases! {
    a_later_writer_keeps_out_every_earlier_holder,
    a_writer_that_rolled_back_keeps_out_nobody,
    one_stale_key_refuses_the_whole_batch,
    readers_share_a_row_and_a_writer_waits_for_them_all,
    the_first_reader_of_a_key_keeps_out_its_writer_and_no_other,
    a_stale_holder_that_has_waited_is_refused,
    permits_are_ignored,
    borrowed_split_kept_and_resumed_keys_keep_their_order,
    overlapping_batches_never_deadlock,
}

async fn a_later_writer_keeps_out_every_earlier_holder(it: Fenced) {
    let earlier = [it.writer("a").await, it.reader("a").await];
    for token in earlier.iter().chain(&earlier) {
        assert_eq!(it.visit(token).await, Ok(()));
    }
    let (writer, later_reader) = (it.writer("a").await, it.reader("a").await);
    let again = it.fence(it.enter(&writer).await.unwrap(), &writer);
    again.await.unwrap().unwrap().commit().await.unwrap();
    for token in &earlier {
        assert_eq!(it.visit(token).await, Err(STALE.into()));
    }
    assert_eq!((it.visit(&writer).await, it.visit(&later_reader).await), (Ok(()), Ok(())));
}

async fn a_writer_that_rolled_back_keeps_out_nobody(it: Fenced) {
    let (earlier, later) = (it.writer("a").await, it.writer("a").await);
    it.enter(&later).await.unwrap().rollback().await.unwrap();
    assert_eq!(it.visit(&earlier).await, Ok(()));
}

async fn one_stale_key_refuses_the_whole_batch(it: Fenced) {
    for key in ["a", "b", "c", "d"] {
        let batch = token(it.locker.lock(["a", "c"]).shared(["b", "d"])).await;
        assert_eq!(it.visit(&batch).await, Ok(()));
        it.visit(&it.writer(key).await).await.unwrap();
        assert_eq!(it.visit(&batch).await, Err(STALE.into()), "{key}");
    }
}

async fn readers_share_a_row_and_a_writer_waits_for_them_all(it: Fenced) {
    let (first, second) = (it.reader("a").await, it.reader("a").await);
    it.visit(&second).await.unwrap();
    let readers = [it.enter(&second).await.unwrap(), it.enter(&first).await.unwrap()];
    let writer = it.fence(it.begin().await, &it.writer("a").await);
    for reader in readers {
        it.until_waiting(1).await;
        assert!(!writer.is_finished());
        reader.commit().await.unwrap();
    }
    assert!(writer.await.unwrap().is_ok());
}

async fn the_first_reader_of_a_key_keeps_out_its_writer_and_no_other(it: Fenced) {
    let reader = it.enter(&it.reader("a").await).await.unwrap();
    it.visit(&token(it.locker.lock(0..10).shared(10..20)).await).await.unwrap();
    let writer = it.fence(it.begin().await, &it.writer("a").await);
    it.until_waiting(1).await;
    reader.commit().await.unwrap();
    assert!(writer.await.unwrap().is_ok());
}

async fn a_stale_holder_that_has_waited_is_refused(it: Fenced) {
    // The key has no row the first time.
    for _ in 0..2 {
        let stale = [it.writer("a").await, it.reader("a").await];
        let later = it.enter(&it.writer("a").await).await.unwrap();
        let calls = [it.fence(it.begin().await, &stale[0]), it.fence(it.begin().await, &stale[1])];
        it.until_waiting(2).await;
        later.commit().await.unwrap();
        for call in calls {
            assert_eq!(call.await.unwrap().err().as_deref(), Some(STALE));
        }
    }
}

async fn permits_are_ignored(it: Fenced) {
    let permit = token(it.locker.lock_permit("a", 2)).await;
    let _writer = it.enter(&it.writer("a").await).await.unwrap();
    assert_eq!(it.visit(&permit).await, Ok(()));
    assert_eq!(it.visit(&token(it.locker.lock(["b"]).permit("a", 2)).await).await, Ok(()));
    assert_eq!(it.visit(&token(it.locker.lock([""; 0])).await).await, Ok(()));
}

async fn borrowed_split_kept_and_resumed_keys_keep_their_order(it: Fenced) {
    let store = MemoryStore::new();
    let [ours, theirs] = [(); 2].map(|()| Locker::builder().memory_store(&store).unwrap());
    let guard = ours.lock(["a"]).shared(["b"]).await.unwrap();
    let borrowers = [ours.lock(["a"]), ours.lock_shared(["a", "b"])];
    let mut same_holder = vec![guard.fence_token()];
    for borrower in borrowers {
        same_holder.push(guard.lend(token(borrower)).await);
    }
    let [a, _b] = guard.split().try_into().unwrap();
    same_holder.push(a.fence_token());
    for token in same_holder.iter().chain(&same_holder) {
        assert_eq!(it.visit(token).await, Ok(()));
    }

    let (mut earlier, ticket) = (a.fence_token(), a.detach(Duration::from_secs(60)).await.unwrap());
    let keeping = || ours.lock(["a"]).keep(Duration::from_millis(50));
    for request in [theirs.lock(["a"]).resume(ticket), keeping(), keeping(), theirs.lock(["a"])] {
        let later = token(request).await;
        assert_eq!((it.visit(&later).await, it.visit(&earlier).await), (Ok(()), Err(STALE.into())));
        earlier = later;
    }
}

/// Holders that have all lost their locks reach the database together, with the same keys in
/// different modes.
async fn overlapping_batches_never_deadlock(it: Fenced) {
    let keys = Vec::from_iter((0..30).map(|number| format!("key:{number}")));
    it.visit(&token(it.locker.lock(&keys)).await).await.unwrap();
    for seed in testkit::seeds(10) {
        let (mut rng, mut tokens) = (fastrand::Rng::with_seed(seed.0), Vec::new());
        for _ in 0..8 {
            let [exclusive, shared] = [(); 2].map(|()| rng.choose_multiple(&keys, 10));
            tokens.push(token(it.locker.lock(exclusive).shared(shared)).await);
        }
        let outcomes = join_all(tokens.iter().map(|token| it.visit(token))).await;
        assert!(outcomes.iter().all(|it| it.is_ok() || *it == Err(STALE.into())), "{outcomes:?}");
        assert_eq!(outcomes.last(), Some(&Ok(())));
    }
}
