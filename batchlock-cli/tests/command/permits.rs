//! `--weight`, `--per`, `--once-per` and `--max-hold`.

use std::process::Stdio;

use testkit::{Cluster, Server};

use crate::support::*;

#[test]
fn weights_add_up_to_the_limit_and_are_listed() {
    let server = Server::start();
    let gpu = |weight| format!("--permit gpu --limit 80 --weight {weight} --wait 0s");
    let _running = started(&server.url(), &gpu(60), IDLE);
    exits(75, &mut script(&server.url(), &gpu(21), "true"));
    exits(0, &mut script(&server.url(), &gpu(20), "true"));
    exits(0, &mut script(&server.url(), &gpu(0), "sleep 0.2"));
    assert_has(&exits(0, &mut batchlock(&server.url(), "list")), &["permit (60)"]);
    assert_has(&exits(0, &mut batchlock(&server.url(), "list --json")), &[r#""weight":"#, "60"]);
}

#[test]
fn a_rate_stays_spent_after_its_runs_have_ended() {
    let server = Server::start();
    let call = || script(&server.url(), "--permit api --limit 2 --per 1h --wait 0s", "sleep 0.2");
    exits(0, &mut call());
    exits(0, &mut call());
    assert_has(&exits(75, &mut call()), &["rate of 2 per 3600s", "try again in"]);
    assert_has(&exits(0, &mut batchlock(&server.url(), "show api")), &["rate"]);
    assert_has(&exits(2, &mut script(&server.url(), "api", "true")), &["with and without `per`"]);
    exits(0, &mut batchlock(&server.url(), "release api"));
    exits(0, &mut call());
}

#[test]
fn of_many_hosts_one_runs_the_job_and_the_others_do_not_wait() {
    let (server, cluster) = (Server::start(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let host =
            |_| script(&url, "--once-per 1h report", "true").stderr(Stdio::null()).spawn().unwrap();
        let hosts = Vec::from_iter((0..6).map(host));
        let mut statuses =
            Vec::from_iter(hosts.into_iter().map(|mut it| it.wait().unwrap().code().unwrap()));
        statuses.sort_unstable();
        assert_eq!(statuses, [0, 75, 75, 75, 75, 75]);
        assert_has(
            &exits(75, &mut script(&url, "--once-per 1h report", "true")),
            &["once-per:report"],
        );
        exits(0, &mut script(&url, "--wait 0s report", "true"));
    }
}

#[test]
fn once_per_goes_by_the_set_of_keys_and_a_busy_run_does_not_count() {
    let server = Server::start();
    let run = |status, keys: &str| {
        exits(status, &mut script(&server.url(), &format!("--once-per 1h {keys}"), "true"))
    };
    server.run(("SET", "lock:a", "theirs"));
    run(75, "a b");
    server.run(("DEL", "lock:a"));
    run(0, "a b");
    run(75, "b a a");
    run(0, "a");
    run(0, &"k".repeat(4096));
    for _ in 0..2 {
        exits(0, &mut script(&server.url(), "--once-per 300ms --wait 1m c", "true"));
    }
}

#[test]
fn max_hold_stops_the_command_and_frees_its_keys() {
    let server = Server::start();
    exits(0, &mut script(&server.url(), "--max-hold 1h a", "true"));
    for keys in ["a", "--permit api --limit 9 --per 1ms"] {
        let polite = format!("trap 'echo cleaning up; exit' TERM; {IDLE}");
        let text = exits(70, &mut script(&server.url(), &format!("--max-hold 2s {keys}"), &polite));
        assert_has(&text.replace('_', "-"), &["cleaning up", "max-hold"]);
    }
    exits(70, &mut script(&server.url(), "--max-hold 500ms a", &format!("trap '' TERM; {IDLE}")));
    exits(0, &mut script(&server.url(), "--wait 0s a", "true"));
}
