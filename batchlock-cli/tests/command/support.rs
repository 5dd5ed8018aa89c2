use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use batchlock::Locker;
use testkit::{PATIENCE, Process, Server};

/// `BATCHLOCK` names another build of it, such as an installed one.
pub fn program() -> String {
    std::env::var("BATCHLOCK").unwrap_or_else(|_| env!("CARGO_BIN_EXE_batchlock").into())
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
    // As a shell's job. In a group that has no such parent, Ctrl-Z would do nothing anyway.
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

/// Whether any process waits for `key`.
pub fn is_waited_for(server: &Server, key: &str) -> bool {
    server.get(("HEXISTS", b"lock:\xfflines", format!("lock:{key}")))
}
