//! A second process, which ends the command if `run` cannot: because it was killed or is frozen.
//!
//! `run` writes the end of the lease to a pipe after each renewal. The watchdog kills the command's
//! process group when that time comes, and tells the group to stop if the pipe closes.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use nix::unistd::{Pid, read};

use crate::group::Group;
use crate::helper;

/// Timers stop while the machine is suspended, so the clock is read at least this often.
pub const TICK: Duration = Duration::from_millis(50);

pub struct Watchdog {
    process: Child,
    lease_end: Duration,
}

/// The time since the machine started, suspensions included. It is the same in every process.
pub fn uptime() -> Duration {
    #[cfg(target_os = "linux")]
    use rustix::time::ClockId::Boottime as CLOCK;
    #[cfg(not(target_os = "linux"))]
    use rustix::time::ClockId::Monotonic as CLOCK;
    rustix::time::clock_gettime(CLOCK).try_into().unwrap_or_default()
}

impl Watchdog {
    /// Starts the watchdog. If this process dies, the group has `kill_after` between `SIGTERM` and
    /// `SIGKILL`.
    pub fn start(group: Group, kill_after: Duration) -> io::Result<Self> {
        let kill_after_ms = u32::try_from(kill_after.as_millis()).unwrap_or(u32::MAX);
        let mut command = helper::command(helper::WATCHDOG)?;
        command.args([group.id().to_string(), kill_after_ms.to_string()]);
        let process =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        if let Some(pipe) = &process.stdin {
            // A watchdog that is frozen must not freeze this process too.
            fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(Self { process, lease_end: Duration::ZERO })
    }

    /// The latest [`uptime`] at which the keys are known to be held.
    pub fn lease_end(&self) -> Duration {
        self.lease_end
    }

    /// Tells the watchdog when the lease now ends. If the watchdog is gone, this process still
    /// stops the group itself.
    pub fn extend(&mut self, lease_end: Duration) {
        if lease_end > self.lease_end.saturating_add(Duration::from_millis(1)) {
            self.lease_end = lease_end;
            let message = u64::try_from(lease_end.as_micros()).unwrap_or(u64::MAX).to_le_bytes();
            self.process.stdin.iter_mut().for_each(|pipe| _ = pipe.write(&message));
        }
    }

    /// Ends the watchdog, once the group has ended. Only dropping it would close the pipe, which
    /// tells the watchdog that this process has died.
    pub fn dismiss(mut self) {
        // The watchdog may have died and been reaped, and then its id may be another process's.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = self.process.kill().and_then(|()| self.process.wait());
        }
    }
}

/// The watchdog process's own work.
pub fn watch(group: u32, kill_after_ms: u32) {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_name(c"lock-watchdog");
    let group = Group::new(Pid::from_raw(group as i32));
    let mut lease_end = None;
    while let Some(news) = next_lease_end(lease_end.map_or(TICK, time_until)) {
        lease_end = news.or(lease_end);
        if news.is_none() && lease_end.is_some_and(|end| end <= uptime()) {
            return group.signal(SIGKILL);
        }
    }
    let kill_at =
        lease_end.unwrap_or_default().min(uptime() + Duration::from_millis(kill_after_ms.into()));
    if uptime() < kill_at {
        group.signal(SIGTERM);
    }
    while uptime() < kill_at && !group.has_ended() {
        std::thread::sleep(time_until(kill_at));
    }
    group.signal(SIGKILL);
}

/// Reads the next end of the lease. Returns `None` once the pipe has closed, and `Some(None)` if
/// nothing comes within `limit`.
fn next_lease_end(limit: Duration) -> Option<Option<Duration>> {
    let (pipe, mut message) = (io::stdin(), [0; 8]);
    let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::ZERO);
    match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], limit) {
        Ok(0) | Err(Errno::EINTR) => Some(None),
        // This does not read through `Stdin`, whose buffer would hide messages from `poll`.
        _ => (read(&pipe, &mut message) == Ok(message.len()))
            .then(|| Some(Duration::from_micros(u64::from_le_bytes(message)))),
    }
}

fn time_until(deadline: Duration) -> Duration {
    deadline.saturating_sub(uptime()).min(TICK)
}
