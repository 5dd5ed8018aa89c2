//! Servers that come back empty.

use batchlock::ErrorKind::{Busy, Lost, Unavailable};
use testkit::soon;

use super::*;

#[tokio::test]
async fn a_hold_survives_a_restart_of_each_server_in_turn() {
    let mut quorum = Quorum::start(3);
    let (holder, rival) = (direct(&quorum, brief()).await, direct(&quorum, brief()).await);
    let guard = holder.lock(["a", "b"]).await.unwrap();
    let waiter = enqueue(&rival, rival.lock(["b"]).wait(FOR_EVER)).await;
    for index in 0..3 {
        quorum.wait_out(LEASE);
        quorum.servers[index].restart();
        is_everywhere(&quorum, "a").await;
    }
    outlasts_a_lease(&guard, &quorum.servers[2]).await;
    assert!(!waiter.is_finished());
    let fence = guard.fence("b");
    guard.release().await.unwrap();
    assert!(soon(waiter).await.unwrap().unwrap().fence("b") > fence);
}

#[tokio::test]
async fn a_server_that_has_forgotten_a_grant_makes_no_majority_for_a_rival() {
    let mut quorum = trusted();
    let ((holder, links), rival) = (linked(&quorum, brief()).await, direct(&quorum, brief()).await);
    links[2].cut();
    let guard = holder.lock(["a"]).await.unwrap();
    // Otherwise the holder would restore its key before the rival could ask.
    links[0].cut();
    quorum.servers[0].restart();

    let next = rival.lock(["a"]).await.unwrap();
    assert!(guard.is_lost(), "both hold the key");
    assert!(next.fence("a") > guard.fence("a"));
}

#[tokio::test]
async fn a_hold_that_every_server_has_forgotten_is_lost_and_not_taken_again() {
    let mut quorum = Quorum::start(3);
    let (holder, links) = linked(&quorum, builder()).await;
    let guard = holder.lock(["a"]).await.unwrap();
    links.iter().for_each(Relay::cut);
    quorum.servers.iter_mut().for_each(Server::restart);
    let rival = direct(&quorum, builder()).await;
    rival.try_lock(["a"]).await.unwrap().release().await.unwrap();
    rival.close().await;

    links.iter().for_each(Relay::mend);
    soon(guard.lost()).await;
    assert!(quorum.keys().is_empty());
    assert_eq!(kind(guard.release().await), Lost);
}

#[tokio::test]
async fn new_servers_grant_only_if_all_agree_and_the_error_says_so() {
    let mut quorum = Quorum::start(3);
    let locker = direct(&quorum, builder().response_timeout(2 * SECOND)).await;
    quorum.servers[1].process.kill();
    assert_fails(locker.try_lock(["a"]).await, Unavailable, "less than a grace");
    let waiter = enqueue(&locker, locker.lock(["a"])).await;
    quorum.servers[1].restart();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
    eventually("nothing is left", || quorum.keys().is_empty()).await;
}

#[tokio::test]
async fn new_servers_grant_though_one_is_far_away() {
    let quorum = Quorum::start(3);
    let (locker, links) = linked(&quorum, builder()).await;
    links[2].delay(80 * MS);
    locker.try_lock(["a"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_try_behind_a_request_that_lacks_votes_is_as_patient_as_that_one() {
    let quorum = Quorum::start(3);
    let (locker, links) = linked(&quorum, builder()).await;
    links[2].hold_requests();
    let first = enqueue(&locker, locker.try_lock(["a"])).await;
    let second = enqueue(&locker, locker.try_lock(["a"])).await;
    let enough = quorum.servers[0].calls("del") + 3;
    eventually("the first asks again", || quorum.servers[0].calls("del") >= enough).await;
    links[2].mend();
    let _guard = soon(first).await.unwrap().unwrap();
    assert_eq!(kind(soon(second).await.unwrap()), Busy);
}

#[tokio::test]
async fn a_hold_on_a_bare_majority_is_not_lost_when_one_of_those_servers_restarts() {
    let mut quorum = trusted();
    let (locker, links) = linked(&quorum, brief()).await;
    quorum.servers[2].run(("SET", "lock:a", "a rival's attempt"));
    let guard = locker.lock(["a"]).await.unwrap();
    // No renewal gets through to restore the key. Only a renewal has these arguments.
    links[1].answer("fence\r\n$1\r\n1\r\n$1\r\n1\r\n$16", "-LOADING");
    quorum.servers[1].restart();
    while quorum.servers[1].calls("pttl") == 0 {
        locker.holders(["b"]).await.unwrap();
    }
    soon(guard.release()).await.unwrap();
}
