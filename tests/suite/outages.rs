//! What callers are told when the server is slow, down or unwilling.

use batchlock::ErrorKind::{Busy, Rejected, Unavailable};
use batchlock::Locker;
use futures_util::future::join_all;
use testkit::{Server, soon};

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
async fn a_good_body_keeps_its_value_when_the_release_fails() {
    let mut server = Server::start();
    let locker = builder().response_timeout(2 * SECOND).connect(server.url()).await.unwrap();
    let body = locker.lock(["a"]).run(async |_| {
        server.process.kill();
        "value"
    });
    assert_eq!(soon(body).await.unwrap(), "value");
}
