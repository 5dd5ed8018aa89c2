use std::process::Stdio;

use serde_json::{Value, json};
use testkit::{Process, Server, wait_until};

use crate::support::*;

fn json_of(url: &str, words: &str) -> Value {
    let output = batchlock(url, words).arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn list_gives_each_holder_as_a_table_or_as_json() {
    let server = Server::start();
    let (url, pid) = (&server.url(), std::process::id());
    assert_eq!(json_of(url, "list"), json!([]));
    let request = || service(&server).lock_permit("job:pool", 2).label("import");
    let _guards = (request().blocking(), request().shared(["job:all"]).blocking());
    server.run(("SET", "lock:stuck", "x"));

    let table = exits(0, &mut batchlock(url, "list"));
    let rows = Vec::from_iter(table.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!(rows[0], ["KEY", "MODE", "HELD", "EXPIRES", "HOST", "PID", "LABEL"]);
    assert_eq!(
        [rows[1][0], rows[1][1], rows[1][5], rows[1][6]],
        ["job:all", "shared", &pid.to_string(), "import"]
    );
    assert_eq!(rows[4].join(" "), r#"stuck exclusive - never - - the foreign value "x""#);

    let all = json_of(url, "list job:p");
    assert_eq!(all.as_array().unwrap().len(), 2);
    let fields = ["key", "mode", "label", "pid"].map(|field| all[1][field].clone());
    assert_eq!(json!(fields), json!(["job:pool", "permit", "import", pid]));
    assert!(
        all[1]["ttl_ms"].is_u64()
            && all[1]["acquired_at_ms"].is_u64()
            && all[1]["host"].is_string()
    );
    assert_has(&exits(0, &mut batchlock(url, "list --limit 2")), &["more than 2 keys"]);
    assert!(!exits(0, &mut batchlock(url, "list --limit 3")).contains("more than"));
}

#[test]
fn show_gives_the_waiters_too_and_release_says_whose_the_key_was() {
    let server = Server::start();
    let url = &server.url();
    assert_has(&exits(0, &mut batchlock(url, "show a")), &["is not held", "nobody waits"]);
    let _guard = service(&server).lock(["a"]).label("stuck job").blocking().unwrap();
    let mut job = Process::spawn(&mut script(url, "a", "true"));
    wait_until("the waiter is known", || json_of(url, "show a")["waiters"][0]["pid"] == job.id());
    let shown = json_of(url, "show a");
    assert!(
        shown["holders"][0]["label"] == "stuck job" && shown["waiters"][0]["waited_ms"].is_u64()
    );
    assert_has(
        &exits(0, &mut batchlock(url, "show a")),
        &["stuck job", "WAITED", &job.id().to_string()],
    );

    exits(2, batchlock(url, "release a").arg(""));
    let text = exits(0, &mut batchlock(url, "release b a"));
    assert_has(
        &text,
        &[r#"freed "a", which was held by "stuck job" (pid "#, r#""b" was not held"#],
    );
    assert!(job.wait().success());
}

#[test]
fn no_control_character_reaches_the_terminal() {
    const NASTY: &str = "\u{1b}[2J\n\r\t\u{7}\u{7f}\u{9b}31m\u{202e}é";
    let server = Server::start();
    let url = &server.url();
    let _guard = service(&server).lock([NASTY]).label(NASTY).blocking().unwrap();
    server.run(("SET", "lock:foreign", NASTY));
    server.run(("SET", "lock:host", format!("batchlock/1 x-1 1 1 {NASTY} label")));
    assert_eq!([&json_of(url, "list")[0]["key"], &json_of(url, "list")[0]["label"]], [NASTY; 2]);
    for (lines, text) in [
        (4, exits(0, &mut batchlock(url, "list"))),
        (1, exits(0, &mut batchlock(url, "list --json"))),
        (4, exits(0, batchlock(url, "show").arg(NASTY))),
        (1, exits(0, batchlock(url, "show --json").arg(NASTY))),
        (1, exits(75, batchlock(url, "run --wait 0").args([NASTY, "--", "true"]))),
        (3, exits(0, batchlock(url, "release host foreign").arg(NASTY))),
    ] {
        let is_raw = |it: char| it.is_control() && it != '\n' || it == '\u{202e}';
        assert!(!text.contains(is_raw) && text.contains("[2J") && text.contains('é'), "{text:?}");
        assert_eq!(text.lines().count(), lines, "{text}");
    }
}

#[test]
fn a_closed_pipe_is_no_error_and_stops_no_release() {
    let server = Server::start();
    server.run(("MSET", "lock:a", "x", "lock:b", "x"));
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    for words in ["list", "list --json", "show a", "check", "release a b"] {
        assert_eq!(exits(0, batchlock(&server.url(), words).stdout(closed())), "");
    }
    assert!(server.keys().is_empty());
    exits(127, batchlock(&server.url(), "run a -- /no/such").stderr(closed()));
}

#[test]
fn help_covers_every_command_and_status_and_shows_no_password() {
    let help = |words| exits(0, &mut batchlock("redis://:hunter2@localhost", words));
    assert_has(
        &help("--help"),
        &["run", "list", "show", "release", "check", "REDIS_URL", "Examples"],
    );
    assert_has(&help("run --help"), &["75", "69", "70", "BATCHLOCK_FENCES", "--url", "forever"]);
    assert!(!(help("--help") + &help("run --help")).contains("hunter2"));
}
