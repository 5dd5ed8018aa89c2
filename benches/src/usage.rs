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
    threads_cpu(|name| name == "batchlock")
}

/// The processor time of the lockers' threads and of the runtime's workers, on which the callers
/// and the peers run.
pub fn client_cpu() -> Result<Duration> {
    threads_cpu(|name| name == "batchlock" || name.starts_with("tokio-"))
}

fn threads_cpu(is_counted: fn(&str) -> bool) -> Result<Duration> {
    let threads = std::fs::read_dir("/proc/self/task")?.flatten().map(|thread| thread.path());
    let counted = threads.filter(|thread| {
        read_to_string(thread.join("comm")).is_ok_and(|name| is_counted(name.trim_end()))
    });
    let run_time = |thread: std::path::PathBuf| {
        // A thread may end while the others are read.
        let schedule = read_to_string(thread.join("schedstat")).unwrap_or_else(|_| "0".into());
        Ok(Duration::from_nanos(schedule.split(' ').next().context("no run time")?.parse()?))
    };
    counted.map(run_time).reduce(|sum, time: Result<_>| Ok(sum? + time?)).context("no thread")?
}
