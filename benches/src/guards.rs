//! What it costs to keep many locks, and to keep none. It reads Linux's `/proc`.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};
use batchlock::Locker;
use testkit::Server;
use tokio::time::sleep;

const GUARDS: usize = 100_000;
const LEASE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(5);

pub async fn run() -> Result<()> {
    let server = Server::start();
    let locker = Locker::builder().lease(LEASE).connect(server.url()).await?;
    let before = resident_bytes()?;
    let mut guards = Vec::with_capacity(GUARDS);
    for key in 0..GUARDS {
        guards.push(locker.lock([format!("item:{key}")]).await?);
    }
    let (calls, renewed) = (server.script_calls(), server.calls("pexpire"));
    sleep(3 * LEASE).await;
    let (calls, renewed) = (server.script_calls() - calls, server.calls("pexpire") - renewed);
    println!("| Measure | Result |\n|---|---|");
    println!(
        "| Guards lost, of {GUARDS} held for three leases | {} |",
        guards.iter().filter(|guard| guard.is_lost()).count()
    );
    println!("| Resident bytes for each guard | {} |", (resident_bytes()? - before) / GUARDS);
    println!("| Keys in each renewal call | {} |", renewed / calls);

    drop(guards);
    locker.ping().await?;
    // The last timers that were set for the guards go off within one lease.
    sleep(LEASE).await;
    let before = driver_cpu()?;
    sleep(IDLE).await;
    println!("| Processor time in {IDLE:?} of idling | {:?} |", driver_cpu()? - before);
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let status = read_to_string("/proc/self/status")?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(1024 * kibibytes.context("no VmRSS")?.parse::<usize>()?)
}

fn driver_cpu() -> Result<Duration> {
    let mut threads = std::fs::read_dir("/proc/self/task")?.flatten().map(|thread| thread.path());
    let driver = threads
        .find(|thread| read_to_string(thread.join("comm")).is_ok_and(|name| name == "batchlock\n"));
    let schedule = read_to_string(driver.context("no driver thread")?.join("schedstat"))?;
    Ok(Duration::from_nanos(schedule.split(' ').next().context("no run time")?.parse()?))
}
