//! What happens under load, at full size and at a tenth of it. Each measurement has a process of
//! its own, so that its memory is its own and a collapse spoils no other.

mod cases;

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

/// The argument that makes this program run one case: `load-case <case> <size>`.
pub const CHILD: &str = "load-case";
const TIME_LIMIT: Duration = Duration::from_secs(90);

/// Each case's name, what it does, and its full size.
const CASES: [(&str, &str, usize); 20] = [
    ("idle", "N lockers idle on one held key", 300),
    ("idle", "The same", 1000),
    ("star", "The same, and each holds a key of its own meanwhile", 1000),
    ("chain", "The same, and each waits for the key of the one before", 1000),
    ("permits", "N lockers idle on five held permits", 1000),
    ("readers", "N lockers idle as readers, behind a writer", 1000),
    ("holders", "N permits of one key are held, in ten lockers", 100_000),
    ("waiters", "One locker with N waiters on distinct keys", 30_000),
    ("unrelated", "One waiter on another key, beside N busy callers", 64),
    ("cluster", "Two lockers contend for N untagged keys on a cluster", 10_000),
    ("burst", "N tasks lock 10,000 keys each, at once", 100),
    ("burst", "The same", 200),
    ("down", "Redis is down, with N requests a second", 200),
    ("nested", "N nested waiters on one key", 30_000),
    ("borrowers", "N joined borrowers", 10_000),
    ("recursion", "Recursion N deep", 1000),
    ("outlive", "N borrowers that outlive their lender", 10_000),
    ("overload", "N times what a throttled Redis can do, for 30 s", 10),
    ("impatient", "The same, and callers give up after 1 s", 10),
    ("unthrottled", "The same, and Redis at full speed", 10),
];

pub fn run() -> Result<()> {
    println!("| Load | N | At a tenth of N | At N |\n|---|---|---|---|");
    for (name, load, size) in CASES {
        let cells = [size / 10, size].map(|size| in_child(name, size));
        println!(
            "| {load} | {size} | {} |",
            cells.into_iter().collect::<Result<Vec<_>>>()?.join(" | ")
        );
    }
    Ok(())
}

fn in_child(name: &str, size: usize) -> Result<String> {
    let mut child = Command::new(std::env::current_exe()?);
    let output = child.args([CHILD, name, &size.to_string()]).output()?;
    ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Prints one cell. A locker's failure is a result too.
pub async fn run_case(name: &str, size: usize) {
    match tokio::time::timeout(TIME_LIMIT, cases::run(name, size)).await {
        Ok(Ok(figures)) => println!("{figures}"),
        Ok(Err(error)) => println!("fails: {error}"),
        Err(_) => println!("not done in {TIME_LIMIT:?}"),
    }
}
