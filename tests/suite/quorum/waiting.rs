//! Lockers that want the same key.

use std::sync::Mutex;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use testkit::soon;

use super::*;

/// Has each of `count` lockers win one of the first servers, and then meet the others.
async fn split_and_settle(quorum: &Quorum, builder: Builder, count: usize) {
    let lockers = join_all((0..count).map(|_| linked(quorum, builder.clone()))).await;
    let mut requests = FuturesUnordered::new();
    for (own, (locker, links)) in lockers.iter().enumerate() {
        links.iter().for_each(Relay::hold_requests);
        links.iter().for_each(Relay::hold_replies);
        links[own].pass_requests();
        requests.push(tokio::spawn(locker.lock(["a"]).into_future()));
        eventually("it wins its server", || quorum.servers[own].keys() == ["lock:a"]).await;
    }
    let links = || lockers.iter().flat_map(|(_, links)| &links[..count]);
    links().for_each(Relay::pass_requests);
    let servers = &quorum.servers[..count];
    let has_refused_the_others = |server: &Server| rows(server, "a") == count - 1;
    eventually("they are split", || servers.iter().all(has_refused_the_others)).await;
    let deletions = Vec::from_iter(servers.iter().map(|server| server.calls("del")));
    links().for_each(Relay::mend);

    let first = soon(requests.next()).await.unwrap().unwrap().unwrap();
    for (server, before) in servers.iter().zip(deletions) {
        assert!(server.calls("del") > before, "a key was not given back");
    }
    assert!(requests.iter().all(|request| !request.is_finished()));
    first.release().await.unwrap();
    while let Some(next) = soon(requests.next()).await {
        next.unwrap().unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn two_lockers_that_each_win_one_server_give_back_though_the_third_is_silent() {
    split_and_settle(&trusted(), brief(), 2).await;
}

#[tokio::test]
async fn three_lockers_that_each_win_one_server_give_back_and_one_wins() {
    split_and_settle(&Quorum::start(3), builder(), 3).await;
}

#[tokio::test]
async fn a_rival_does_not_spin_on_the_server_that_the_holder_lacks() {
    let quorum = trusted();
    let ((holder, links), rival) = (linked(&quorum, brief()).await, direct(&quorum, brief()).await);
    links[2].cut();
    let guard = holder.lock(["a"]).await.unwrap();
    let (waiter, since) = (enqueue(&rival, rival.lock(["a"])).await, std::time::Instant::now());
    outlasts_a_lease(&guard, &quorum.servers[0]).await;

    let rollbacks = quorum.servers[2].calls("del");
    assert!((1..5 + 3 * since.elapsed().as_secs()).contains(&rollbacks), "{rollbacks} rollbacks");
    guard.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn lockers_are_served_in_the_order_that_they_asked() {
    let quorum = Quorum::start(3);
    let lockers = join_all((0..6).map(|_| direct(&quorum, builder()))).await;
    let (guard, order) = (lockers[0].lock(["a"]).await.unwrap(), Mutex::new(Vec::new()));
    let is_queued = async |count| {
        let has_all = |server: &Server| rows(server, "a") == count;
        eventually("they are queued", || quorum.servers.iter().all(has_all)).await;
    };
    let mut waiters = Vec::new();
    for (index, locker) in lockers.iter().enumerate().skip(1) {
        waiters.push((index, enqueue(locker, locker.lock(["a"])).await));
        is_queued(index).await;
    }
    assert_eq!(lockers[0].waiters("a").await.unwrap().len(), 5);
    drop(guard);
    let serve = async |(index, waiter): (usize, tokio::task::JoinHandle<batchlock::Result<_>>)| {
        let _guard: Guard = waiter.await.unwrap().unwrap();
        order.lock().unwrap().push(index);
    };
    soon(join_all(waiters.into_iter().map(serve))).await;
    assert_eq!(*order.lock().unwrap(), [1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn a_waiter_keeps_its_place_while_its_attempt_is_undecided() {
    let quorum = Quorum::start(3);
    let (holder, (next, links)) =
        (direct(&quorum, builder()).await, linked(&quorum, builder()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    let waiter = enqueue(&next, next.lock(["a"])).await;
    let is_queued = |server: &Server| rows(server, "a") == 1;
    eventually("it is queued", || quorum.servers.iter().all(is_queued)).await;

    links[2].hold_requests();
    let (first, writes) = (&quorum.servers[0], quorum.servers[0].calls("set"));
    drop(guard);
    eventually("it wins a server", || first.calls("set") > writes).await;
    assert!(is_queued(first));
    links[2].mend();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_distant_server_keeps_up_with_contention_and_can_take_over() {
    let mut quorum = trusted();
    let lockers = join_all((0..2).map(|_| linked(&quorum, brief()))).await;
    lockers.iter().for_each(|(_, links)| links[2].delay(60 * MS));
    let contend = async |rounds| {
        let take_turns = async |(locker, _): &(Locker, _)| {
            for _ in 0..rounds {
                locker.lock(["a"]).run(async |_| tokio::time::sleep(MS).await).await.unwrap();
            }
        };
        soon(join_all(lockers.iter().map(take_turns))).await;
    };
    contend(300).await;
    quorum.servers[0].process.kill();

    // If old changes of a row were still queued for this server, each would be one more call before
    // those grants.
    let before = quorum.servers[2].script_calls();
    contend(1).await;
    let calls = quorum.servers[2].script_calls() - before;
    assert!(calls < 60, "the distant server ran {calls} calls for two grants");
}
