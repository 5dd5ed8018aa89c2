//! What it costs to keep many locks, and to keep none. It reads Linux's `/proc`.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};
use testkit::Server;
use tokio::time::sleep;

use crate::builds::{Build, Locker, Setup};

const GUARDS: usize = 100_000;
const LEASE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(5);

pub async fn run() -> Result<()> {
    println!(
        "| Build | Guards lost, of {GUARDS} held for three leases | Resident bytes a guard | Keys in a renewal call |\n|---|---|---|---|"
    );
    // Nothing is freed until both are measured, or the second would reuse the first one's memory.
    let (mut lockers, mut guards) = (Vec::new(), Vec::new());
    for build in Build::BOTH {
        let (server, setup) = (Server::start(), Setup { lease: Some(LEASE), ..Setup::default() });
        let locker = Locker::connect(build, setup, &server.url()).await?;
        let before = resident_bytes()?;
        guards.push(locker.guards(GUARDS).await?);
        let (calls, renewed) = (server.script_calls(), server.calls("pexpire"));
        sleep(3 * LEASE).await;
        let (calls, renewed) = (server.script_calls() - calls, server.calls("pexpire") - renewed);
        let bytes = (resident_bytes()? - before) / GUARDS;
        println!("| {build:?} | {} | {bytes} | {} |", locker.lost(), renewed / calls);
        lockers.push((locker, server));
    }

    drop(guards);
    // The releases, and the last timers that were set for the guards, are over by then.
    sleep(LEASE + IDLE).await;
    let before = drivers_cpu()?;
    sleep(IDLE).await;
    println!(
        "\nProcessor time of both lockers in {IDLE:?} of idling: {:?}",
        drivers_cpu()? - before
    );
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let status = read_to_string("/proc/self/status")?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(1024 * kibibytes.context("no VmRSS")?.parse::<usize>()?)
}

fn drivers_cpu() -> Result<Duration> {
    let threads = std::fs::read_dir("/proc/self/task")?.flatten().map(|thread| thread.path());
    let drivers = threads.filter(|thread| {
        read_to_string(thread.join("comm")).is_ok_and(|name| name == "batchlock\n")
    });
    let run_time = |driver: std::path::PathBuf| {
        let schedule = read_to_string(driver.join("schedstat"))?;
        Ok(Duration::from_nanos(schedule.split(' ').next().context("no run time")?.parse()?))
    };
    drivers.map(run_time).reduce(|sum, time: Result<_>| Ok(sum? + time?)).context("no driver")?
}
