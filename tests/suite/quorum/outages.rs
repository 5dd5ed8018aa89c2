//! Servers that are silent or dead.

use batchlock::ErrorKind::{Busy, Lost, Unavailable};
use testkit::soon;

use super::*;

#[tokio::test]
async fn a_server_that_goes_silent_under_a_hold_delays_nothing_and_loses_nothing() {
    let quorum = trusted();
    let (holder, rival) = (direct(&quorum, brief()).await, direct(&quorum, brief()).await);
    let guard = holder.lock(["a", "b"]).await.unwrap();
    is_everywhere(&quorum, "a").await;
    quorum.servers[0].process.freeze();

    outlasts_a_lease(&guard, &quorum.servers[1]).await;
    assert_eq!(kind(soon(rival.try_lock(["b"])).await), Busy);
    assert_eq!(soon(held_keys(&rival)).await, ["a", "b"]);
    let waiter = enqueue(&rival, rival.lock(["b"])).await;
    soon(guard.release()).await.unwrap();
    soon(soon(waiter).await.unwrap().unwrap().release()).await.unwrap();

    // Many times what may be in flight to one server.
    for _ in 0..100 {
        soon(holder.lock(numbered(200)).run(async |_| ())).await.unwrap();
    }
    let late = soon(direct(&quorum, brief())).await;
    soon(soon(late.try_lock(["a"])).await.unwrap().release()).await.unwrap();
}

#[tokio::test]
async fn a_server_that_was_slow_is_given_the_releases_too() {
    let quorum = Quorum::start(3);
    let (locker, links) = linked(&quorum, builder()).await;
    let guard = locker.lock(["a"]).await.unwrap();
    links[2].hold_requests();
    soon(guard.release()).await.unwrap();
    assert_eq!(quorum.servers[2].keys(), ["lock:a"]);
    links[2].mend();
    eventually("it is released there", || quorum.keys().is_empty()).await;
}

#[tokio::test]
async fn with_a_majority_down_requests_are_unavailable_and_leave_nothing() {
    let mut quorum = Quorum::start(3);
    let impatient = || builder().wait(FOR_EVER).response_timeout(SECOND);
    let locker = direct(&quorum, impatient()).await;
    quorum.servers[0].process.kill();
    quorum.servers[1].process.freeze();

    let patient = enqueue(&locker, locker.lock(["c"])).await;
    assert_fails(
        soon(locker.lock(["a", "b"]).wait(3600 * SECOND)).await,
        Unavailable,
        "of the quorum",
    );
    assert_eq!(kind(soon(locker.ping()).await), Unavailable);
    assert_eq!(kind(soon(locker.holders(["a"])).await), Unavailable);
    assert_eq!(kind(soon(locker.list("", 9)).await), Unavailable);
    assert_eq!(kind(soon(impatient().connect_quorum(quorum.urls())).await), Unavailable);

    quorum.servers[1].process.thaw();
    quorum.servers[0].restart();
    soon(locker.try_lock(["a", "b"])).await.unwrap().release().await.unwrap();
    soon(patient).await.unwrap().unwrap().release().await.unwrap();
    locker.close().await;
    eventually("nothing is left", || quorum.keys().is_empty()).await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_from_a_majority_knows_before_a_rival_has_its_key() {
    let quorum = trusted();
    let ((holder, links), rival) = (linked(&quorum, brief()).await, direct(&quorum, brief()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    links[..2].iter().for_each(Relay::silence);
    let next = rival.lock(["a"]).await.unwrap();
    assert!(guard.is_lost() && next.fence("a") > guard.fence("a"));

    links.iter().for_each(Relay::cut);
    links.iter().for_each(Relay::mend);
    assert_eq!(kind(soon(guard.release()).await), Lost);
    next.release().await.unwrap();
    eventually("nothing is left", || quorum.keys().is_empty()).await;
}

#[tokio::test]
async fn a_fence_grows_from_one_majority_to_the_next_whatever_their_counters() {
    let quorum = trusted();
    let far_ahead = 1_u64 << 52;
    quorum.servers[0].run(("SET", COUNTER, far_ahead));
    let mut last = far_ahead;
    for left_out in [2, 0, 1] {
        let (locker, links) = linked(&quorum, brief()).await;
        links[left_out].cut();
        let guard = locker.lock(["a"]).await.unwrap();
        assert!(guard.fence("a").unwrap() > last, "without server {left_out}");
        last = guard.fence("a").unwrap();
        guard.release().await.unwrap();
    }
}
