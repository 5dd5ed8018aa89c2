//! Nested requests that wait for each other.

use std::time::Duration;

use batchlock::ErrorKind::Busy;
use batchlock::{Error, Locker, MemoryStore, Mode, Request, Result};
use futures_util::future::join_all;
use testkit::Server;
use tokio::sync::Barrier;
use tokio::time::{Instant, sleep, timeout};

use crate::log::Log;
use crate::support::*;

/// Body `n` holds `key:n`, and then asks for the next one's key. Each of those is held and wanted in
/// its own pair of `modes`. Returns the errors.
async fn ring(lockers: &[&Locker], modes: &[(Mode, Mode)], wait: Duration) -> Vec<Error> {
    let all_hold = &Barrier::new(modes.len());
    let member = async |n: usize| -> Result<()> {
        let (locker, next) = (lockers[n % lockers.len()], (n + 1) % modes.len());
        let outer = in_mode(locker, &format!("key:{n}"), modes[n].0).label(format!("outer {n}"));
        let inner = in_mode(locker, &format!("key:{next}"), modes[next].1).wait(wait);
        let body = async |_| {
            all_hold.wait().await;
            inner.label(format!("inner {n}")).await.map(drop)
        };
        outer.run(body).await?
    };
    join_all((0..modes.len()).map(member)).await.into_iter().filter_map(Result::err).collect()
}

