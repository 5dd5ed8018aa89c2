//! What callers are told when the server is slow, down or unwilling.

use std::time::Duration;

use batchlock::ErrorKind::{Busy, Rejected, Unavailable};
use batchlock::Locker;
use futures_util::future::join_all;
use testkit::{Relay, Server, eventually, soon};

use crate::support::*;

#[tokio::test]
async fn a_slow_link_is_not_taken_for_a_silent_one() {
    let (server, relay, locker) = relayed().await;
    let before = server.script_calls();
    relay.delay(SECOND);
    locker.ping().await.unwrap();
    assert_eq!(server.script_calls() - before, 1);
}

#[tokio::test]
async fn each_failure_has_its_own_message() {
    let never = async |locker: &Locker| {
        locker.try_lock(["a"]).run(async |_| -> () { panic!("ran unlocked") }).await
    };
    let impatient = |url| builder().response_timeout(SECOND).connect_lazy(url).unwrap();
    let mut server = Server::start();
    server.run(("SET", "lock:a", "theirs"));
    assert_fails(never(&connect(server.url()).await).await, Busy, "theirs");

    server.run(("ACL", "SETUSER", "app", "on", ">right", "~*", "+@all"));
    let wrong = builder().credentials("app", "wrong").connect_lazy(server.url()).unwrap();
    assert_fails(never(&wrong).await, Rejected, "password");

    server.process.freeze();
    assert_fails(never(&impatient(server.url())).await, Unavailable, "no answer");

    server.process.kill();
    assert_fails(never(&impatient(server.url())).await, Unavailable, "refused");
    assert_fails(builder().connect(server.url()).await, Unavailable, "refused");
}

#[tokio::test]
async fn an_outage_fails_a_whole_queue_in_one_timeout() {
    let port = testkit::Port::reserve();
    let locker = builder()
        .response_timeout(SECOND)
        .connect_lazy(format!("redis://127.0.0.1:{}", port.number))
        .unwrap();
    // One timeout each would take a thousand seconds.
    let results = soon(join_all((0..1000).map(|_| locker.lock(["a"]).into_future()))).await;
    assert!(results.into_iter().all(|result| kind(result) == Unavailable));
    soon(locker.close()).await;
}

#[tokio::test]
async fn waiters_keep_their_places_through_an_outage() {
    for begin_outage in [Relay::cut, Relay::silence] {
        let server = Server::start();
        let (relay, direct) = (Relay::to(&server), connect(server.url()).await);
        let locker = builder().response_timeout(2 * SECOND).connect(relay.url()).await.unwrap();
        let for_ever = |key| locker.lock([key]).wait(Duration::MAX);
        let (theirs, ours) = (direct.lock(["a"]).await.unwrap(), for_ever("b").await.unwrap());
        let (first, second) =
            (enqueue(&locker, for_ever("a")).await, enqueue(&locker, for_ever("a")).await);
        let behind_ours = enqueue(&locker, for_ever("b")).await;
        eventually("it has a row", || rows(&server, "a") == 1).await;
        let later = connect(server.url()).await;
        let last = enqueue(&later, later.lock(["a"])).await;

        begin_outage(&relay);
        drop(ours);
        for _ in 0..3 {
            assert_eq!(kind(locker.lock(["never refused"]).await), Unavailable);
        }
        assert_eq!(locker.stats().waiting(), 3);
        relay.mend();
        drop(soon(behind_ours).await.unwrap().unwrap());
        eventually("its row is back", || rows(&server, "a") == 2).await;
        drop(theirs);
        for next in [first, second, last] {
            drop(soon(next).await.unwrap().unwrap());
        }
    }
}

#[tokio::test]
async fn a_wait_for_ever_outlasts_an_outage_that_began_before_it() {
    for begin_outage in [Relay::cut, Relay::silence] {
        let server = Server::start();
        let relay = Relay::to(&server);
        begin_outage(&relay);
        let locker = builder().response_timeout(SECOND).connect_lazy(relay.url()).unwrap();
        let mut waiters = Vec::new();
        for mode in MODES.into_iter().cycle().take(300) {
            waiters.push(enqueue(&locker, in_mode(&locker, "a", mode).wait(FOR_EVER)).await);
        }
        for _ in 0..2 {
            assert_eq!(kind(locker.lock(["another"]).await), Unavailable);
        }
        assert_eq!(kind(soon(locker.try_lock(["a"])).await), Unavailable);
        assert_eq!(kind(soon(locker.lock_any(["b"], 1).wait(FOR_EVER)).await), Unavailable);
        assert_eq!(locker.stats().waiting(), 300);
        relay.mend();
        for next in waiters {
            drop(soon(next).await.unwrap().unwrap());
        }
    }
}

#[tokio::test]
async fn a_wait_for_ever_ends_with_its_locker_or_a_refused_login() {
    let (server, relay, _) = relayed().await;
    let start = async |builder: batchlock::Builder| {
        let locker =
            builder.wait(FOR_EVER).response_timeout(SECOND).connect_lazy(relay.url()).unwrap();
        let waiter = enqueue(&locker, locker.lock(["a"])).await;
        assert_eq!(kind(locker.try_lock(["b"]).await), Unavailable);
        (locker, waiter)
    };
    relay.cut();
    let (closing, closed) = start(builder()).await;
    let (_locker, refused) = start(builder().credentials("nobody", "wrong")).await;
    soon(closing.close()).await;
    assert_eq!(kind(closed.await.unwrap()), batchlock::ErrorKind::Closed);
    relay.mend();
    assert_eq!((kind(soon(refused).await.unwrap()), server.keys()), (Rejected, vec![]));
}

#[tokio::test]
async fn a_wait_that_ends_in_an_outage_is_unavailable() {
    let mut server = Server::start();
    server.run(("SET", "lock:a", "theirs"));
    let locker = builder().response_timeout(2 * SECOND).connect(server.url()).await.unwrap();
    let (began, calls) = (std::time::Instant::now(), server.calls("pttl"));
    let mut waiters = Vec::new();
    for wait in [7 * SECOND, 5 * SECOND, 8 * SECOND] {
        waiters.push((wait, enqueue(&locker, locker.lock(["a"]).wait(wait)).await));
    }
    eventually("it has been refused twice", || server.calls("pttl") > calls + 1).await;
    server.process.kill();
    let ends = waiters.into_iter().map(async |(wait, waiter)| {
        assert_eq!(kind(waiter.await.unwrap()), Unavailable);
        assert!(began.elapsed() >= wait);
    });
    soon(join_all(ends)).await;
}

#[tokio::test]
async fn a_good_body_keeps_its_value_when_the_release_fails() {
    let mut server = Server::start();
    let locker = builder().response_timeout(2 * SECOND).connect(server.url()).await.unwrap();
    let body = locker.lock(["a"]).run(async |_| {
        server.process.kill();
        "value"
    });
    assert_eq!(soon(body).await.unwrap(), "value");
}
