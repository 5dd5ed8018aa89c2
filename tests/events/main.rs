//! The `tracing` events and the metrics, whose names and fields are API.
//!
//! They have a process of their own, where every thread has a subscriber. Otherwise `tracing`
//! can switch an event off for good, when a thread without one reaches it first.

mod deadlocks;
mod log;
mod metrics;
#[path = "../suite/support.rs"]
#[expect(dead_code)]
mod support;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use batchlock::ErrorKind::Rejected;
use batchlock::{Backoff, MemoryStore, Result, locked};
use testkit::{Relay, Server, eventually, soon};

use crate::log::Log;
use crate::support::*;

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

#[tokio::test(start_paused = true)]
async fn a_hold_is_reported_once_however_it_ends_and_so_is_a_busy_request() {
    let ((log, _on), locker) = (Log::at(tracing::Level::TRACE), paused());
    let lock = |label| locker.lock(["a", "b"]).label(label);
    lock("run").run(async |_| tokio::time::sleep(70 * MS).await).await.unwrap();
    drop(lock("dropped").await.unwrap());
    let mut parts = lock("split").await.unwrap().split();
    drop(parts.pop());
    lock("late").wait(SECOND).await.unwrap_err();
    drop(parts);
    let released = log.events("released");
    for (line, (label, ms)) in released.iter().zip([("run", 70), ("dropped", 0), ("split", 1000)]) {
        assert!(line.ends_with(&format!("label={label:?} keys=2 held_ms={ms}")), "{line}");
    }
    assert_eq!((released.len(), log.events("busy").len()), (3, 1));
    let fields = r#"label="late" key="a" waited_ms=1000 holder="split""#;
    log.expect(&["DEBUG", r#"event="busy""#, fields, "error="]).await;
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_names_what_is_held_around_it_and_a_holder_in_its_own_locker() {
    let ((log, _on), store) = (Log::start(), MemoryStore::new());
    let [here, there] = [(); 2].map(|()| paused_on(&store));
    let _guards = (here.lock(["mine"]).await.unwrap(), there.lock(["theirs"]).await.unwrap());
    let wait = |key| here.lock([key]).wait(6 * SECOND);
    here.lock(["a", "b"]).run(async |_| wait("theirs").await.unwrap_err()).await.unwrap();
    wait("mine").await.unwrap_err();
    let [nested, own] = &log.events("long_wait")[..] else { panic!("{}", log.text()) };
    assert!(nested.ends_with(r#"holding="a", "b""#), "{nested}");
    assert!(own.contains("same locker") && own.contains("lend") && !own.contains("holding="));
}

#[tokio::test(start_paused = true)]
async fn a_close_that_has_waited_five_seconds_names_the_holders_once() {
    let ((log, _on), locker) = (Log::start(), paused());
    let lead = |key| locker.lock([key]).label("leader");
    let guards = (lead("a").await.unwrap(), lead("b").await.unwrap());
    let brief = locker.lock(["c"]).label("brief").await.unwrap();
    let stop = async {
        tokio::time::sleep(4999 * MS).await;
        drop(brief);
        log.expect(&["WARN", r#"event="slow_close" held=2 labels=["leader"]"#]).await;
        tokio::time::sleep(60 * SECOND).await;
        drop(guards);
    };
    tokio::join!(locker.close(), stop);
    assert_eq!(log.events("slow_close").len(), 1);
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

#[tokio::test]
async fn a_restart_is_reported_once_with_when_locks_resume_and_what_was_restored() {
    let ((log, _on), mut server) = (Log::start(), Server::start());
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a", "b"]).await.unwrap();
    assert_eq!(log.events("recovering"), [""; 0], "a new server is no news");
    server.restart();
    let address = format!("address=127.0.0.1:{}", server.port());
    log.expect(&[
        "WARN",
        r#"event="recovering""#,
        &address,
        r#"cause="restart""#,
        "resumes_in_ms=",
    ])
    .await;
    log.expect(&["INFO", r#"event="restored""#, &address, "keys=2"]).await;
    guard.release().await.unwrap();
    assert_eq!(log.events("recovering").len(), 1);
}
