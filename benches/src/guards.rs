//! What it costs to keep many locks, and to keep none.

use std::time::Duration;

use anyhow::Result;
use testkit::Server;
use tokio::time::sleep;

use crate::builds::{Build, Locker, Setup};
use crate::usage::{drivers_cpu, resident_bytes};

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
