//! The command's whole process group has ended before its keys can go to another holder.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, kill_process_group};
use tempfile::TempDir;
use testkit::{Process, Relay, Server, Signal, wait_until};

use crate::support::*;

/// A command whose child ignores every signal that it can, and a rival who is next in line.
struct Contest {
    server: Server,
    relay: Relay,
    job: Process,
    child: u32,
    rival: std::thread::JoinHandle<bool>,
    _folder: TempDir,
}

impl Contest {
    /// Starts a command that puts the child in the background, and then runs the script `then`.
    fn start(options: &str, then: &str) -> Self {
        let (server, folder) = (Server::start(), tempfile::tempdir().unwrap());
        let (relay, file): (_, PathBuf) = (Relay::to(&server), folder.path().join("pid"));
        let child =
            format!("trap '' HUP INT TERM; echo \\$\\$ >{file:?}; echo ready; exec sleep 60");
        let job = started(
            &relay.url(),
            options,
            &format!("sh -c \"{}\" & {then}", child.replace('"', "'")),
        );
        let child = std::fs::read_to_string(file).unwrap().trim().parse().unwrap();
        let locker = service(&server);
        let rival = std::thread::spawn(move || {
            locker.lock(["a"]).run_blocking(|_| is_running(child)).unwrap()
        });
        wait_until("the rival waits", || is_waited_for(&server, "a"));
        assert!(is_running(child));
        Self { server, relay, job, child, rival, _folder: folder }
    }

    /// Returns the process of `run`, once the rival has had the key.
    #[track_caller]
    fn assert_no_overlap(self) -> (Process, Server) {
        assert!(!self.rival.join().unwrap(), "process {} ran beside the next holder", self.child);
        (self.job, self.server)
    }
}

/// A zombie has ended, though nobody may have reaped it yet.
fn is_running(pid: u32) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap();
    state.stdout.trim_ascii().first().is_some_and(|state| *state != b'Z')
}

/// `--kill-after` is so long that only the end of the lease kills the child.
const BRIEF: &str = "--lease 3s --kill-after 1h a";

#[test]
fn when_batchlock_is_killed() {
    let mut contest = Contest::start(BRIEF, "wait");
    contest.job.kill();
    contest.assert_no_overlap();
}

#[test]
fn when_batchlocks_whole_process_group_is_killed() {
    let contest = Contest::start(BRIEF, "wait");
    kill_process_group(Pid::from_raw(contest.job.id() as i32).unwrap(), Signal::KILL).unwrap();
    contest.assert_no_overlap();
}

#[test]
fn when_batchlock_is_frozen() {
    let contest = Contest::start(BRIEF, "wait");
    contest.job.freeze();
    let (mut job, _server) = contest.assert_no_overlap();
    job.thaw();
    assert_eq!(job.wait().code(), Some(70));
}

#[test]
fn when_the_link_is_cut_or_silent() {
    for fault in [Relay::cut, Relay::silence] {
        let contest = Contest::start(BRIEF, "wait");
        fault(&contest.relay);
        assert_eq!(contest.assert_no_overlap().0.wait().code(), Some(70));
    }
}

#[test]
fn when_a_hangup_ends_only_the_shell() {
    let contest = Contest::start("--lease 1h --kill-after 200ms a", "wait");
    contest.job.signal(Signal::HUP);
    assert_eq!(contest.assert_no_overlap().0.wait().code(), Some(128 + 1));
}

#[test]
fn when_the_command_ends_and_leaves_a_child_behind() {
    let mut contest = Contest::start("--lease 1h --kill-after 200ms a", "read x");
    contest.job.tell("done");
    assert_eq!(contest.assert_no_overlap().0.wait().code(), Some(0));
}

#[cfg(target_os = "linux")]
#[test]
fn when_the_watchdog_is_killed_and_then_the_link_is_cut() {
    let contest = Contest::start(BRIEF, "wait");
    let parent = contest.job.id().to_string();
    exits(0, Command::new("pkill").args(["-9", "-P", &parent, "-x", "lock-watchdog"]));
    contest.relay.cut();
    assert_eq!(contest.assert_no_overlap().0.wait().code(), Some(70));
}

#[test]
fn a_command_can_clean_up_when_batchlock_is_killed() {
    let server = Server::start();
    let text = format!("exec 2>/dev/null; trap 'echo cleaned up; exit' TERM; {IDLE}");
    let mut job = started(&server.url(), "--lease 1h --kill-after 1h a", &text);
    job.kill();
    assert_eq!((job.line().as_deref(), job.line()), (Some("cleaned up"), None));
}

#[test]
fn a_child_that_is_left_behind_may_finish_under_the_lock() {
    let server = Server::start();
    let child = format!("while kill -0 $$ 2>/dev/null; do sleep 0.05; done; {} list", program());
    let text =
        exits(0, &mut script(&server.url(), "--kill-after 1h the-key", &format!("({child}) &")));
    assert_has(&text, &["the-key"]);
    assert!(server.keys().is_empty());

    let text = exits(0, &mut script(&server.url(), "--kill-after 10ms a", "sleep 99 &"));
    assert_has(&text, &["left behind", "setsid"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_child_that_has_left_the_group_runs_on() {
    let server = Server::start();
    let child = "exec 3<&0; setsid sh -c 'echo ready; read x <&3; echo $x' &";
    let mut job = started(&server.url(), "--kill-after 1h a", child);
    wait_until("it ends", || job.has_exited());
    job.tell("still here");
    assert_eq!((job.line().as_deref(), server.keys()), (Some("still here"), vec![]));
}

/// Its output ends only when the grandchild, which shares it, has died.
fn stubborn() -> String {
    format!("exec 2>/dev/null; (trap 'echo ignored' TERM; {IDLE}) & wait")
}

#[test]
fn a_lost_lock_stops_a_grandchild_that_ignores_sigterm() {
    let server = Server::start();
    let relay = Relay::to(&server);
    let evict = || assert_has(&exits(0, &mut batchlock(&server.url(), "release a")), &["freed"]);
    for lose in [&evict as &dyn Fn(), &|| relay.cut()] {
        let mut job = started(&relay.url(), "--lease 6s --kill-after 3s a", &stubborn());
        lose();
        assert_eq!(job.line().unwrap(), "ignored");
        assert_eq!((job.wait().code(), job.line()), (Some(70), None));
    }
}

#[test]
fn nor_does_such_a_grandchild_outlive_the_lock_when_the_command_is_told_to_stop() {
    let server = Server::start();
    let mut job = started(&server.url(), "--kill-after 3s a", &stubborn());
    job.signal(Signal::TERM);
    assert_eq!(job.line().unwrap(), "ignored");
    assert_eq!((job.wait().code(), job.line(), server.keys()), (Some(128 + 15), None, vec![]));
}
