//! The command, in a process group of its own, so that its children can be stopped with it.

use std::io;
use std::process::Command;

use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGTSTP, SIGTTIN, SIGTTOU};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::signal::unix::{self, SignalKind};

use crate::group::Group;
use crate::terminal::Loan;

pub struct Job {
    group: Group,
    changes: unix::Signal,
    is_launched: bool,
    status: Option<u8>,
    wants_the_terminal: bool,
    terminal: Option<Loan>,
    was_interrupted_at_the_terminal: bool,
}

impl Job {
    /// Starts a [launcher](crate::launcher), and returns once that has stopped itself. The command
    /// runs when the group is continued.
    pub async fn start(launcher: &mut Command) -> io::Result<Self> {
        // This process adopts the group's orphans. Under an init that reaps nobody, they would stay
        // in the group for ever.
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_child_subreaper(true);
        let changes = unix::signal(SignalKind::child())?;
        let mut job = Self {
            group: Group::new(Pid::from_raw(launcher.spawn()?.id() as i32)),
            changes,
            is_launched: false,
            status: None,
            wants_the_terminal: false,
            terminal: None,
            was_interrupted_at_the_terminal: false,
        };
        while !job.is_launched {
            job.changed().await;
            job.update();
        }
        Ok(job)
    }

    pub fn group(&self) -> Group {
        self.group
    }

    /// The command's exit status, once it has ended. Its children may live on.
    pub fn status(&self) -> Option<u8> {
        self.status
    }

    /// Whether Ctrl-C ended the command while it had the terminal. No other process got that
    /// signal.
    pub fn was_interrupted_at_the_terminal(&self) -> bool {
        self.was_interrupted_at_the_terminal
    }

    /// Resolves when [`update`](Self::update) may have news. It is cancel safe.
    pub async fn changed(&mut self) {
        self.changes.recv().await;
    }

    /// Reaps every child that has ended, and deals with the command if it has been stopped.
    pub fn update(&mut self) {
        while let Ok(Some((pid, change))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid.as_raw_nonzero().get() == self.group.id().as_raw() {
                self.note(change);
            }
        }
        if self.wants_the_terminal {
            self.lend_the_terminal();
        }
    }

    fn note(&mut self, change: WaitStatus) {
        self.is_launched = true;
        match change.stopping_signal().map(Signal::try_from) {
            Some(Ok(SIGTTIN | SIGTTOU)) => self.wants_the_terminal = true,
            // A suspended command would keep its keys, and no shell would know that it could be
            // resumed.
            Some(Ok(SIGTSTP)) => self.group.signal(SIGCONT),
            Some(_) => {}
            None => {
                let signal = change.terminating_signal();
                self.status = change.exit_status().or(signal.map(|it| 128 + it)).map(|it| it as u8);
                self.was_interrupted_at_the_terminal =
                    self.terminal.is_some() && signal == Some(SIGINT as i32);
            }
        }
    }

    /// Gives the command the terminal. That is done only when it tries to use the terminal, because
    /// a pager further down the pipe may need it instead. While this process is itself in the
    /// background, the command has to wait.
    fn lend_the_terminal(&mut self) {
        self.terminal = None;
        self.terminal = Loan::to(self.group.id());
        if self.terminal.is_some() {
            self.wants_the_terminal = false;
            self.group.signal(SIGCONT);
        }
    }
}
