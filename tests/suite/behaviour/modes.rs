use batchlock::ErrorKind::{Busy, InvalidInput, Lost};
use batchlock::Mode::{self, Exclusive, Permit, Shared};
use batchlock::{Guard, Locker};
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

on_every_store! {
    a_key_has_one_mode_at_a_time,
    a_mixed_batch_is_all_or_nothing,
    a_key_named_twice_is_exclusive_or_an_error,
    readers_and_writers_go_in_order_of_arrival,
    an_exclusive_request_drains_the_permits,
    each_request_is_held_to_its_own_limit,
    tries_that_come_together_fill_the_key_exactly,
    fences_put_readers_and_permits_between_writers,
    readers_are_lost_together_and_only_with_their_key,
    each_holder_keeps_its_own_max_hold,
    shares_are_renewed,
    every_holder_is_listed_and_freed,
}

async fn a_key_has_one_mode_at_a_time(locker: Locker) {
    for held in MODES {
        let guard = in_mode(&locker, "a", held).label("first").await.unwrap();
        for wanted in MODES {
            match in_mode(&locker, "a", wanted).wait(NO_WAIT).await {
                Ok(second) => {
                    assert!(wanted == held && held != Exclusive);
                    second.release().await.unwrap();
                }
                Err(error) => {
                    assert!(wanted != held || held == Exclusive, "{error}");
                    let holder = error.holder().unwrap();
                    assert_eq!((error.kind(), holder.mode()), (Busy, held));
                    assert_eq!(holder.label(), Some("first"));
                }
            }
        }
        guard.release().await.unwrap();
        assert!(held_keys(&locker).await.is_empty());
    }
}

async fn a_mixed_batch_is_all_or_nothing(locker: Locker) {
    let batch = || locker.lock(["a"]).shared(["b", "c"]).permit("d", 1).permit("e", 9);
    for key in ["a", "b", "c", "d", "e"] {
        let blocker = locker.lock([key]).await.unwrap();
        assert_fails(batch().wait(NO_WAIT).await, Busy, &format!("{key:?}"));
        let waiter = enqueue(&locker, batch()).await;
        assert_eq!(held_keys(&locker).await, [key]);
        blocker.release().await.unwrap();

        let guard = waiter.await.unwrap().unwrap();
        let holders = locker.holders(guard.keys()).await.unwrap();
        let modes = Vec::from_iter(holders.iter().map(|holder| holder.mode()));
        assert_eq!(modes, [Exclusive, Shared, Shared, Permit, Permit]);
        guard.release().await.unwrap();
    }
    // Only the store knows that the permits are gone, and by then the reader has joined.
    let _last = locker.lock_shared(["b"]).permit("d", 1).await.unwrap();
    assert_eq!(kind(batch().wait(NO_WAIT).await), Busy);
    assert_eq!(held_keys(&locker).await, ["b", "d"]);
}

async fn a_key_named_twice_is_exclusive_or_an_error(locker: Locker) {
    let twice = locker.lock(["a", "b"]).shared(["a", "c"]).shared(["c"]).permit("b", 2);
    let guard = twice.permit("d", 2).permit("d", 2).await.unwrap();
    let holders = locker.holders(guard.keys()).await.unwrap();
    let modes = Vec::from_iter(holders.iter().map(|holder| holder.mode()));
    assert_eq!(modes, [Exclusive, Exclusive, Shared, Permit]);
    guard.release().await.unwrap();

    for (request, cause) in [
        (locker.lock_shared(["a"]).permit("a", 2), "both shared and a permit"),
        (locker.lock_permit("a", 2).shared(["a"]), "both shared and a permit"),
        (locker.lock_permit("a", 2).permit("a", 3), "two different limits"),
        (locker.lock_permit("a", 0), "a limit of at least 1"),
        (locker.lock(["a"]).permit("a", 0), "a limit of at least 1"),
        (locker.lock_permit("", 1), "empty"),
        (locker.lock_shared(0..), "more than 10000 keys"),
        (locker.lock(0..5000).shared(5000..10_001), "more than 10000 keys"),
    ] {
        assert_fails(request.await, InvalidInput, cause);
    }
    assert!(held_keys(&locker).await.is_empty());
}

async fn readers_and_writers_go_in_order_of_arrival(locker: Locker) {
    let first = locker.lock_shared(["a"]).await.unwrap();
    let mut waiters = Vec::new();
    for mode in [Exclusive, Shared, Shared, Shared, Exclusive, Shared] {
        waiters.push(enqueue(&locker, in_mode(&locker, "a", mode)).await);
    }
    assert_fails(locker.lock_shared(["a"]).wait(NO_WAIT).await, Busy, "earlier waiter");

    let mut inside = vec![first];
    for count in [1, 3, 1, 1] {
        assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
        inside.clear();
        let entered = try_join_all(waiters.drain(..count)).await.unwrap();
        inside.extend(entered.into_iter().map(Result::unwrap));
        locker.ping().await.unwrap();
    }
}

async fn an_exclusive_request_drains_the_permits(locker: Locker) {
    let [one, two] = [(); 2].map(|()| locker.lock_permit("a", 5));
    let (one, two) = (one.await.unwrap(), two.await.unwrap());
    let drain = enqueue(&locker, locker.lock(["a"])).await;
    let later = enqueue(&locker, locker.lock_permit("a", 5)).await;
    one.release().await.unwrap();
    assert_eq!(locker.holders(["a"]).await.unwrap().len(), 1);
    assert!(!drain.is_finished() && !later.is_finished());

    two.release().await.unwrap();
    let drain = drain.await.unwrap().unwrap();
    assert!(!later.is_finished());
    drop(drain);
    later.await.unwrap().unwrap().release().await.unwrap();
}