/// Checks that one request has failed, and that its error and one warning name every member of a ring.
#[track_caller]
fn assert_reported(log: &Log, size: usize, errors: &[Error]) {
    let [warning] = &log.events("deadlock")[..] else { panic!("{}", log.text()) };
    let cycle = warning.split_once("cycle=").unwrap().1;
    assert!(warning.contains("WARN") && cycle.split("; ").count() == size, "{warning}");
    for (n, next) in (0..size).map(|n| (n, (n + 1) % size)) {
        let holder = format!(r#""outer {n}" (pid {} on "#, std::process::id());
        let rest = format!(
            r#") holds key "key:{n}", and inside it "inner {n}" waits for key "key:{next}""#
        );
        assert!(
            cycle.split("; ").any(|it| it.starts_with(&holder) && it.ends_with(&rest)),
            "{cycle}"
        );
    }
    let [error] = errors else { panic!("{errors:?}") };
    assert!(error.kind() == Busy && error.is_deadlock(), "{error}");
    assert!(
        error.to_string().contains(cycle) && error.key().is_some() && error.holder().is_some(),
        "{error}"
    );
}

const WRITERS: (Mode, Mode) = (Mode::Exclusive, Mode::Exclusive);
const READ_THEN_WRITE: (Mode, Mode) = (Mode::Shared, Mode::Exclusive);
const WRITE_THEN_READ: (Mode, Mode) = (Mode::Exclusive, Mode::Shared);

#[tokio::test(start_paused = true)]
async fn cycles_of_two_three_and_five_each_lose_one_request_and_are_reported_in_full() {
    let mixed = [WRITERS, READ_THEN_WRITE, WRITE_THEN_READ, (Mode::Permit, Mode::Shared), WRITERS];
    for modes in [[WRITERS; 5], [READ_THEN_WRITE; 5], [WRITE_THEN_READ; 5], mixed] {
        for size in [2, 3, 5] {
            let ((log, _on), start) = (Log::start(), Instant::now());
            let errors = ring(&[&paused()], &modes[..size], 20 * SECOND).await;
            assert_reported(&log, size, &errors);
            assert_eq!(start.elapsed().as_secs(), 1);
        }
    }
}

#[tokio::test]
async fn so_is_one_on_redis() {
    let ((log, _on), server) = (Log::start(), Server::start());
    let modes = [WRITERS, READ_THEN_WRITE, WRITE_THEN_READ];
    let errors = ring(&[&connect(server.url()).await], &modes, 5 * SECOND).await;
    assert_reported(&log, 3, &errors);
}

#[tokio::test(start_paused = true)]
async fn a_short_wait_ends_in_its_cycle_with_no_warning() {
    let (log, _on) = Log::start();
    let errors = ring(&[&paused()], &[WRITERS; 2], 999 * MS).await;
    assert!(!errors.is_empty() && errors.iter().all(Error::is_deadlock), "{errors:?}");
    assert_eq!(log.events("deadlock"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_cycle_across_lockers_is_reported_once_too() {
    let ((log, _on), store) = (Log::start(), MemoryStore::new());
    let errors = ring(&[&paused_on(&store), &paused_on(&store)], &[WRITERS; 4], 6 * SECOND).await;
    assert_reported(&log, 4, &errors);
    assert!(!errors[0].to_string().contains("lend"), "{errors:?}");
}

#[tokio::test(start_paused = true)]
async fn a_cycle_that_stays_unseen_is_named_half_by_each_long_wait() {
    let ((log, _on), locker, both_hold) = (Log::start(), paused(), Barrier::new(2));
    let _returnable = locker.lock_permit("a", 2).await.unwrap();
    let nest = async |outer: Request, inner: Request| {
        let body = async |_| {
            both_hold.wait().await;
            inner.wait(6 * SECOND).await.map(drop)
        };
        outer.run(body).await.unwrap()
    };
    let permit = || locker.lock_permit("a", 2);
    let (one, other) =
        tokio::join!(nest(permit(), locker.lock(["b"])), nest(locker.lock(["b"]), permit()));
    for (wanted, held) in [("a", "b"), ("b", "a")] {
        log.expect(&[
            r#"event="long_wait""#,
            &format!("key=\"{wanted}\""),
            &format!("holding=\"{held}\""),
        ])
        .await;
    }
    assert!(!one.and(other).unwrap_err().is_deadlock() && log.events("deadlock").is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_callers_own_timeout_breaks_a_cycle_and_a_later_busy_is_no_deadlock() {
    let ((log, _on), locker, both_hold) = (Log::start(), paused(), Barrier::new(2));
    let impatient = locker.lock(["a"]).run(async |_| {
        both_hold.wait().await;
        timeout(SECOND, locker.lock(["b"])).await.unwrap_err();
        sleep(60 * SECOND).await;
    });
    let patient = locker.lock(["b"]).run(async |_| {
        both_hold.wait().await;
        locker.lock(["a"]).wait(3 * SECOND).await.unwrap_err()
    });
    let (impatient, patient) = tokio::join!(impatient, patient);
    assert!(!impatient.and(patient).unwrap().is_deadlock());
    assert_eq!(log.events("deadlock"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_cycle_is_found_past_other_readers_and_only_the_younger_side_fails() {
    let ((log, _on), locker, both_hold) = (Log::start(), paused(), Barrier::new(2));
    let _bystander = locker.lock_shared(["a"]).label("bystander").await.unwrap();
    let side = async |held, wanted: &str| {
        let body = async |_| {
            both_hold.wait().await;
            sleep(if held == "a" { MS } else { NO_WAIT }).await;
            let wait = |_| locker.lock([wanted]).wait(2 * SECOND).run(async |_| ());
            join_all((0..100).map(wait)).await
        };
        locker.lock_shared([held]).run(body).await.unwrap()
    };
    let outsider = async {
        sleep(2 * MS).await;
        locker.lock(["c"]).run(async |_| locker.lock(["b"]).wait(1500 * MS).await).await.unwrap()
    };
    let (younger, older, outsider) = tokio::join!(side("a", "b"), side("b", "a"), outsider);
    let is_victim = |result: &Result<()>| result.as_ref().is_err_and(Error::is_deadlock);
    assert!(younger.iter().all(is_victim) && !older.iter().any(is_victim));
    assert!(
        !outsider.unwrap_err().is_deadlock()
            && !log.events("deadlock").concat().contains("bystander")
    );
}

#[tokio::test(start_paused = true)]
async fn a_reader_does_not_wait_for_another_that_borrows_beside_it() {
    let ((log, _on), locker, both_hold) = (Log::start(), paused(), Barrier::new(2));
    let _outsider = locker.lock(["taken"]).await.unwrap();
    let nest = async |outer: Request, inner: Request| {
        let body = async |_| {
            both_hold.wait().await;
            inner.run(async |_| ()).await
        };
        outer.run(body).await.unwrap()
    };
    let lender = locker.lock(["lent"]).run(async |_| {
        let blocked = locker.lock(["taken"]).shared(["lent"]).wait(2 * SECOND);
        tokio::join!(
            nest(locker.lock_shared(["lent"]), locker.lock(["b"])),
            nest(locker.lock(["b"]), blocked)
        )
    });
    let (reader, blocked) = lender.await.unwrap();
    assert!(reader.is_ok() && !blocked.unwrap_err().is_deadlock());
    assert_eq!(log.events("deadlock"), [""; 0]);
}
