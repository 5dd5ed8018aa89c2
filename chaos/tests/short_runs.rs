//! A run on each set-up that is just long enough for each kind of fault to strike.

use std::process::Command;
use std::sync::Mutex;

/// One run fills two cores. With three, holders would lose locks for want of processor time.
static MACHINE: Mutex<()> = Mutex::new(());

fn run(deployment: &str) {
    let _alone = MACHINE.lock();
    for seed in testkit::seeds(1) {
        let mut chaos = Command::new(env!("CARGO_BIN_EXE_chaos"));
        let output = chaos.args([&seed.0.to_string(), "0", deployment]).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("grants"), "{text}");
    }
}

#[test]
fn chaos_on_one_server() {
    run("single");
}

#[test]
fn chaos_under_sentinel() {
    run("sentinel");
}

#[test]
fn chaos_on_a_cluster() {
    run("cluster");
}

#[test]
fn chaos_on_a_quorum_of_three() {
    run("quorum3");
}

#[test]
fn chaos_on_a_quorum_of_five() {
    run("quorum5");
}
