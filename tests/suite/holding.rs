//! Holding and releasing on one server, through cancellations, lost replies and broken links.

use std::future::{pending, poll_fn};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;

use batchlock::ErrorKind::{Busy, Closed, Lost, Rejected, Unavailable};
use batchlock::{Locker, Result, locked};
use futures_util::FutureExt;
use futures_util::future::join_all;
use testkit::{Relay, Server, eventually, soon};

use crate::support::*;

async fn relayed() -> (Server, Relay, Locker) {
    let server = Server::start();
    let relay = Relay::to(&server);
    let locker = connect(relay.url()).await;
    (server, relay, locker)
}

#[tokio::test]
async fn a_future_dropped_after_any_number_of_polls_leaves_nothing() {
    let (server, relay, locker) = relayed().await;
    for polls in 0.. {
        let mut call =
            Box::pin(locker.lock(["a", "b"]).run(async |_| tokio::task::yield_now().await));
        let mut left = polls;
        let finished = poll_fn(|cx| {
            if left == 1 {
                relay.hold_replies();
            }
            if left > 0 && call.poll_unpin(cx).is_ready() {
                return Poll::Ready(true);
            }
            left -= 1;
            if left > 0 { Poll::Pending } else { Poll::Ready(false) }
        });
        let finished = soon(finished).await;
        drop(call);
        relay.mend();
        assert!(locker.holders(["a", "b"]).await.unwrap().is_empty(), "after {polls} polls");
        if finished {
            assert!(polls >= 2);
            break;
        }
    }
    soon(locker.close()).await;
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn a_grant_that_nobody_waits_for_is_released() {
    let (server, relay, locker) = relayed().await;
    relay.hold_replies();
    let task = tokio::spawn(locker.lock(["a"]).into_future());
    eventually("the acquire runs", || server.keys() == ["lock:a"]).await;
    task.abort();
    assert!(task.await.unwrap_err().is_cancelled());
    relay.mend();
    eventually("the key is free", || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_stalled_release_completes_without_its_task() {
    let (server, relay, locker) = relayed().await;
    let guard = locker.lock(["a"]).await.unwrap();
    relay.silence();
    assert!(guard.release().now_or_never().is_none());
    drop(locker);
    assert_eq!(server.keys(), ["lock:a"]);
    relay.mend();
    eventually("the key is free", || server.keys().is_empty()).await;
    eventually("the locker stops", || server.clients().is_empty()).await;
}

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
async fn a_resent_marker_never_tells_the_winner_no() {
    let (server, relay, locker) = relayed().await;
    let marker = locker.try_set("tick", "me", 3600 * SECOND);
    let result = resent(&relay, marker, || server.keys().len() == 1, async || ()).await;
    assert_fails(result, Unavailable, "may or may not have won");

    relay.lose_reply_to("mark");
    assert!(!locker.try_set("tick", "someone else", SECOND).await.unwrap());
}

#[tokio::test]
async fn force_release_is_never_repeated() {
    let (server, relay, locker) = relayed().await;
    server.run(("SET", "lock:a", "1"));
    relay.lose_reply_to("evict");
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
async fn a_short_cut_is_survived_and_a_long_one_is_a_loss() {
    let (server, relay, locker) = relayed().await;
    let survivor = locker.lock(["long lease"]).await.unwrap();
    let victim = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    relay.cut();
    soon(victim.lost()).await;
    relay.mend();
    assert_eq!(kind(victim.release().await), Lost);
    survivor.release().await.unwrap();

    let again = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    let renewals = server.calls("pexpire");
    eventually("the new hold is renewed", || server.calls("pexpire") >= renewals + 4).await;
    again.release().await.unwrap();
}

#[tokio::test]
async fn a_silenced_holder_stops_before_the_next_starts() {
    let (server, relay, locker) = relayed().await;
    let (other, running) = (connect(server.url()).await, AtomicBool::new(false));
    let first = locker.lock(["a"]).lease(SHORT_LEASE).run(async |_| {
        running.store(true, SeqCst);
        let _stopped = OnDrop(|| running.store(false, SeqCst));
        relay.silence();
        pending::<()>().await;
    });
    let second = async {
        eventually("the first body starts", || running.load(SeqCst)).await;
        let overlapped = other.lock(["a"]).run(async |_| running.load(SeqCst)).await.unwrap();
        relay.mend();
        overlapped
    };
    let (first, overlapped) = tokio::join!(biased; first, second);
    assert_eq!((kind(first), overlapped), (Lost, false));
}

#[tokio::test]
async fn every_hold_is_checked_on_reconnecting() {
    let mut server = Server::start();
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a"]).await.unwrap();
    server.restart();
    soon(guard.lost()).await;
    assert!(
        locker.lock(["a"]).await.unwrap().fence("a") > guard.fence("a"),
        "fences grow across lost data"
    );
}

#[tokio::test]
async fn a_link_that_goes_silent_is_replaced_and_its_holds_are_checked() {
    let (server, relay, locker) = relayed().await;
    let guard = locker.lock(["a"]).await.unwrap();
    relay.silence();
    relay.mend();
    server.run(("DEL", "lock:a"));
    locker.ping().await.unwrap();
    soon(guard.lost()).await;
}

#[tokio::test]
async fn a_slow_link_is_not_taken_for_a_silent_one() {
    let (server, relay, locker) = relayed().await;
    let before = server.script_calls();
    relay.delay(SECOND);
    locker.ping().await.unwrap();
    assert_eq!(server.script_calls() - before, 1);
}

#[tokio::test]
async fn renewal_extends_only_its_own_keys() {
    let server = Server::start();
    let guard = connect(server.url()).await.lock(["a", "b"]).lease(SHORT_LEASE).await.unwrap();
    server.run(("SET", "lock:a", "thief"));
    server.run(("DEL", "lock:b"));
    soon(guard.lost()).await;
    assert_eq!(kind(guard.release().await), Lost);
    assert_eq!((server.keys(), server.get(("PTTL", "lock:a"))), (vec!["lock:a".to_owned()], -1));
}

#[tokio::test]
async fn release_reports_a_loss_that_no_renewal_has_seen() {
    let server = Server::start();
    let guard = connect(server.url()).await.lock(["a", "b"]).await.unwrap();
    server.run(("SET", "lock:a", "thief"));
    assert_fails(guard.release().await, Lost, r#"key "a""#);
    assert_eq!(server.keys(), ["lock:a"]);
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
async fn an_outage_fails_a_whole_line_in_one_timeout() {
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
async fn functions_exclude_each_other_by_key_alone() {
    #[locked(keys = "item:{id}", locker = locker, wait = "0s")]
    async fn first(
        locker: &Locker,
        id: u32,
        inside: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        inside.await
    }
    #[locked(keys = "item:{id}", locker = locker, wait = "0s")]
    async fn second(locker: &Locker, id: u32) -> Result<()> {
        Ok(())
    }
    let server = Server::start();
    let (one, other) = (connect(server.url()).await, connect(server.url()).await);
    assert_fails(first(&one, 1, second(&other, 1)).await, Busy, "::first\" (pid");
    for _ in 0..50 {
        first(&one, 1, second(&other, 2)).await.unwrap();
        second(&other, 1).await.unwrap();
    }
}

#[test]
fn a_lock_can_start_on_one_runtime_and_end_on_another() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = Server::start();
    let guard =
        runtime().block_on(async { connect(server.url()).await.lock(["a"]).await.unwrap() });
    std::thread::spawn(move || runtime().block_on(guard.release())).join().unwrap().unwrap();
    assert!(server.keys().is_empty());
}

#[test]
fn holds_are_lost_when_the_lockers_runtime_stops() {
    let (home, caller) =
        (tokio::runtime::Runtime::new().unwrap(), tokio::runtime::Runtime::new().unwrap());
    let locker = builder().runtime(home.handle().clone()).in_memory().unwrap();
    let guard = caller.block_on(locker.lock(["a"]).into_future()).unwrap();
    drop(home);
    assert!(guard.is_lost());
    assert_eq!(kind(caller.block_on(locker.lock(["b"]).into_future())), Closed);
}

#[tokio::test(start_paused = true)]
async fn a_locker_on_a_paused_runtime_follows_its_clock() {
    let locker = Locker::builder().runtime(tokio::runtime::Handle::current()).in_memory().unwrap();
    let start = tokio::time::Instant::now();
    let guard = locker.lock(["a"]).max_hold(3600 * SECOND).await.unwrap();
    assert_eq!((kind(locker.lock(["a"]).await), start.elapsed().as_secs()), (Busy, 30));
    guard.lost().await;
    assert_eq!(start.elapsed().as_secs(), 3600);
}
