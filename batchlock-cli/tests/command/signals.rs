//! `run` and signals, as a script sees them.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use rustix::process::{Pid, kill_process_group};
use testkit::{Process, Server, Signal, wait_until};

use crate::support::*;

#[test]
fn signals_are_passed_on_and_the_keys_stay_held_until_the_command_ends() {
    let server = Server::start();
    let traps =
        "for s in HUP INT QUIT USR1 USR2 ALRM; do trap \"echo $s\" $s; done; trap 'exit 9' TERM";
    let mut job =
        started(&server.url(), "a", &format!("exec 2>/dev/null; ulimit -c 0; {traps}; {IDLE}"));
    job.signal(Signal::TSTP);
    for (signal, name) in [
        (Signal::HUP, "HUP"),
        (Signal::INT, "INT"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
        (Signal::ALARM, "ALRM"),
    ] {
        job.signal(signal);
        assert_eq!((job.line().unwrap(), server.keys()), (name.into(), vec!["lock:a".into()]));
    }
    job.signal(Signal::TERM);
    assert_eq!((job.wait().code(), server.keys()), (Some(9), vec![]));
}

#[test]
fn under_nohup_a_hangup_is_still_ignored() {
    let server = Server::start();
    let mut nohup = Command::new("nohup");
    nohup.args([&program(), "--url", &server.url(), "run", "a", "--", "sh", "-c", IDLE]);
    let mut job = Process::spawn(&mut nohup);
    assert_eq!(job.line().unwrap(), "ready");
    job.signal(Signal::HUP);
    job.signal(Signal::TERM);
    assert_eq!(job.wait().code(), Some(128 + 15));
}

#[test]
fn a_signal_ends_the_wait_and_the_command_never_starts() {
    let server = Server::start();
    let _guard = service(&server).lock(["a"]).blocking().unwrap();
    let mut job = Process::spawn(&mut script(&server.url(), "--wait forever a", "echo ran"));
    wait_until("it waits", || is_waited_for(&server, "a"));
    job.interrupt();
    assert_eq!((job.wait().signal(), job.line()), (Some(2), None));
}

/// A loop of two runs. Each command says that it is ready after it has run `first`.
fn looping(first: &str) -> String {
    let command = format!("sh -c '{first}; echo ready; exec sleep 99'");
    format!("for i in 1 2; do {} run a -- {command}; done; echo went on", program())
}

#[test]
fn ctrl_c_stops_a_loop_of_runs() {
    let server = Server::start();
    let mut bash = Command::new("bash");
    bash.env("REDIS_URL", server.url()).args(["-c", &looping("true")]).process_group(0);
    let mut bash = Process::spawn(&mut bash);
    assert_eq!(bash.line().unwrap(), "ready");
    kill_process_group(Pid::from_raw(bash.id() as i32).unwrap(), Signal::INT).unwrap();
    assert_eq!(bash.line(), None);
    assert_eq!((bash.wait().signal(), server.keys()), (Some(2), vec![]));
}

#[cfg(target_os = "linux")]
#[test]
fn it_does_so_too_while_the_command_has_the_terminal() {
    let server = Server::start();
    let mut terminal = Command::new("script");
    terminal.env("REDIS_URL", server.url()).env("SHELL", "/bin/bash");
    let mut terminal = Process::spawn(terminal.args(["-qec", &looping("read x"), "/dev/null"]));
    terminal.tell("a line");
    while terminal.line().unwrap().trim() != "ready" {}
    terminal.tell("\x03");
    let rest = String::from_iter(std::iter::from_fn(|| terminal.line()));
    assert!(!rest.contains("ready") && !rest.contains("went on"), "{rest}");
    assert_eq!((terminal.wait().code(), server.keys()), (Some(128 + 2), vec![]));
}

#[test]
fn a_signal_that_was_ignored_at_the_start_stays_ignored() {
    let server = Server::start();
    let names = "HUP INT QUIT TERM USR1 USR2 ALRM TSTP";
    let inner = format!("for s in {names}; do kill -$s $$; done; echo alive");
    let outer = format!("trap '' {names}; exec {} run a -- sh -c '{inner}'", program());
    let guard = service(&server).lock(["a"]).blocking().unwrap();
    let mut job =
        Process::spawn(Command::new("sh").env("REDIS_URL", server.url()).args(["-c", &outer]));
    wait_until("it waits", || is_waited_for(&server, "a"));
    for signal in [Signal::HUP, Signal::INT, Signal::TERM, Signal::USR1] {
        job.signal(signal);
    }
    drop(guard);
    assert_eq!((job.line().as_deref(), job.wait().code()), (Some("alive"), Some(0)));
}

#[test]
fn any_signal_that_ends_the_command_shows_as_128_plus_its_number() {
    let server = Server::start();
    let real_time = if cfg!(target_os = "linux") { &[35, 64][..] } else { &[] };
    for number in [1, 2, 13, 15].iter().chain(real_time) {
        exits(128 + number, &mut script(&server.url(), "a", &format!("kill -{number} $$")));
    }
}
