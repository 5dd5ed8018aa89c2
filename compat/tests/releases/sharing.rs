//! Workers of both releases on the same keys, as in a rolling deploy.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::future::join_all;
use testkit::eventually;

use crate::support::{Locker, Redis, on_each_set_up};

on_each_set_up!(nobody_overlaps_or_starves_and_fences_grow, waiters_go_in_order_of_arrival);

/// Every worker keeps asking until the last has had its turns, so one that starves hangs the test.
async fn nobody_overlaps_or_starves_and_fences_grow(redis: &Redis) {
    const TURNS: usize = 20;
    const BATCHES: [&[&str]; 6] = [&["a"], &["a"], &["b"], &["c"], &["b", "c"], &["a", "b", "c"]];
    let mut lockers = redis.lockers(4).await;
    lockers.push(Locker::Today(redis.keeping(Duration::from_millis(10)).await));
    let (in_use, latest_fences) = (RefCell::new(HashSet::new()), RefCell::new(HashMap::new()));
    let unserved = Cell::new(lockers.len() * BATCHES.len());
    let workers = lockers.iter().flat_map(|locker| BATCHES.map(|keys| (locker, keys)));
    join_all(workers.map(async |(locker, keys)| {
        let mut turns = 0;
        while unserved.get() > 0 {
            let body = async |fences: Vec<Option<u64>>| {
                for (key, fence) in keys.iter().zip(fences) {
                    assert!(in_use.borrow_mut().insert(key), "two holders of {key}");
                    let latest = latest_fences.borrow_mut().insert(key, fence).flatten();
                    assert!(fence > latest, "the fence of {key} went from {latest:?} to {fence:?}");
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
                in_use.borrow_mut().retain(|key| !keys.contains(key));
            };
            locker.run(keys, body).await;
            turns += 1;
            unserved.set(unserved.get() - usize::from(turns == TURNS));
        }
    }))
    .await;
}

async fn waiters_go_in_order_of_arrival(redis: &Redis) {
    let (holder, lockers) = (redis.released().await, redis.lockers(6).await);
    let guard = holder.lock(["hot"]).await.unwrap();
    let (arrived, served) = (Cell::new(0), RefCell::new(Vec::new()));
    let has_queued = |count| arrived.get() == count && redis.rows("hot").len() == count;
    let waiters = join_all(lockers.iter().enumerate().map(async |(turn, locker)| {
        eventually("the one before is in the queue", || has_queued(turn)).await;
        arrived.set(turn + 1);
        locker.run(&["hot"], async |_| served.borrow_mut().push(turn)).await;
    }));
    let release = async {
        eventually("all are in the queue", || has_queued(lockers.len())).await;
        // By then today's rows live by their heartbeats, and the release has often rewritten them.
        let mut beats = HashSet::new();
        eventually("each of today's has beaten four times", || {
            beats.extend(redis.heartbeats());
            beats.len() >= 4 * lockers.len() / 2
        })
        .await;
        guard.release().await.unwrap();
    };
    tokio::join!(waiters, release);
    assert_eq!(served.into_inner(), [0, 1, 2, 3, 4, 5]);
}
