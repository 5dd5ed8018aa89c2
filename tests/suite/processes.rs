//! Locks between real processes, which exit, die and freeze.

use std::collections::HashMap;

use testkit::{Relay, Server};

use crate::support::*;

#[test]
fn four_processes_of_eight_tasks_lose_no_update() {
    let server = Server::start();
    let workers = [(); 4].map(|()| worker(&server.url(), "count"));
    let made: u64 =
        workers.iter().map(|worker| worker.line().unwrap().parse::<u64>().unwrap()).sum();
    let counters: HashMap<u32, u64> = server.get(("HGETALL", "counters"));
    assert_eq!(counters.values().sum::<u64>(), made);
    assert_eq!(server.keys(), ["counters"]);
}

#[test]
fn no_key_is_left_when_main_ends_right_after_a_call() {
    let server = Server::start();
    for job in ["return", "panic", "panic-inside"] {
        let mut worker = worker(&server.url(), job);
        assert_eq!(worker.line().unwrap(), "called");
        assert_eq!(worker.wait().success(), job == "return");
        assert!(server.keys().is_empty(), "after {job}");
    }
}

#[test]
fn a_guard_dropped_at_the_end_of_main_has_a_quarter_second_to_free_its_keys() {
    for is_silent in [false, true] {
        let server = Server::start();
        let relay = Relay::to(&server);
        let mut worker = worker(&relay.url(), "leave");
        assert_eq!((worker.line().unwrap().as_str(), server.keys().len()), ("holding", 2000));
        if is_silent {
            relay.silence();
        }
        worker.tell("go on");
        let blocked_ms: u64 = worker.line().unwrap().parse().unwrap();
        assert!(blocked_ms >= 250 || server.keys().is_empty(), "it left after {blocked_ms} ms");
        assert!(worker.wait().success());
    }
}

#[tokio::test]
async fn a_dead_holders_keys_are_taken_over_after_its_lease() {
    let server = Server::start();
    let (locker, mut holder) = (connect(server.url()).await, worker(&server.url(), "hold"));
    assert_eq!(holder.line().unwrap(), "holding");
    let seen = locker.try_lock(["shared"]).await.unwrap_err().holder().cloned().unwrap();
    assert_eq!((seen.pid(), seen.label()), (Some(holder.id()), Some("worker::hold")));
    holder.kill();
    locker.lock(["shared"]).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_holder_frozen_past_its_lease_is_not_polled_again() {
    let server = Server::start();
    let mut holder = worker(&server.url(), "hold");
    assert_eq!(holder.line().unwrap(), "holding");
    holder.freeze();
    let guard = connect(server.url()).await.lock(["shared"]).await.unwrap();
    holder.tell("go on");
    holder.thaw();
    assert_eq!(holder.line().unwrap(), "Err(Lost)");
    assert!(holder.wait().success());
    guard.release().await.expect("its release leaves the new holder alone");
}

/// libfaketime holds back the clock that `Instant` reads, as a suspension does. It does not reach the
/// clock that counts suspensions, which is read without the C library.
#[cfg(target_os = "linux")]
#[test]
fn a_holder_whose_machine_was_suspended_past_its_lease_knows_at_once() {
    let (server, offset) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    let relay = Relay::to(&server);
    std::fs::write(&offset, "+0").unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_worker"));
    command.args([&relay.url(), "ask"]).env("LD_PRELOAD", faketime_library());
    command.env("FAKETIME_TIMESTAMP_FILE", offset.path()).env("FAKETIME_NO_CACHE", "1");
    let mut worker = testkit::Process::spawn(command.env("FAKETIME_DONT_FAKE_MONOTONIC", "0"));
    assert_eq!(worker.line().unwrap(), "holding");

    worker.freeze();
    let frozen = std::time::Instant::now();
    relay.silence();
    testkit::wait_until("the key expires", || server.keys().is_empty());
    std::fs::write(&offset, format!("-{:.3}", frozen.elapsed().as_secs_f64())).unwrap();
    worker.tell("well?");
    worker.thaw();
    assert_eq!(worker.line().unwrap(), "lost");
}
