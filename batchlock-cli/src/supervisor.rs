//! Watches over the command, and sees that its whole process group has ended before its keys can go
//! to anyone else.

use std::io;
use std::process::Command;
use std::time::Duration;

use batchlock::Held;
use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use crate::args::Run;
use crate::failure::status_after;
use crate::job::Job;
use crate::print;
use crate::signals::Signals;
use crate::watchdog::{TICK, Watchdog, uptime};

pub struct Ending {
    pub status: u8,
    /// The command was stopped because its lock was lost, or was about to be.
    pub was_lost: bool,
    pub interrupt: Option<Interrupt>,
}

/// Who got the `SIGINT` that ended the command.
#[derive(PartialEq)]
pub enum Interrupt {
    ThisProcess,
    OnlyTheCommand,
}

struct Supervisor<'a> {
    run: &'a Run,
    held: Held,
    job: Job,
    watchdog: Watchdog,
    /// The latest signal that this process has passed on to make the command stop.
    stop_request: Option<Signal>,
    was_lost: bool,
    /// The next signal for the group, and the [`uptime`] at which it is due.
    next_step: Option<(Duration, Signal)>,
}

/// Runs the command that `launcher` becomes, until nothing is left of its group.
pub async fn supervise(
    launcher: &mut Command,
    held: Held,
    run: &Run,
    signals: &mut Signals,
) -> io::Result<Ending> {
    let job = Job::start(launcher).await?;
    let group = job.group();
    let watchdog = Watchdog::start(group, run.kill_after).inspect_err(|_| group.signal(SIGKILL))?;
    let mut supervisor = Supervisor {
        run,
        held,
        job,
        watchdog,
        stop_request: None,
        was_lost: false,
        next_step: None,
    };
    supervisor.check_the_lease();
    supervisor.take_next_step();
    group.signal(SIGCONT);
    loop {
        if let Some(status) = supervisor.job.status().filter(|_| group.has_ended()) {
            return Ok(supervisor.finish(status));
        }
        supervisor.wait_for_news(signals).await;
        supervisor.job.update();
        supervisor.check_the_lease();
        supervisor.take_next_step();
    }
}

impl Supervisor<'_> {
    async fn wait_for_news(&mut self, signals: &mut Signals) {
        tokio::select! {
            signal = signals.next() => {
                if [SIGINT, SIGQUIT, SIGTERM].contains(&signal) {
                    self.stop_request = Some(signal);
                }
                self.job.group().signal(signal);
            }
            () = self.job.changed() => {}
            () = self.held.lost(), if !self.was_lost => {}
            // No event announces a renewal or an empty group, so both are polled.
            () = tokio::time::sleep(TICK.min(self.run.lease.min(self.run.max_hold.unwrap_or(Duration::MAX)) / 20)) => {}
        }
    }

    /// A command gets `SIGTERM` some time before a lease that is not being renewed ends, so that it
    /// can clean up while it still has its keys.
    fn check_the_lease(&mut self) {
        // The clock is read first. A pause between the two readings then makes the end earlier,
        // which is safe.
        let (now, time_left) = (uptime(), self.held.time_left());
        if !time_left.is_zero() {
            self.watchdog.extend(now.saturating_add(time_left));
        }
        let notice = self.run.notice();
        let is_over = self.watchdog.lease_end() <= now;
        if is_over {
            self.next_step = Some((now, SIGKILL));
        } else if time_left <= notice
            && !self.was_lost
            && !matches!(self.next_step, Some((_, SIGKILL)))
        {
            self.next_step = Some((now, SIGTERM));
        }
        self.was_lost |= is_over || time_left <= notice;
    }

    /// The processes that the command leaves behind get some time to finish, which a `tee` needs.
    /// Then they get `SIGTERM`, unless they have already been told to stop, and at last `SIGKILL`.
    fn take_next_step(&mut self) {
        let now = uptime();
        let later = now.saturating_add(self.run.kill_after);
        match self.next_step {
            None if self.job.status().is_some() => {
                let signal = if self.stop_request.is_some() { SIGKILL } else { SIGTERM };
                self.next_step = Some((later, signal));
            }
            Some((at, signal)) if at <= now => {
                let is_news = signal == SIGTERM && !self.was_lost && !self.job.group().has_ended();
                self.job.group().signal(signal);
                self.next_step = Some((later, SIGKILL));
                if is_news {
                    print::complain(
                        "stopping the processes that the command left behind; have it wait for \
                         them, or start them with setsid to let them run without the lock",
                    );
                }
            }
            _ => {}
        }
    }

    fn finish(self, status: u8) -> Ending {
        self.watchdog.dismiss();
        let interrupt = if self.stop_request == Some(SIGINT) && status == status_after(SIGINT) {
            Some(Interrupt::ThisProcess)
        } else {
            self.job.was_interrupted_at_the_terminal().then_some(Interrupt::OnlyTheCommand)
        };
        Ending { status, was_lost: self.was_lost, interrupt }
    }
}
