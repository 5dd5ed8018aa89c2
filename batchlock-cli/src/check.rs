//! The `check` command.

use std::time::{Duration, Instant, UNIX_EPOCH};

use batchlock::Locker;

use crate::args::Server;
use crate::failure::{Failure, WARNED};
use crate::print;

const PINGS: usize = 5;

/// Looks at the settings first, because they may be the reason that no lock can be taken.
pub async fn check(server: &Server) -> Result<u8, Failure> {
    let diagnosis = server.connect_late().await?.diagnose().await;
    if let Ok(diagnosis) = &diagnosis {
        print::lines(diagnosis.facts())?;
        print::lines(diagnosis.warnings().map(|warning| format!("warning: {warning}")))?;
    }
    // If the diagnosis and the lock both fail, this error says more about the cause.
    let locker = server.connect().await?;
    let diagnosis = diagnosis?;
    print::lines([format!("round trip: {:.1?}", round_trip(&locker).await?)])?;

    // A grant in a grace would stop the holders from restoring their keys.
    if diagnosis.grace_left().is_some() {
        print::lines(["lock: none was tried, since new locks are paused"])?;
    } else {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let key = format!("batchlock-check:{}:{now}", std::process::id());
        locker.try_lock([key]).label("batchlock check").await?.release().await?;
        print::lines(["lock: a key was taken and released"])?;
    }
    locker.close().await;
    Ok(if diagnosis.warnings().next().is_none() { 0 } else { WARNED })
}

/// Times a few round trips, and returns the quickest.
async fn round_trip(locker: &Locker) -> batchlock::Result<Duration> {
    let mut quickest = Duration::MAX;
    for _ in 0..PINGS {
        let start = Instant::now();
        locker.ping().await?;
        quickest = quickest.min(start.elapsed());
    }
    Ok(quickest)
}
