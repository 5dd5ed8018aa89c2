//! Calls whose replies are lost or late, and which therefore run twice.

use batchlock::ErrorKind::{Busy, Lost, Unavailable};
use testkit::{Relay, Server, eventually};

use crate::support::*;

#[tokio::test]
async fn an_acquire_whose_reply_is_lost_is_granted_once() {
    let (server, relay, locker) = relayed().await;
    let before = server.script_calls();
    relay.lose_reply_to("lock:a");
    let guard = locker.try_lock(["a", "b"]).await.unwrap();
    assert!(server.script_calls() - before >= 2);
    guard.release().await.unwrap();
    assert!(server.keys().is_empty());
}

/// Lets `request` run once with its reply lost, and `meddle` before it is sent again.
async fn resent<T>(
    relay: &Relay,
    request: impl IntoFuture<Output = T>,
    has_run: impl FnMut() -> bool,
    meddle: impl AsyncFnOnce(),
) -> T {
    relay.hold_replies();
    let between = async {
        eventually("the first copy runs", has_run).await;
        relay.cut();
        meddle().await;
        relay.mend();
    };
    tokio::join!(request, between).0
}

#[tokio::test]
async fn a_resent_acquire_checks_every_key_again() {
    let (server, relay, locker) = relayed().await;
    let steal = async || server.run(("SET", "lock:b", "thief"));
    let result =
        resent(&relay, locker.try_lock(["a", "b"]), || server.keys().len() == 2, steal).await;
    assert_fails(result, Busy, "thief");
    assert_eq!(server.keys(), ["lock:b"]);
}

#[tokio::test]
async fn a_resent_release_frees_no_one_else_and_reports_no_loss() {
    let (server, relay, locker) = relayed().await;
    let (guard, other, mut next) =
        (locker.lock(["a"]).await.unwrap(), connect(server.url()).await, None);
    let take_over = async || next = other.try_lock(["a"]).await.ok();
    resent(&relay, guard.release(), || server.keys().is_empty(), take_over).await.unwrap();
    next.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn each_call_that_detaches_or_resumes_a_share_takes_effect_once() {
    let (server, relay, locker) = relayed().await;
    let (read, shares) =
        (|| locker.lock_shared(["a"]), async || locker.holders(["a"]).await.unwrap().len());
    for (lost_reply, has_company) in [(" copy ", true), (" move ", true), (" move ", false)] {
        let company = if has_company { Some(read().await.unwrap()) } else { None };
        let guard = read().await.unwrap();
        relay.lose_reply_to(lost_reply);
        let ticket = guard.detach(3600 * SECOND).await.unwrap();
        relay.lose_reply_to(" from ");
        let resumed = read().resume(&ticket).await.unwrap();
        assert_eq!(shares().await, 1 + usize::from(has_company));
        drop((company, resumed));
        assert_eq!((shares().await, server.keys()), (0, vec![]));
    }
}

#[tokio::test]
async fn a_late_repeat_of_a_detach_does_not_bring_a_used_ticket_back() {
    for step in [" copy ", " move "] {
        let (server, relay, locker) = relayed().await;
        let read = || locker.lock_shared(["a"]);
        let (_company, guard) = (read().await.unwrap(), read().await.unwrap());
        relay.record(step);
        let ticket = guard.detach(3600 * SECOND).await.unwrap();
        read().resume(&ticket).await.unwrap().release().await.unwrap();
        relay.repeat_to(&server);
        assert_eq!(kind(read().resume(&ticket).await), Lost, "{step}");
    }
}

#[tokio::test]
async fn a_resent_try_set_never_tells_the_winner_no() {
    let (server, relay, locker) = relayed().await;
    let first = locker.try_set("tick", "me", 3600 * SECOND);
    let result = resent(&relay, first, || server.keys().len() == 1, async || ()).await;
    assert_fails(result, Unavailable, "may or may not have won");

    relay.lose_reply_to("someone else");
    assert!(!locker.try_set("tick", "someone else", SECOND).await.unwrap());
}

#[tokio::test]
async fn force_release_is_never_repeated() {
    let (server, relay, locker) = relayed().await;
    server.run(("SET", "lock:a", "1"));
    relay.lose_reply_to("free");
    let next_holder = async {
        eventually("the key is freed", || server.keys().is_empty()).await;
        server.run(("SET", "lock:a", "1"));
    };
    assert_eq!(kind(tokio::join!(locker.force_release(["a"]), next_holder).0), Unavailable);
    assert_eq!(server.keys(), ["lock:a"]);
}

#[tokio::test]
async fn a_grant_that_arrives_after_its_lease_does_not_start_the_body() {
    let (server, relay, locker) = relayed().await;
    relay.hold_replies();
    let before = server.calls("set");
    let thief = async {
        eventually("the grant expires", || {
            server.calls("set") > before && server.keys().is_empty()
        })
        .await;
        server.run(("SET", "lock:a", "thief"));
        relay.mend();
    };
    let late = locker.try_lock(["a"]).lease(200 * MS).run(async |_| panic!("ran without its key"));
    assert_fails::<()>(tokio::join!(late, thief).0, Busy, "thief");
}

#[tokio::test]
async fn nobody_notices_a_script_flush() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run(("SCRIPT", "FLUSH"));
    let guard = locker.try_lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    server.run(("SCRIPT", "FLUSH"));
    let renewals = server.calls("pexpire");
    eventually("it is renewed", || server.calls("pexpire") > renewals).await;
    server.run(("SCRIPT", "FLUSH"));
    guard.release().await.unwrap();
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn a_permit_that_is_taken_or_given_back_twice_counts_once() {
    let (server, relay, locker) = relayed().await;
    let other = connect(server.url()).await;
    let (_kept, mut next) = (other.lock_permit("a", 2).await.unwrap(), None);
    let count = || shares(&server, "a");
    let before = server.script_calls();
    let request = locker.lock_permit("a", 2).wait(NO_WAIT);
    let guard = resent(&relay, request, || count() == 2, async || ()).await.unwrap();
    assert!(count() == 2 && server.script_calls() - before >= 2);

    let take_it = async || next = other.lock_permit("a", 2).wait(NO_WAIT).await.ok();
    resent(&relay, guard.release(), || count() == 1, take_it).await.unwrap();
    assert_eq!(count(), 2);
    next.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_resent_lock_any_keeps_what_its_first_copy_took() {
    let (server, relay, locker) = relayed().await;
    server.run(("SET", "lock:a", "theirs"));
    let free_a = async || server.run(("DEL", "lock:a"));
    let request = locker.lock_any(["a", "b", "c", "d"], 2);
    let guard = resent(&relay, request, || server.keys().len() == 3, free_a).await.unwrap();
    assert!(guard.keys().eq(["b", "c"]));
    assert_eq!(held_keys(&locker).await, ["b", "c"]);
}

#[tokio::test]
async fn a_resent_detach_or_resume_succeeds() {
    let (server, relay, locker) = relayed().await;
    let is_detached = || server.get::<u64>(("TTL", "lock:a")) <= 600;
    let detach = locker.lock(["a", "b"]).await.unwrap().detach(600 * SECOND);
    let ticket = resent(&relay, detach, is_detached, async || ()).await.unwrap();
    let resume = locker.lock(["a", "b"]).resume(ticket);
    let guard = resent(&relay, resume, || !is_detached(), async || ()).await.unwrap();
    guard.release().await.unwrap();
}
