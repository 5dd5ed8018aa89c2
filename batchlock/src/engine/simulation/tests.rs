//! The runs, and what each must have tried.

use std::panic::catch_unwind;

use super::checker::Tally;
use super::{Run, Sabotage, World};

/// Runs so many seeds, and returns how often each thing happened in them.
fn simulate(run: Run, sizes: &[usize], seeds: u64, must_happen: &[&[&str]]) -> Tally {
    let (mut total, mut runs) = (Tally::new(), 0);
    for seed in testkit::seeds(seeds) {
        let tally = World::new(seed.0, run, sizes[seed.0 as usize % sizes.len()], None).run();
        assert!(run.has_faults() || !tally.contains_key("a failure"));
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
        runs += 1;
    }
    let missed = must_happen.iter().copied().flatten().find(|what| !total.contains_key(**what));
    assert!(runs < seeds || missed.is_none(), "no run had {missed:?}");
    println!("{total:#?}");
    total
}

const ONE: &[usize] = &[1];
const SEVERAL: &[usize] = &[3, 5, 3, 4, 3, 5];

const COMPANY: &[&str] = &[
    "a borrower",
    "a second reader here",
    "a reader elsewhere",
    "a second permit",
    "a heavy permit",
    "a downgrade",
    "a part of a rate",
    "a whole rate",
    "a refund",
];
const WORKERS: &[&str] =
    &["a pick", "a split key", "a resume", "a resumed reader", "a stale ticket"];
const KEEPING: &[&str] = &["a kept key", "a kept read"];
const SHORTCUTS: &[&str] = &[
    "a won bid",
    "a promotion before the acquire",
    "a promotion during the acquire",
    "a promotion of a hold",
    "a promotion before the release",
    "a promotion during the release",
];
const QUORUM: &[&str] = &["a borrower", "a split key"];
const INTERFERENCE: &[&str] =
    &["a deletion", "a loss", "a close", "an answer to a look", "a call that stopped its holder"];
const TROUBLES: &[&str] = &["a kill", "a restart", "a freeze", "a cut"];
const UPSETS: &[&str] = &["a restart", "a failover", "a fail-back", "an evicted key", "a restore"];

#[test]
fn locks_are_safe_and_every_request_ends_under_faults() {
    let total = simulate(Run::Faults, ONE, 300, &[COMPANY, WORKERS, KEEPING, SHORTCUTS, UPSETS]);
    assert!(total.get("a grant") > total.get("a failure"), "{total:?} tests too little");
}

#[test]
fn a_brief_restart_loses_no_hold_unless_its_key_was_deleted_or_taken() {
    let restarts = &["a restart", "a restore", "a deletion in a grace", "an intruder"];
    simulate(Run::Restarts, ONE, 150, &[COMPANY, WORKERS, KEEPING, SHORTCUTS, restarts]);
}

#[test]
fn every_loss_has_a_cause_and_no_blocking_call_waits_for_its_own_executor() {
    simulate(Run::Interference, ONE, 150, &[COMPANY, WORKERS, KEEPING, SHORTCUTS, INTERFERENCE]);
}

#[test]
fn nor_does_a_quorum_lose_a_lock_without_a_cause() {
    simulate(Run::Interference, SEVERAL, 24, &[QUORUM, INTERFERENCE]);
}

#[test]
fn without_faults_no_heartbeat_or_poll_is_needed_to_grant_everything() {
    simulate(
        Run::NoHeartbeats,
        ONE,
        300,
        &[COMPANY, WORKERS, KEEPING, SHORTCUTS, &["a pooled try"]],
    );
}

#[test]
fn nested_requests_never_deadlock_with_a_batch_in_all_its_queues() {
    simulate(Run::NoSteppingBack, ONE, 160, &[COMPANY, WORKERS, KEEPING]);
}

#[test]
fn each_cycle_loses_its_youngest_request_and_no_other_wait_is_failed() {
    let cycles = &[
        "a victim in one node",
        "a victim across nodes",
        "a wait that ended in a cycle",
        "a wait that ended in none",
    ];
    simulate(Run::Deadlocks, ONE, 200, &[COMPANY, WORKERS, cycles]);
    simulate(Run::Deadlocks, SEVERAL, 24, &[QUORUM, cycles]);
}

#[test]
fn nobody_starves_among_endless_readers_light_permits_and_keepers() {
    simulate(Run::Streams, ONE, 60, &[COMPANY, WORKERS, KEEPING, &["a waiter passed"]]);
}

#[test]
fn a_quorum_is_safe_and_every_request_ends_under_faults() {
    let total = simulate(Run::Faults, SEVERAL, 120, &[QUORUM, TROUBLES]);
    assert!(total.get("a grant") > total.get("a failure"), "{total:?} tests too little");
}

#[test]
fn trouble_with_a_minority_loses_no_lock_and_fails_no_request() {
    simulate(Run::Minority, SEVERAL, 72, &[QUORUM, TROUBLES]);
}

#[test]
fn without_faults_a_quorum_grants_everything_in_order() {
    simulate(Run::NoHeartbeats, SEVERAL, 48, &[QUORUM]);
}

/// Checks that some run with this `sabotage` breaks the promise that `complaint` names.
fn assert_caught(sabotage: Sabotage, size: usize, complaint: &str) {
    let is_caught = |seed| {
        let panic =
            catch_unwind(|| World::new(seed, Run::Faults, size, Some(sabotage)).run()).err();
        panic.and_then(|it| it.downcast::<String>().ok()).is_some_and(|it| it.contains(complaint))
    };
    let seed = (0..3000).find(|seed| is_caught(*seed));
    println!(
        "{sabotage:?}: seed {}",
        seed.unwrap_or_else(|| panic!("no run with {sabotage:?} showed {complaint:?}"))
    );
}

#[test]
fn a_quorum_is_not_safe_without_its_restart_rule_or_its_write_back() {
    assert_caught(Sabotage::NoRestartRule, 3, "both hold");
    assert_caught(Sabotage::NoWriteBack, 3, "the fence of");
}

#[test]
fn a_lone_primary_is_not_safe_without_any_one_of_its_rules() {
    use Sabotage::*;
    for sabotage in
        [NoGrace, NoEvictionRule, NoPromotions, NoEndorsement, GrantsUntilTheGraceEnds, NoHandover]
    {
        assert_caught(sabotage, 1, "both hold");
    }
    assert_caught(NoIssuers, 1, "a ticket worked twice");
}
