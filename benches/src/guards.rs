//! What it costs to keep many locks, and to keep none.

use std::time::Duration;

use anyhow::Result;
use batchlock::Locker;
use testkit::Server;
use tokio::time::sleep;

use crate::usage::{drivers_cpu, resident_bytes};

const GUARDS: usize = 100_000;
const LEASE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(5);

pub async fn run() -> Result<()> {
    println!(
        "| Guards lost, of {GUARDS} held for three leases | Resident bytes a guard | Keys in a renewal call |\n|---|---|---|"
    );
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
    let bytes = (resident_bytes()? - before) / GUARDS;
    println!("| {} | {bytes} | {} |", locker.stats().lost(), renewed / calls);

    drop(guards);
    // The releases, and the last timers that were set for the guards, are over by then.
    sleep(LEASE + IDLE).await;
    let before = drivers_cpu()?;
    sleep(IDLE).await;
    println!("\nProcessor time of the locker in {IDLE:?} of idling: {:?}", drivers_cpu()? - before);
    Ok(())
}
