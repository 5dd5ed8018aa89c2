use std::process::Command;

use serde_json::Value;
use testkit::{Port, Process, Server, wait_until};

use crate::support::*;

#[test]
fn it_exits_as_its_command_does_and_frees_the_keys() {
    let server = Server::start();
    let url = &server.url();
    assert_eq!(exits(0, &mut script(url, "a b", "echo out; echo err >&2")), "out\nerr\n");
    exits(3, &mut script(url, "a", "exit 3"));
    exits(128 + 9, &mut script(url, "a", "kill -KILL $$"));
    assert_has(&exits(127, &mut batchlock(url, "run a -- /no/such")), &["cannot run", "/no/such"]);
    exits(126, &mut batchlock(url, "run a -- /dev/null"));
    assert!(server.keys().is_empty());
}

#[test]
fn it_is_69_when_redis_cannot_be_used_and_2_for_bad_arguments() {
    let (closed, guarded) = (Port::reserve(), Server::with("requirepass right"));
    for url in [format!("redis://127.0.0.1:{}", closed.number), guarded.url()] {
        for words in ["run a -- echo ran", "list", "show a", "release a", "check"] {
            let text = exits(69, &mut batchlock(&url, words));
            assert!(text.starts_with("batchlock: Redis") && !text.contains("ran\n"), "{text}");
        }
    }
    let server = Server::start();
    for (words, cause) in [
        ("run -- true", "KEY"),
        ("run a", "COMMAND"),
        ("run a --wait 5 -- true", "unit"),
        ("run --permit p -- true", "--limit"),
        ("run --permit p --limit 0 -- true", "a limit of at least 1"),
        ("run --permit p --limit 2 --weight 3 -- true", "weight 3, over its limit of 2"),
        ("run --permit p --limit 2 --weight -1 -- true", "-1"),
        ("run --permit p --limit 2 --per 0s -- true", "at least 1 ms"),
        ("run a --weight 2 -- true", "--permit"),
        ("run a --per 1s -- true", "--permit"),
        ("run a --once-per forever -- true", "at most 10 years"),
        ("run a --max-hold 0s -- true", "at least 1 ms"),
        ("run a --lease 1ms -- true", "at least 100 ms"),
        ("list --url nonsense", "URL"),
    ] {
        assert_has(&exits(2, &mut batchlock(&server.url(), words)), &[cause]);
    }
    assert_has(&exits(2, batchlock("", "list").env_remove("REDIS_URL")), &["--url", "REDIS_URL"]);
}

#[test]
fn a_script_and_a_service_take_turns_on_the_same_keys() {
    let server = Server::start();
    let (url, service) = (&server.url(), service(&server));
    let guard = service.lock(["b"]).label("checkout").blocking().unwrap();
    let busy = exits(75, &mut script(url, "--wait 0 a b", "echo ran"));
    assert!(busy.contains(r#""b" is held by "checkout""#) && !busy.contains("ran\n"), "{busy}");
    exits(0, &mut script(url, "--wait 0 --prefix other: b", "true"));

    let mut job =
        Process::spawn(&mut script(url, "--wait forever b", "echo $BATCHLOCK_FENCE; read x"));
    wait_until("it waits", || is_waited_for(&server, "b"));
    let earlier = guard.fence("b");
    drop(guard);
    let fence = job.line().unwrap().parse().ok();
    let error = service.try_lock(["b"]).blocking().unwrap_err();
    assert_eq!(error.holder().map(|it| (it.label(), it.pid())), Some((Some("sh"), Some(job.id()))));
    job.tell("done");
    let later = service.lock(["b"]).blocking().unwrap().fence("b");
    assert!(earlier < fence && fence < later && job.wait().success());
}

#[test]
fn a_batch_may_have_every_mode_and_its_fences_are_json() {
    let server = Server::start();
    let (url, both) = (&server.url(), "--wait 0s --shared r --shared s --permit p --limit 2");
    let _first = started(url, both, "echo ready; read x");
    let mut second = script(url, &format!("{both} a\"b"), "echo $BATCHLOCK_FENCES$BATCHLOCK_FENCE");
    let fences: Value =
        serde_json::from_str(&exits(0, second.env("BATCHLOCK_FENCE", "7"))).unwrap();
    let fences = fences.as_object().unwrap();
    assert!(fences.keys().eq(["a\"b", "p", "r", "s"]) && fences.values().all(Value::is_u64));
    exits(75, &mut script(url, "--wait 0s r", "true"));
    exits(75, &mut script(url, "--wait 0s --permit p --limit 1", "true"));
}

#[test]
fn a_loss_that_only_the_release_finds_is_70_too() {
    let server = Server::start();
    let evict = format!("{} release a", program());
    assert_has(&exits(70, &mut script(&server.url(), "--lease 1h a", &evict)), &["lock was lost"]);
}

#[test]
fn a_command_outlasts_its_lease() {
    let server = Server::start();
    let mut job = started(&server.url(), "--lease 1500ms a", "echo ready; read x");
    let renewals = server.calls("pexpire");
    wait_until("it is renewed", || server.calls("pexpire") >= renewals + 4);
    job.tell("done");
    assert!(job.wait().success());
}

#[cfg(target_os = "linux")]
#[test]
fn a_command_can_read_the_terminal_and_its_caller_gets_that_back() {
    let server = Server::start();
    let inner = "read x; echo got $x; kill -TSTP $$; echo went on";
    let calls = format!("{} run a -- sh -c '{inner}'; read y; echo then $y", program());
    let mut terminal = Command::new("script");
    terminal.env("REDIS_URL", server.url()).env("SHELL", "/bin/sh");
    let mut terminal = Process::spawn(terminal.args(["-qec", &calls, "/dev/null"]));
    terminal.tell("one\ntwo");
    let text = String::from_iter(std::iter::from_fn(|| terminal.line()));
    assert_has(&text, &["got one", "went on", "then two"]);
    assert!(terminal.wait().success());
}

#[test]
fn a_script_with_no_first_line_to_name_its_shell_runs() {
    let (server, folder) = (Server::start(), tempfile::tempdir().unwrap());
    let mut write = Command::new("sh");
    exits(0, write.current_dir(&folder).args(["-c", "echo 'echo ran $1' >plain; chmod +x plain"]));
    let mut run = batchlock(&server.url(), "run a -- ./plain it");
    assert_eq!(exits(0, run.current_dir(&folder)), "ran it\n");
}

#[test]
fn a_wait_that_was_given_also_waits_for_redis() {
    let mut server = Server::start();
    server.process.kill();
    let mut job = Process::spawn(&mut script(&server.url(), "--wait 1h a", "echo ran"));
    assert_has(&exits(69, &mut script(&server.url(), "--wait 1s a", "true")), &["cannot connect"]);
    server.restart();
    assert_eq!((job.line().as_deref(), job.wait().code()), (Some("ran"), Some(0)));

    let guarded = Server::with("requirepass right");
    assert_has(&exits(69, &mut script(&guarded.url(), "--wait 1h a", "true")), &["password"]);
}
