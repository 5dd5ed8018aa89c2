//! What this process uses. It reads Linux's `/proc`.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result};

pub fn resident_bytes() -> Result<usize> {
    let status = read_to_string("/proc/self/status")?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(1024 * kibibytes.context("no VmRSS")?.parse::<usize>()?)
}

/// The processor time of every locker's thread.
pub fn drivers_cpu() -> Result<Duration> {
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
