//! The `tracing` events, whose names and fields are API.
//!
//! They have a process of their own, where every thread has a subscriber. Otherwise `tracing`
//! can switch an event off for good, when a thread without one reaches it first.

#[path = "suite/support.rs"]
#[expect(dead_code)]
mod support;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use batchlock::ErrorKind::Rejected;
use batchlock::{Backoff, Result, locked};
use testkit::{Relay, Server, eventually, soon};
use tracing::subscriber::DefaultGuard;

use crate::support::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Log {
    /// Records this thread's events, and those of lockers made on it.
    fn start() -> (Self, DefaultGuard) {
        let log = Self::default();
        let writer = log.clone();
        let subscriber =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        (
            log,
            tracing::subscriber::set_default(
                subscriber.with_writer(move || writer.clone()).finish(),
            ),
        )
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into()
    }

    async fn expect(&self, parts: &[&str]) {
        let has_line =
            || self.text().lines().any(|line| parts.iter().all(|part| line.contains(part)));
        eventually(&format!("an event has {parts:?}"), has_line).await;
    }
}

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn waiting_is_reported_inside_the_callers_span() {
    #[locked(keys = "a", locker = locker)]
    #[tracing::instrument(skip_all)]
    async fn job(locker: &batchlock::Locker) -> Result<()> {
        Ok(())
    }
    let ((log, _on), server) = (Log::start(), Server::start());
    server.run(("SET", "lock:a", "theirs"));
    let locker = connect(server.url()).await;
    let watch = async {
        for attempt in ["attempt=1 ", "attempt=2 "] {
            log.expect(&[
                "DEBUG job: batchlock:",
                r#"event="waiting""#,
                r#"key="a""#,
                attempt,
                "waited_ms=",
                "holder=the foreign value \"theirs\"",
            ])
            .await;
        }
        log.expect(&["WARN job:", r#"event="long_wait""#, "::job\"", "waited_ms=", "holder="])
            .await;
        server.run(("DEL", "lock:a"));
    };
    tokio::join!(job(&locker), watch).0.unwrap();
    log.expect(&["DEBUG job:", r#"event="acquired""#, "keys=1", "waited_ms="]).await;
}

#[tokio::test]
async fn a_long_wait_names_the_holder_even_in_the_middle_of_a_retry() {
    let ((log, _on), server) = (Log::start(), Server::start());
    server.run(("SET", "lock:a", "theirs"));
    let relay = Relay::to(&server);
    let locker = builder().backoff(Backoff::fixed(SECOND / 1000)).connect(relay.url()).await;
    let locker = locker.unwrap();
    relay.delay(SECOND / 5);
    let wait = |label| locker.lock(["a"]).label(label).run(async |_| ());
    let watch = async {
        for label in [r#"label="retrying""#, r#"label="behind""#] {
            log.expect(&[r#"event="long_wait""#, label, "holder=the foreign value"]).await;
        }
        server.run(("DEL", "lock:a"));
    };
    let (retrying, behind, ()) = tokio::join!(wait("retrying"), wait("behind"), watch);
    retrying.and(behind).unwrap();
    assert_eq!(log.text().matches(r#"event="long_wait""#).count(), 2);
}

#[tokio::test]
async fn trouble_is_reported() {
    let ((log, _on), server) = (Log::start(), Server::with("maxmemory-policy volatile-lru"));
    let relay = Relay::to(&server);
    let locker = builder().response_timeout(2 * SECOND).connect(relay.url()).await.unwrap();
    log.expect(&["WARN", r#"event="eviction_policy""#, r#"policy="volatile-lru""#, "address="])
        .await;

    let guard = locker.lock(["a"]).label("job").lease(SHORT_LEASE).await.unwrap();
    relay.cut();
    log.expect(&["INFO", r#"event="disconnected""#, "address=", "reason="]).await;
    soon(guard.lost()).await;
    log.expect(&["WARN", r#"event="lost""#, r#"label="job""#, "error="]).await;
    drop(guard);
    log.expect(&["WARN", r#"event="release_failed""#, r#"label="job""#, "error="]).await;
    relay.mend();
    locker.ping().await.unwrap();
    log.expect(&["INFO", r#"event="reconnect""#, "address="]).await;
}

#[tokio::test]
async fn a_subscriber_that_blocks_delays_no_renewal_and_no_news_of_a_loss() {
    const HOLDS: usize = 12_000;
    let ((log, _on), server) = (Log::start(), Server::start());
    let locker = connect(server.url()).await;
    let kept = locker.lock(["kept"]).lease(2 * SHORT_LEASE).await.unwrap();
    let request = |key| locker.lock([key]).into_future();
    let doomed = futures_util::future::try_join_all(numbered(HOLDS).map(request)).await.unwrap();

    let (unblock, blocked) = std::sync::mpsc::channel::<()>();
    let (blocker, is_blocking) = (log.clone(), Arc::new(std::sync::Barrier::new(2)));
    let has_lock = is_blocking.clone();
    std::thread::spawn(move || {
        let _writing = blocker.0.lock().unwrap();
        has_lock.wait();
        blocked.recv()
    });
    is_blocking.wait();
    server.run(("DEL", Vec::from_iter(numbered(HOLDS).map(|key| format!("lock:{key}")))));
    server.run(("CLIENT", "KILL", "TYPE", "normal"));
    soon(futures_util::future::join_all(doomed.iter().map(|guard| guard.lost()))).await;
    let renewals = server.calls("pexpire");
    eventually("it outlasts its lease", || server.calls("pexpire") >= renewals + 4).await;
    assert!(!kept.is_lost());
    drop(unblock);
    log.expect(&["WARN", r#"event="events_dropped""#, "count="]).await;
}

#[tokio::test]
async fn a_subscriber_that_panics_loses_no_hold() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    let bomb = || -> io::Sink { panic!("warning {}", WARNINGS.fetch_add(1, Relaxed)) };
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(bomb);
    let (_on, server) = (tracing::subscriber::set_default(subscriber.finish()), Server::start());
    let locker = connect(server.url()).await;
    let kept = locker.lock(["kept"]).await.unwrap();
    for count in 1..=2 {
        let _doomed = locker.lock(["doomed"]).max_hold(200 * MS).await;
        eventually("the loss is logged", || WARNINGS.load(Relaxed) >= count).await;
    }
    kept.release().await.unwrap();
}

#[tokio::test]
async fn an_uneventful_lock_warns_of_nothing() {
    let ((log, _on), server) = (Log::start(), Server::start());
    let locker = connect(server.url()).await;
    locker.lock(["a"]).run(async |_| ()).await.unwrap();
    locker.close().await;
    assert_eq!(log.text().lines().count(), 1, "{}", log.text());
}

#[tokio::test]
async fn no_password_is_ever_shown() {
    let ((log, _on), server) = (Log::start(), Server::with("requirepass right"));
    let no_auth = Server::with("rename-command AUTH \"\"");
    let at = |server: &Server| format!("redis://:hunter2@127.0.0.1:{}", server.port());
    assert_fails(builder().connect(server.url()).await, Rejected, "needs a password");
    let mut shown =
        format!("{:?}", builder().credentials("u", "hunter2").sentinel_credentials("", "hunter2"));
    shown += &format!("{:?}", builder().connect_lazy(at(&server)));
    let malformed = [
        "hunter2",
        "redis://:hunter2",
        "redis://u:hunter2@",
        "redis://h/hunter2",
        "redis://h?hunter2",
        "hunter2://h",
    ];
    for url in [at(&server), at(&no_auth)].iter().map(String::as_str).chain(malformed) {
        shown += &format!("{:?}", builder().connect(url).await.unwrap_err());
    }
    assert!(!(shown + &log.text()).contains("hunter2"));
    builder().credentials("", "right").connect(at(&server)).await.unwrap();
}
