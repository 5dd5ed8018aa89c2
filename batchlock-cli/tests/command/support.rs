use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Once;

use batchlock::Locker;
use testkit::{PATIENCE, Process, Server};
use tokio::signal::unix::{SignalKind, signal};

/// The path of the command. `BATCHLOCK` can name another build, such as an installed one.
pub fn program() -> String {
    let_children_hear_signals();
    std::env::var("BATCHLOCK").unwrap_or_else(|_| env!("CARGO_BIN_EXE_batchlock").into())
}

/// The tests may run under `nohup`, or in the background. A child inherits an ignored signal, but
/// not a caught one.
fn let_children_hear_signals() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let ignored = mask.map_or(1, |mask| u128::from_str_radix(mask.trim(), 16).unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _entered = runtime.enter();
        for number in (1..=3).filter(|number| ignored & 1 << (number - 1) != 0) {
            drop(signal(SignalKind::from_raw(number)).unwrap());
        }
    });
}

/// `words` are split at spaces.
pub fn batchlock(url: &str, words: &str) -> Command {
    let mut command = Command::new(program());
    command.env("REDIS_URL", url).args(words.split_whitespace());
    command
}

/// Runs a shell script under the lock.
pub fn script(url: &str, options: &str, script: &str) -> Command {
    let mut command = batchlock(url, &format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

/// Starts a script, and returns once it has printed "ready".
pub fn started(url: &str, options: &str, text: &str) -> Process {
    // It gets a process group of its own, as a shell's job does. In an orphaned group, Ctrl-Z would
    // do nothing anyway.
    let process = Process::spawn(script(url, options, text).process_group(0));
    assert_eq!(process.line().as_deref(), Some("ready"));
    process
}

/// Checks its exit status, and returns its output and then its errors.
#[track_caller]
pub fn exits(status: i32, command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {text}");
    text
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let missing = Vec::from_iter(parts.iter().filter(|part| !text.contains(**part)));
    assert!(missing.is_empty(), "{missing:?} is not in:\n{text}");
}

/// A Rust service's locker.
pub fn service(server: &Server) -> Locker {
    Locker::builder().lease(90 * PATIENCE).wait(PATIENCE).connect_lazy(server.url()).unwrap()
}

/// Whether any process but its holder waits for `key`. A holder that has waited out a new server's grace
/// leaves the queue only a moment after its grant.
pub fn is_waited_for(server: &Server, key: &str) -> bool {
    let name = format!("lock:{key}");
    let record: String = server.try_run(("GET", &name)).unwrap_or_default();
    let queue: Option<String> = server.get(("HGET", b"lock:\xfflines", &name));
    let is_a_rivals = |row: &str| row.split(' ').nth(1).is_some_and(|id| !record.contains(id));
    queue.is_some_and(|queue| queue.lines().any(is_a_rivals))
}

/// A script that idles in short steps, because a shell acts on a trap only between commands. It
/// ends by itself if a failed test leaves it behind.
pub const IDLE: &str = "all=$(seq 2000); echo ready; for i in $all; do sleep 0.05; done";
