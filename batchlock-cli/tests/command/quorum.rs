//! The command on a quorum of servers.

use testkit::{Quorum, wait_until};

use crate::support::*;

#[test]
fn every_subcommand_works_on_a_quorum() {
    let quorum = Quorum::start(3);
    let urls = quorum.urls().join(" ");
    let repeated = format!("--url {}", quorum.urls().join(" --url "));
    assert_has(&exits(0, &mut batchlock("", &format!("{repeated} check"))), &["quorum of 3"]);

    let mut job = started(&urls, "--lease 3s --label mine a", "echo ready; exec sleep 99");
    assert_eq!(quorum.keys(), ["lock:a"; 3]);
    assert_has(&exits(75, &mut script("", &format!("{repeated} --wait 0s a"), "true")), &["mine"]);
    for words in ["list", "show a", "release a"] {
        assert_has(&exits(0, &mut batchlock(&urls, words)), &["mine"]);
    }
    assert_eq!(job.wait().code(), Some(70));

    exits(0, &mut script(&urls, "--lease 1h b", "test $BATCHLOCK_FENCE -gt 0"));
    wait_until("nothing is left", || quorum.keys().is_empty());
}

#[test]
fn part_of_a_quorum_is_never_taken_for_the_whole() {
    let quorum = Quorum::start(3);
    let [a, b, c] = quorum.urls().try_into().unwrap();
    let split = format!("--url {a} --url={b} run --url {c} a -- true");
    assert_has(&exits(2, &mut batchlock("", &split)), &["same side"]);
    assert_has(&exits(2, &mut batchlock(&format!("{a} {b}"), "run a -- true")), &["from 3"]);
    exits(0, &mut batchlock("", &format!("--url {a} run a -- true --url")));
}
