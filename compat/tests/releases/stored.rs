//! The release writes to Redis and dies. Today's crate must read all that it left.

use std::pin::pin;
use std::time::SystemTime;

use batchlock::ErrorKind::Busy;
use testkit::eventually;
use tokio::runtime::Runtime;

use crate::support::{HOUR, Redis, on_each_set_up, released_builder};

on_each_set_up!(locks_and_markers, queues, a_fence_counter_ahead_of_the_clock);

/// A locker of the release that can be killed, so that it cleans nothing up.
struct Doomed {
    locker: released::Locker,
    runtime: Option<Runtime>,
}

impl Doomed {
    async fn connect(redis: &Redis) -> Self {
        let runtime = Runtime::new().unwrap();
        let builder = released_builder().runtime(runtime.handle().clone());
        Self { locker: builder.connect(&redis.url).await.unwrap(), runtime: Some(runtime) }
    }

    fn kill(&mut self) {
        let runtime = self.runtime.take();
        std::thread::spawn(|| drop(runtime)).join().unwrap();
    }
}

impl Drop for Doomed {
    fn drop(&mut self) {
        self.kill();
    }
}

/// All that a holder of either release says, but its TTL, which runs.
macro_rules! details {
    ($holder:expr) => {
        (
            ($holder.key(), $holder.value(), $holder.to_string()),
            ($holder.host(), $holder.pid(), $holder.label(), $holder.acquired_at()),
        )
    };
}

async fn locks_and_markers(redis: &Redis) {
    let label = "shop::pay, with spaces\nand a ü";
    let keys = ["bare", "batch:1", "batch:{2} é", "empty marker", "marker"];
    let mut old = Doomed::connect(redis).await;
    let _guards = (
        old.locker.lock(&keys[..1]).await.unwrap(),
        old.locker.lock(&keys[1..3]).label(label).await.unwrap(),
    );
    assert!(old.locker.try_set("empty marker", "", HOUR).await.unwrap());
    assert!(old.locker.try_set("marker", "web-1", HOUR).await.unwrap());
    let stored = old.locker.list("", 10).await.unwrap();
    old.kill();

    let locker = redis.today().await;
    for read in [locker.list("", 10).await.unwrap(), locker.holders(keys).await.unwrap()] {
        assert_eq!(read.iter().map(|holder| holder.key()).collect::<Vec<_>>(), keys);
        assert_eq!((read[1].label(), read[1].pid()), (Some(label), Some(std::process::id())));
        assert!(read[1].acquired_at() > Some(SystemTime::now() - HOUR));
        for (read, stored) in read.iter().zip(&stored) {
            assert_eq!(details!(read), details!(stored));
            assert!((Some(HOUR / 2)..=stored.ttl()).contains(&read.ttl()));
        }
    }
    for stored in &stored {
        let error = locker.try_lock([stored.key()]).await.unwrap_err();
        assert_eq!((error.kind(), details!(error.holder().unwrap())), (Busy, details!(stored)));
        assert!(!locker.try_set(stored.key(), "web-2", HOUR).await.unwrap());
    }
    assert_eq!(locker.force_release(keys).await.unwrap(), keys.len());
    locker.try_lock(keys).await.unwrap().release().await.unwrap();
}

async fn queues(redis: &Redis) {
    let locker = redis.today().await;
    let guard = locker.lock(["hot"]).await.unwrap();
    let (mut plain, mut nested) = (Doomed::connect(redis).await, Doomed::connect(redis).await);
    let outer = nested.locker.lock(["outer"]).await.unwrap();
    let plain_request = plain.locker.lock(["hot"]).into_future();
    let nested_request = outer.lend(nested.locker.lock(["hot"]));
    let mut waiting = pin!(async { tokio::join!(plain_request, nested_request) });
    tokio::select! {
        () = eventually("both are in the queue", || redis.rows("hot").len() == 2) => {}
        results = &mut waiting => panic!("they did not wait: {results:?}"),
    }
    let (rows, (node, queues)) = (redis.rows("hot"), redis.helpers("lines").remove(0));
    assert!(rows[0].starts_with('-'), "the nested waiter is first in {rows:?}");
    plain.kill();
    nested.kill();
    // The one edit: the rows outlast the test, however slow the machine.
    let lasting = |row: &String| format!("{} 9000000000000000", row.rsplit_once(' ').unwrap().0);
    let rows: Vec<_> = rows.iter().map(lasting).collect();
    node.run(("CLIENT", "KILL", "TYPE", "normal"));
    let load = || {
        let script =
            "redis.call('HSET', KEYS[1], 'lock:hot', ARGV[1]) redis.call('PERSIST', KEYS[1])";
        node.run(("EVAL", script, 1, &queues, rows.join("\n") + "\n"));
    };
    guard.release().await.unwrap();

    load();
    let error = locker.try_lock(["hot"]).await.unwrap_err();
    assert!(error.to_string().contains("promised to an earlier waiter"), "{error}");

    load();
    let waiter = tokio::spawn(locker.lock(["hot"]).into_future());
    eventually("it joins the queue", || redis.rows("hot").len() == 3).await;
    assert_eq!(redis.rows("hot")[..2], rows);
    assert!(!waiter.is_finished());
}

async fn a_fence_counter_ahead_of_the_clock(redis: &Redis) {
    const AHEAD: u64 = 9_000_000_000_000_000;
    let keys = ["a", "b", "c"];
    let mut old = Doomed::connect(redis).await;
    old.locker.lock(keys).run(async |_| ()).await.unwrap();
    redis.helpers("fence").iter().for_each(|(node, name)| node.run(("SET", name, AHEAD)));
    let last = old.locker.lock(keys).run(async |held| held).await.unwrap();
    assert!(last.fences().all(|(_, fence)| fence == AHEAD + 1), "{:?}", last.fences());
    old.kill();

    let next = redis.today().await.lock(keys).run(async |held| held).await.unwrap();
    assert!(next.fences().all(|(_, fence)| fence > AHEAD + 1), "{:?}", next.fences());
    let rolled_back = redis.released().await.lock(keys).await.unwrap();
    assert!(keys.iter().all(|key| rolled_back.fence(key) > next.fence(key)));
}
