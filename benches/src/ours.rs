//! The locked functions that the benchmarks call.

use std::time::Duration;

use anyhow::Result;
use batchlock::{Locker, locked};

/// The `keep` of every locker that has one.
pub const KEEP: Duration = Duration::from_millis(10);

/// `#[locked]` on an empty body.
#[locked(keys = keys, locker = locker)]
pub async fn cycle(locker: &Locker, keys: &[String]) -> Result<()> {
    Ok(())
}

#[locked(keys = keys, locker = locker, release = background)]
pub async fn cycle_in_background(locker: &Locker, keys: &[String]) -> Result<()> {
    Ok(())
}
