//! When a holder loses its lock, and when it must not.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use batchlock::ErrorKind::Lost;
use batchlock::{MemoryStore, OnLost, Request};
use testkit::{Server, eventually, soon};

use crate::support::*;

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
async fn an_ended_lease_and_max_hold_each_have_a_message_of_their_own() {
    let (_server, relay, locker) = relayed().await;
    let overheld = locker.lock(["a"]).max_hold(SHORT_LEASE).await.unwrap();
    let borrower = overheld.lend(locker.lock(["a"])).await.unwrap();
    soon(borrower.lost()).await;
    let unrenewed = locker.lock(["b"]).lease(SHORT_LEASE).max_hold(3600 * SECOND).await.unwrap();
    relay.cut();
    soon(unrenewed.lost()).await;
    relay.mend();
    for (guard, key) in [(borrower, "a"), (overheld, "a"), (unrenewed, "b")] {
        let error = guard.release().await.unwrap_err();
        let names = ["max_hold", "lease ended"].map(|cause| error.to_string().contains(cause));
        assert_eq!((error.key(), names), (Some(key), [key == "a", key == "b"]), "{error}");
    }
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
    let server = Server::start();
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a"]).await.unwrap();
    server.run("FLUSHALL");
    server.run(("CLIENT", "KILL", "TYPE", "normal"));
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
async fn a_loss_that_only_the_end_finds_is_given_by_a_release_and_under_fail_without_one() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let steal = async |request: Request, key: &str, on_lost| {
        let body = async |_| server.run(("SET", format!("lock:{key}"), "thief"));
        request
            .on_lost(on_lost)
            .run(body)
            .await
            .map_err(|it| (it.kind(), it.key().unwrap().to_owned()))
    };
    for on_lost in [OnLost::Cancel, OnLost::Finish, OnLost::Fail] {
        let names = ["plain", "borrowed", "kept", "joined", "beside"];
        let keys = names.map(|name| format!("{name} {on_lost:?}"));
        let [plain, borrowed, kept, joined, beside] = &keys;
        let (lender, other_lender) =
            (locker.lock([borrowed]).await.unwrap(), locker.lock(["lent"]).await.unwrap());
        let _reader = locker.lock_shared([joined]).await.unwrap();
        let results = [
            steal(locker.lock([plain]), plain, on_lost).await,
            lender.lend(steal(locker.lock([borrowed]), borrowed, on_lost)).await,
            steal(locker.lock([kept]).keep(600 * SECOND), kept, on_lost).await,
            steal(locker.lock_shared([joined]), joined, on_lost).await,
            other_lender.lend(steal(locker.lock(["lent", beside]), beside, on_lost)).await,
        ];
        let fails = |key: &String| match on_lost {
            OnLost::Cancel => key == plain || key == beside,
            _ => on_lost == OnLost::Fail,
        };
        let expected = |key: &String| if fails(key) { Err((Lost, key.clone())) } else { Ok(()) };
        assert_eq!(results, keys.each_ref().map(expected));
    }
}

#[tokio::test]
async fn a_late_loss_costs_no_round_trip_and_says_that_the_outcome_is_unknown() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for mode in MODES {
        in_mode(&locker, "a", mode).run(async |_| ()).await.unwrap();
        let calls = server.script_calls();
        let robbed = in_mode(&locker, "a", mode).run(async |_| server.run(("DEL", "lock:a")));
        assert_fails(robbed.await, Lost, "the outcome is unknown");
        assert_eq!(server.script_calls(), calls + 2);
    }
}

#[tokio::test]
async fn a_body_that_passes_its_max_hold_without_awaiting_is_lost_even_with_no_confirmed_release() {
    #[batchlock::locked(keys = "a", max_hold = "20ms", release = background, held = held, locker = locker)]
    async fn overstay(locker: &batchlock::Locker) -> batchlock::Result<()> {
        testkit::wait_until("its time is up", || held.is_lost());
        Ok(())
    }
    assert_fails(overstay(&builder().in_memory().unwrap()).await, Lost, "max_hold");
}

#[tokio::test(start_paused = true)]
async fn a_locker_has_defaults_for_on_lost_and_max_hold_which_a_request_overrides() {
    let defaults = builder().runtime(tokio::runtime::Handle::current());
    let locker = defaults.on_lost(OnLost::Finish).max_hold(SECOND).in_memory().unwrap();
    let is_lost_after_a_minute = async |request: Request| {
        let body = async |held: batchlock::Held| {
            tokio::time::sleep(60 * SECOND).await;
            held.is_lost()
        };
        request.run(body).await.map_err(|error| error.kind())
    };
    let request = || locker.lock(["a"]);
    assert_eq!(is_lost_after_a_minute(request()).await, Ok(true));
    assert_eq!(is_lost_after_a_minute(request().on_lost(OnLost::Cancel)).await, Err(Lost));
    for max_hold in [61 * SECOND, FOR_EVER] {
        assert_eq!(is_lost_after_a_minute(request().max_hold(max_hold)).await, Ok(false));
    }
    locker.lock_any(["a"], 1).await.unwrap().lost().await;
    let zero = builder().max_hold(NO_WAIT).in_memory();
    assert_fails(zero, batchlock::ErrorKind::InvalidInput, "max_hold");
}

#[tokio::test]
async fn fail_costs_a_renewal_only_where_there_is_no_release() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let failing = |key| locker.lock([key]).on_lost(OnLost::Fail);
    let lender = locker.lock(["a"]).await.unwrap();
    let costs = || (server.script_calls(), server.calls("pexpire"));
    let (calls, renewals) = costs();
    assert_eq!(failing("b").run(async |_| 1).await.unwrap(), 1);
    assert_eq!(costs(), (calls + 2, renewals));
    assert_eq!(lender.lend(failing("a").run(async |_| 2)).await.unwrap(), 2);
    assert_eq!(costs(), (calls + 3, renewals + 1));
}

#[tokio::test(start_paused = true)]
async fn fail_waits_out_an_outage_for_the_response_timeout_and_no_longer() {
    for (outage, expected) in [(SECOND, Err(Lost)), (600 * SECOND, Ok(()))] {
        let store = MemoryStore::new();
        let locker = paused_on(&store);
        let lender = locker.lock(["a"]).await.unwrap();
        let borrower = locker.lock(["a"]).on_lost(OnLost::Fail).run(async |_| {
            store.set_available(false);
            store.clear();
        });
        let mend = async {
            tokio::time::sleep(outage).await;
            store.set_available(true);
        };
        let (result, ()) = tokio::join!(lender.lend(borrower), mend);
        assert_eq!(result.map_err(|error| error.kind()), expected);
    }
}