async fn each_request_is_held_to_its_own_limit(locker: Locker) {
    let mut held = Vec::<Guard>::new();
    for limit in [2, 5, 3, 1000] {
        while let Ok(permit) = locker.lock_permit("a", limit).wait(NO_WAIT).await {
            held.push(permit);
        }
        assert_eq!(held.len(), if limit == 3 { 5 } else { limit as usize });
    }
    let waiter = enqueue(&locker, locker.lock_permit("a", 2)).await;
    try_join_all(held.drain(2..).map(Guard::release)).await.unwrap();
    assert_eq!(locker.holders(["a"]).await.unwrap().len(), 2);
    assert!(!waiter.is_finished());
    held.pop();
    waiter.await.unwrap().unwrap().release().await.unwrap();
}

async fn tries_that_come_together_fill_the_key_exactly(locker: Locker) {
    for (mode, room) in [(Shared, 200), (Permit, LIMIT as usize)] {
        let tries = (0..200).map(|_| in_mode(&locker, "a", mode).wait(NO_WAIT).into_future());
        assert_eq!(join_all(tries).await.iter().flatten().count(), room);
    }
}

async fn fences_put_readers_and_permits_between_writers(locker: Locker) {
    let fences = async |mode: Mode| {
        let count = if mode == Exclusive { 1 } else { 2 };
        let requests = (0..count).map(|_| in_mode(&locker, "a", mode).into_future());
        let guards = try_join_all(requests).await.unwrap();
        Vec::from_iter(guards.iter().map(|guard| guard.fence("a").unwrap()))
    };
    for mode in [Shared, Permit] {
        let (before, between) = (fences(Exclusive).await[0], fences(mode).await);
        let after = fences(Exclusive).await[0];
        assert!(between.iter().all(|fence| before < *fence && *fence < after));
        assert!(mode == Permit || between[0] == between[1]);
    }
}

async fn readers_are_lost_together_and_only_with_their_key(locker: Locker) {
    let first = locker.lock(["sku"]).shared(["region", "tenant"]).permit("api", 2).await.unwrap();
    let second = locker.lock_shared(["tenant"]).await.unwrap();
    let third = locker.lock_shared(["tenant"]).await.unwrap();
    assert_eq!(locker.force_release(["sku", "region", "api"]).await.unwrap(), 3);
    first.lost().await;
    assert_eq!(kind(first.release().await), Lost);
    assert!(!second.is_lost() && !third.is_lost());
    assert_eq!(held_keys(&locker).await, ["tenant"]);

    locker.force_release(["tenant"]).await.unwrap();
    assert!(second.is_lost() && third.is_lost());
    let next = locker.lock_shared(["tenant"]).await.unwrap();
    assert!(next.fence("tenant") > second.fence("tenant"));
    assert_eq!((kind(second.release().await), kind(third.release().await)), (Lost, Lost));
    next.release().await.expect("the lost readers' release leaves the new row alone");
}

async fn each_holder_keeps_its_own_max_hold(locker: Locker) {
    for mode in [Shared, Permit] {
        let limited = in_mode(&locker, "a", mode).max_hold(SECOND).await.unwrap();
        let unlimited = in_mode(&locker, "a", mode).await.unwrap();
        limited.lost().await;
        assert_eq!(kind(locker.lock(["a"]).wait(SECOND).await), Busy);
        unlimited.release().await.unwrap();
        locker.lock(["a"]).await.unwrap().release().await.unwrap();
        assert_fails(limited.release().await, Lost, "max_hold");
    }
}

async fn shares_are_renewed(locker: Locker) {
    let guard = locker.lock_shared(["a"]).permit("b", 1).lease(SHORT_LEASE).await.unwrap();
    let outlast = |key| locker.lock([key]).wait(SHORT_LEASE * 3 / 2).into_future();
    assert_eq!(join_all(["a", "b"].map(outlast)).await.into_iter().flatten().count(), 0);
    guard.release().await.unwrap();
}

async fn every_holder_is_listed_and_freed(locker: Locker) {
    let labels = ["one\n0-1 1 1 host forged 9999999999999\n", r"two \n \\n \", ""];
    let permits = labels.map(|label| locker.lock_permit("a", 4).label(label).into_future());
    let permits = try_join_all(permits).await.unwrap();
    let _readers = try_join_all([(); 3].map(|()| locker.lock_shared(["b"]).into_future())).await;
    let _writer = locker.lock(["c"]).await.unwrap();
    locker.try_set("d", "batchlock/2 shared", 600 * SECOND).await.unwrap();
    assert!(!locker.try_set("a", "marker", SECOND).await.unwrap());

    let listed = locker.list("", 9).await.unwrap();
    let modes = Vec::from_iter(listed.iter().map(|holder| (holder.key(), holder.mode())));
    let rest = [("b", Shared), ("c", Exclusive), ("d", Exclusive)];
    assert_eq!(modes, [[("a", Permit); 3], rest].concat());
    for (holder, label) in listed.iter().zip(labels) {
        assert_eq!((holder.label().unwrap_or(""), holder.pid()), (label, Some(std::process::id())));
        assert!((3000 * SECOND..=3600 * SECOND).contains(&holder.ttl().unwrap()));
    }
    assert_eq!(locker.list("a", 1).await.unwrap().len(), 3, "the limit counts keys");
    locker.lock_permit("a", 4).wait(NO_WAIT).await.unwrap().release().await.unwrap();

    assert_eq!(locker.force_release(["a", "b"]).await.unwrap(), 2);
    assert!(permits.iter().all(Guard::is_lost));
    assert_eq!(held_keys(&locker).await, ["c", "d"]);
}
