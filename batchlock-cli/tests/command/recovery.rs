//! The command while Redis restarts.

use std::time::Duration;

use testkit::{Quorum, Relay, Server, wait_until};

use crate::support::*;

#[test]
fn a_job_runs_through_a_restart_and_the_next_one_waits_out_the_grace() {
    let mut server = Server::start();
    let mut job = started(&server.url(), "a", "echo ready; read line");
    server.restart();
    wait_until("its key is restored", || server.keys() == ["lock:a"]);

    let counter = || server.get::<u64>(("GET", b"lock:\xfffence"));
    let (before, text) = (counter(), exits(1, &mut batchlock(&server.url(), "check")));
    assert_has(&text, &["restarted", "new locks resume in", "none was tried"]);
    assert_has(&exits(0, &mut batchlock(&server.url(), "show a")), &["sh"]);
    assert_has(&exits(1, &mut batchlock(&server.url(), "check")), &["new locks resume in"]);
    assert_eq!(counter(), before);

    exits(0, &mut script(&server.url(), "--wait 0s b", "true"));
    exits(75, &mut script(&server.url(), "--wait 0s a", "true"));
    job.tell("");
    assert_eq!(job.wait().code(), Some(0));
}

#[test]
fn looking_writes_no_marker_and_a_grace_of_zero_is_warned_of() {
    let server = Server::start();
    for words in ["list", "check"] {
        exits(0, &mut batchlock(&server.url(), words));
    }
    assert_eq!(server.raw_keys(), [b"lock:\xfffence"]);
    assert_has(&exits(1, &mut batchlock(&(server.url() + "?grace=0s"), "check")), &["two holders"]);
}

#[test]
fn a_short_lease_does_not_take_a_held_key_on_a_quorum_after_one_restart() {
    let mut quorum = Quorum::start(3);
    let relays = quorum.relays();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let service = batchlock::Locker::builder().connect_quorum(relays.iter().map(Relay::url));
    let service = runtime.block_on(service).unwrap();
    quorum.wait_out(Duration::from_secs(10));
    // The service's key is on a bare majority, and it cannot restore what one of those forgets.
    relays[2].cut();
    let guard = runtime.block_on(service.lock(["a"]).into_future()).unwrap();
    relays[1].cut();
    quorum.servers[1].restart();
    quorum.wait_out(Duration::from_secs(1));
    let mut job = script(&quorum.urls().join(" "), "--lease 1s --wait 0s a", "true");
    let status = job.output().unwrap().status;
    assert!(status.code() == Some(75) || guard.is_lost(), "{status} while the key was held");
}
