//! Several processes lock random batches while everything that can go wrong does, and a checker
//! reads what they recorded.
//!
//! ```text
//! cargo run --release -p chaos -- <seed> <seconds> [single|sentinel|cluster]
//! ```
//!
//! The seed fixes the faults and the batches, but not how they interleave.

mod check;
mod faults;
mod history;
mod worker;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use testkit::Server;

use crate::faults::Arena;

const LEASE: Duration = Duration::from_millis(600);
const DEPLOYMENTS: [&str; 3] = ["single", "sentinel", "cluster"];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (seed, seconds, deployments) = match &arguments
        .iter()
        .map(String::as_str)
        .collect::<Vec<_>>()[..]
    {
        ["worker", seed, url, ledger, history] => {
            return worker::run(seed.parse()?, url, ledger, history);
        }
        [seed, seconds] => (*seed, *seconds, DEPLOYMENTS.to_vec()),
        [seed, seconds, deployment] => (*seed, *seconds, vec![*deployment]),
        _ => bail!("usage: chaos <seed> <seconds for each deployment> [{}]", DEPLOYMENTS.join("|")),
    };
    let seed = seed.parse().context("the seed must be a whole number")?;
    let duration =
        Duration::from_secs(seconds.parse().context("the seconds must be a whole number")?);
    deployments.into_iter().try_for_each(|name| {
        run(name, seed, duration).with_context(|| format!("{name}, seed {seed}"))
    })
}

fn run(deployment: &str, seed: u64, duration: Duration) -> Result<()> {
    let (ledger, folder) = (Server::start(), tempfile::tempdir()?);
    let path = folder.path();
    let mut arena = Arena::new(deployment, seed, ledger.url(), path.to_owned())?;
    let start = Instant::now();
    while start.elapsed() < duration || !arena.has_tried_every_fault() {
        arena.strike();
    }
    let recorded = || history::bytes_written(path);
    let before = recorded();
    testkit::wait_until("locks are granted after the last fault", || recorded() > before + 10_000);

    let left = arena.keys_left_after(LEASE);
    let grants = history::read(path)?;
    let report = check::check(&grants, &arena.data_losses);
    let faults: usize = arena.tally.values().sum();
    println!("{deployment}: {} grants, {faults} faults {:?}", grants.len(), arena.tally);
    println!(
        "  {} holders lost their lock, {} stale writes were fenced off, {} overlaps followed lost data",
        grants.iter().filter(|grant| grant.was_lost).count(),
        grants.iter().filter(|grant| grant.was_fenced_off).count(),
        report.excused,
    );
    ensure!(left.is_empty(), "keys were left after one lease: {left:?}");
    if let Some(first) = report.violations.first() {
        bail!("{} violations, the first being {first}", report.violations.len());
    }
    Ok(())
}
