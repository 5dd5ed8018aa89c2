//! The release knows only exclusive keys. It must take the other kinds as held, and wait its turn.

use std::time::Duration;

use released::ErrorKind::Busy;
use testkit::eventually;

use crate::support::{HOUR, Redis, on_each_set_up};

on_each_set_up!(
    it_sees_them_as_held_and_can_free_them,
    it_takes_its_turn_among_readers_and_permits
);

async fn it_sees_them_as_held_and_can_free_them(redis: &Redis) {
    let (today, old, keys) = (redis.today().await, redis.released().await, ["a", "b", "c"]);
    let batch = || today.lock_shared(["a"]).permit("b", 2).label("two\nlines");
    let guards = [batch().await.unwrap(), batch().await.unwrap()];
    let ticket = today.lock(["c"]).await.unwrap().detach(HOUR).await.unwrap();
    for holders in [old.list("", 9).await.unwrap(), old.holders(keys).await.unwrap()] {
        assert_eq!(Vec::from_iter(holders.iter().map(|holder| holder.key())), keys);
        assert!(holders.iter().all(|holder| holder.ttl() > Some(HOUR / 2)));
    }
    for key in keys {
        assert_eq!(old.try_lock([key]).await.unwrap_err().kind(), Busy);
        assert!(!old.try_set(key, "marker", HOUR).await.unwrap());
    }

    assert_eq!(old.force_release(keys).await.unwrap(), 3);
    let _theirs = old.try_lock(keys).await.unwrap();
    for guard in guards {
        assert_eq!(guard.release().await.unwrap_err().kind(), batchlock::ErrorKind::Lost);
    }
    let lost = today.lock(["c"]).resume(ticket).await.unwrap_err();
    assert_eq!(lost.kind(), batchlock::ErrorKind::Lost);
    assert_eq!(today.lock_any(keys, 3).await.unwrap().keys().len(), 0);
    assert!(batch().wait(Duration::ZERO).await.is_err());
}

async fn it_takes_its_turn_among_readers_and_permits(redis: &Redis) {
    let (one, other, old) = (redis.today().await, redis.today().await, redis.released().await);
    // The release can leave a queue for a moment if it looks at a key that it waits for.
    let onlooker = redis.released().await;
    for is_shared in [true, false] {
        let request = |locker: &batchlock::Locker| match is_shared {
            true => locker.lock_shared(["hot"]).into_future(),
            false => locker.lock_permit("hot", 5).into_future(),
        };
        let (first, last) = (request(&one).await.unwrap(), request(&other).await.unwrap());
        let writer = tokio::spawn(old.lock(["hot"]).into_future());
        eventually("the release waits", || redis.rows("hot").len() == 1).await;
        let later = tokio::spawn(request(&one));
        eventually("the later one is behind it", || redis.rows("hot").len() == 2).await;

        let fence = last.fence("hot");
        first.release().await.unwrap();
        assert!(onlooker.holders(["hot"]).await.unwrap().len() == 1 && !writer.is_finished());
        last.release().await.unwrap();
        let writer = writer.await.unwrap().unwrap();
        let between = writer.fence("hot");
        assert!(!later.is_finished());
        writer.release().await.unwrap();
        let later = later.await.unwrap().unwrap();
        assert!(fence < between && between < later.fence("hot"));
        later.release().await.unwrap();
        eventually("the queue is empty", || redis.rows("hot").is_empty()).await;
    }
}
