//! Random trees of nested, joined and cancelled requests, from two lockers.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use batchlock::{ErrorKind, Locker};
use fastrand::Rng;
use futures_util::future::join_all;
use testkit::{Server, soon};

use crate::support::*;

#[derive(Default)]
struct Judge {
    /// For each key, the bodies using it, each as its path from its root.
    users: RefCell<HashMap<u8, Vec<Vec<u64>>>>,
    bodies: Cell<u64>,
    borrowings: Cell<u64>,
}

async fn grow(judge: &Judge, locker: &Locker, parent: &[u64], seed: u64) {
    let (mut rng, path) = (Rng::with_seed(seed), [parent, &[seed]].concat());
    let size = rng.usize(1..4);
    let keys = rng.choose_multiple(0..6u8, size);
    let children: Vec<_> =
        (0..rng.usize(..4)).filter(|_| path.len() < 4).map(|_| rng.u64(..)).collect();
    let body = async |_| {
        judge.bodies.set(judge.bodies.get() + 1);
        for key in &keys {
            let mut users = judge.users.borrow_mut();
            let users = users.entry(*key).or_default();
            assert!(
                users.iter().all(|user| path.starts_with(user)),
                "unrelated bodies share key {key}"
            );
            judge.borrowings.set(judge.borrowings.get() + u64::from(!users.is_empty()));
            users.push(path.clone());
        }
        let _leave = OnDrop(|| {
            judge
                .users
                .borrow_mut()
                .values_mut()
                .for_each(|users| users.retain(|user| *user != path))
        });
        join_all(children.iter().map(|child| Box::pin(grow(judge, locker, &path, *child)))).await;
        tokio::task::yield_now().await;
    };
    // Nested requests for further keys can deadlock, until a wait ends.
    let call = locker.lock(&keys).wait(rng.u32(..12) * MS).run(body);
    let patience = if rng.u8(..4) == 0 { rng.u32(..4) * MS } else { 3600 * SECOND };
    if let Ok(Err(error)) = tokio::time::timeout(patience, call).await {
        assert_eq!(error.kind(), ErrorKind::Busy);
    }
}

#[tokio::test]
async fn no_two_unrelated_bodies_share_a_key_and_none_is_left() {
    let (server, judge) = (Server::start(), Judge::default());
    for seed in testkit::seeds(100) {
        let lockers = [connect(server.url()).await, connect(server.url()).await];
        soon(join_all(
            (0..4).map(|root| grow(&judge, &lockers[root % 2], &[], seed.0 * 4 + root as u64)),
        ))
        .await;
        soon(join_all(lockers.iter().map(Locker::close))).await;
        assert!(server.keys().is_empty());
    }
    assert!(judge.borrowings.get() > 0 && judge.bodies.get() > 0);
}
