use batchlock::ErrorKind::{Busy, InvalidInput};
use batchlock::{Holder, Locker, Permit, Request};

use crate::support::*;

on_every_store!(
    weights_add_up_to_the_limit_and_are_taken_whole,
    the_largest_limit_and_weight_work,
    a_key_named_twice_takes_the_sum,
    a_weight_of_zero_takes_nothing,
    light_requests_wait_behind_a_heavy_one,
    a_light_request_does_not_pass_a_heavy_one_in_the_same_call,
    a_nested_request_borrows_up_to_its_lenders_weight,
);

fn gpu(locker: &Locker, weight: u32) -> Request {
    locker.lock_permits(Permit::new("gpu", 80).weight(weight))
}

async fn weights(locker: &Locker) -> Vec<u32> {
    let mut all = Vec::from_iter(locker.holders(["gpu"]).await.unwrap().iter().map(Holder::weight));
    all.sort_unstable();
    all
}

async fn weights_add_up_to_the_limit_and_are_taken_whole(locker: Locker) {
    let (large, _small) = (gpu(&locker, 50).await.unwrap(), gpu(&locker, 20).await.unwrap());
    let error = gpu(&locker, 11).wait(NO_WAIT).await.unwrap_err();
    assert_eq!((error.kind(), error.retry_after()), (Busy, None));
    let _rest = gpu(&locker, 10).wait(NO_WAIT).await.unwrap();
    assert_eq!(weights(&locker).await, [10, 20, 50]);
    large.release().await.unwrap();
    let _again = gpu(&locker, 50).wait(NO_WAIT).await.unwrap();
    assert_fails(gpu(&locker, 81).await, InvalidInput, "weight 81, over its limit of 80");
}

async fn the_largest_limit_and_weight_work(locker: Locker) {
    let take =
        |weight| locker.lock_permits(Permit::new("gpu", u32::MAX).weight(weight)).wait(NO_WAIT);
    let most = take(u32::MAX - 1).await.unwrap();
    assert_eq!(kind(take(2).await), Busy);
    take(1).await.unwrap().release().await.and(most.release().await).unwrap();
    let _all = take(u32::MAX).await.unwrap();
    assert_eq!(weights(&locker).await, [u32::MAX]);
    let twice = take(u32::MAX).permits(Permit::new("gpu", u32::MAX));
    assert_fails(twice.await, InvalidInput, "weight 4294967296");
}

async fn a_key_named_twice_takes_the_sum(locker: Locker) {
    let _guard = gpu(&locker, 30).permit("gpu", 80).permit("gpu", 80).await.unwrap();
    assert_eq!(weights(&locker).await, [32]);
    assert_fails(locker.lock_permit("a", 1).permit("a", 1).await, InvalidInput, "weight 2");
}

async fn a_weight_of_zero_takes_nothing(locker: Locker) {
    let _all = gpu(&locker, 80).await.unwrap();
    let _waiter = enqueue(&locker, gpu(&locker, 1)).await;
    let guard = gpu(&locker, 0).shared(["a"]).wait(NO_WAIT).await.unwrap();
    assert!(guard.keys().eq(["a"]) && weights(&locker).await == [80]);
}

async fn light_requests_wait_behind_a_heavy_one(locker: Locker) {
    let first = gpu(&locker, 10).await.unwrap();
    let heavy = enqueue(&locker, gpu(&locker, 80)).await;
    assert_eq!(kind(gpu(&locker, 1).wait(NO_WAIT).await), Busy);
    let light = enqueue(&locker, gpu(&locker, 1)).await;
    first.release().await.unwrap();
    let heavy = heavy.await.unwrap().unwrap();
    assert!(!light.is_finished());
    heavy.release().await.and(light.await.unwrap().unwrap().release().await).unwrap();
}

async fn a_light_request_does_not_pass_a_heavy_one_in_the_same_call(locker: Locker) {
    let _first = gpu(&locker, 10).await.unwrap();
    tokio::select! {
        biased;
        _ = gpu(&locker, 80).into_future() => panic!("the heavy one has no room"),
        light = gpu(&locker, 1).wait(NO_WAIT) => assert_eq!(kind(light), Busy),
    }
}

async fn a_nested_request_borrows_up_to_its_lenders_weight(locker: Locker) {
    let (outer, _rest) = (gpu(&locker, 30).await.unwrap(), gpu(&locker, 50).await.unwrap());
    for weight in [1, 30] {
        outer.lend(gpu(&locker, weight).wait(NO_WAIT)).await.unwrap().release().await.unwrap();
    }
    assert_fails(outer.lend(gpu(&locker, 31)).await, InvalidInput, "cannot lend weight 31");
    let writer = locker.lock(["a"]).await.unwrap();
    drop(writer.lend(locker.lock_permits(Permit::new("a", 99).weight(99))).await.unwrap());
}
