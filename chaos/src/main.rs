//! Rust and Python processes lock random batches while everything that can go wrong does, and a
//! checker reads what they recorded.
//!
//! ```text
//! chaos/run <seed> <seconds> [<deployment>]
//! ```
//!
//! The seed fixes the faults and the batches, but not how they interleave.

mod check;
mod faults;
mod forgetting;
mod history;
mod line_ups;
mod quorum;
mod rates;
mod rings;
mod stalls;
mod worker;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use testkit::Server;

use crate::check::Report;
use crate::faults::Arena;

const LEASE: Duration = Duration::from_millis(600);
const DEPLOYMENTS: [&str; 5] = ["single", "sentinel", "cluster", "quorum3", "quorum5"];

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
    let mut arena = Arena::new(deployment, seed, ledger.url(), folder.path().into())?;
    let (start, stalls) = (Instant::now(), stalls::watch());
    arena.check_order(&ledger).context("before the faults")?;
    while start.elapsed() < duration || !arena.has_tried_every_fault() {
        arena.strike();
    }
    let recorded = || history::bytes_written(folder.path());
    let before = recorded();
    testkit::wait_until("locks are granted after the last fault", || recorded() > before + 10_000);
    let (broken, served) = (rings::check(&ledger).0, count(&ledger, rates::SERVED));
    testkit::wait_until("a deadlock is broken, and a whole rate is granted", || {
        rings::check(&ledger).0 > broken
            && (arena.is_quorum() || count(&ledger, rates::SERVED) > served)
    });
    arena.check_order(&ledger).context("after the faults")?;

    let left = arena.keys_left_after(LEASE);
    let grants = history::read(folder.path())?;
    let mut report = check::check(&grants);
    let stalls = Vec::from_iter(stalls.try_iter());
    let stall_count = stalls.len();
    arena.excuses.extend(stalls);
    report.violations.extend(check::unexplained_losses(&grants, &arena.excuses));
    report.violations.extend(check::overkept(&grants, history::epoch()));
    let (broken, wrong_victims) = rings::check(&ledger);
    report.violations.extend(wrong_victims);
    let starved = count(&ledger, rates::STARVED);
    report
        .violations
        .extend((starved > 0).then(|| format!("{starved} waiters for a whole rate starved")));
    let faults: usize = arena.tally.values().sum();
    println!("{deployment}: {} grants, {faults} faults {:?}", grants.len(), arena.tally);
    println!(
        "  {} holders lost their lock, {} stale writes were fenced off",
        grants.iter().filter(|grant| grant.was_lost).count(),
        grants.iter().filter(|grant| grant.was_fenced_off).count(),
    );
    let survivors = check::survivors(&grants, &arena.brief_restarts);
    let restarts = arena.brief_restarts.len();
    println!(
        "  {survivors} holds ran through the {restarts} restarts that took under half a lease"
    );
    let of_python = count(&ledger, worker::PYTHON);
    ensure!(of_python > 0, "the Python worker never held a lock");
    println!("  {of_python} grants went to Python, and every line-up was served in order");
    println!("  {broken} deadlocks were broken");
    println!("  the machine itself stalled {stall_count} times");
    if !arena.is_quorum() {
        check_variety(&report, &ledger)?;
    }
    ensure!(left.is_empty(), "keys were left after one lease: {left:?}");
    if let Some(first) = report.violations.first() {
        println!("  the faults began at {:?}", arena.log);
        report.violations.iter().skip(1).take(9).for_each(|other| println!("  {other}"));
        bail!("{} violations, the first being {first}", report.violations.len());
    }
    Ok(())
}

/// A quorum has only plain batches. Any other run must have tried every kind.
fn check_variety(report: &Report, ledger: &Server) -> Result<()> {
    let Report { of_readers, of_permits, most_of_a_rate, .. } = *report;
    let counts @ [picks, splits, resumes, kept, downgrades] =
        worker::COUNTS.map(|name| count(ledger, name));
    let is_varied =
        !counts.contains(&0) && of_readers > 0 && of_permits > 0 && most_of_a_rate >= rates::LIMIT;
    ensure!(is_varied, "some mode or kind of batch was never tried");
    println!("  readers overlapped {of_readers} times, and permits {of_permits} times");
    println!("  {picks} batches came from lock_any, {splits} were split and {resumes} resumed");
    println!("  {kept} had the next fence of the one before, as a kept key does");
    println!(
        "  {downgrades} were downgraded, and {} waiters got a whole rate",
        count(ledger, rates::SERVED)
    );
    Ok(())
}

fn count(ledger: &Server, name: &str) -> u64 {
    ledger.get::<Option<u64>>(("GET", name)).unwrap_or(0)
}
