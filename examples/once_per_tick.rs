//! Three instances each try to run the same job on every tick, and one of them does.
//!
//! A lock would not do: a slow instance would find it free again, and repeat the job. A marker
//! that names the tick stays after the job has ended.

mod support;

use std::time::Duration;

use batchlock::{Locker, Result};

const TICK: Duration = Duration::from_millis(100);
/// Longer than any instance can be late.
const MEMORY: Duration = Duration::from_secs(60);

async fn instance(locker: &Locker, name: &str, first_tick: u128) -> Result<()> {
    let mut clock = tokio::time::interval(TICK);
    for tick in first_tick..first_tick + 5 {
        clock.tick().await;
        if locker.try_set(format!("report:{tick}"), name, MEMORY).await? {
            println!("Tick {tick}: {name} sends the report.");
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let locker = support::connect("batchlock-example:").await?;
    // Ticks are numbered by the wall clock, so instances on other machines agree on them.
    let tick = std::time::UNIX_EPOCH.elapsed()?.as_millis() / TICK.as_millis();
    tokio::try_join!(
        instance(&locker, "red", tick),
        instance(&locker, "green", tick),
        instance(&locker, "blue", tick)
    )?;
    Ok(())
}
