//! The command, in a process group of its own, so that its children can be stopped with it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGCHLD, SIGCONT, SIGKILL, SIGTSTP, SIGTTIN, SIGTTOU};
use nix::sys::signal::killpg;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix;
use tokio::time::{sleep, timeout};

use crate::failure::{CANNOT_RUN, Failure, NOT_FOUND, status_after};
use crate::signals;
use crate::terminal::Loan;

/// No signal tells when a group has emptied, or when the terminal has become ours.
const POLL: Duration = Duration::from_millis(20);

pub struct Job {
    /// Also its group's id.
    pid: Pid,
    changes: unix::Signal,
    status: Option<u8>,
    wants_the_terminal: bool,
    terminal: Option<Loan>,
}

impl Job {
    pub fn start(command: &mut Command) -> Result<Self, Failure> {
        let changes = signals::listen(SIGCHLD)?;
        let child = command.process_group(0).spawn().map_err(|error| {
            let status =
                if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
            Failure::new(status, format!("cannot run {:?}: {error}", command.get_program()))
        })?;
        let pid = Pid::from_raw(child.id() as i32);
        Ok(Self { pid, changes, status: None, wants_the_terminal: false, terminal: None })
    }

    /// To the whole group, which must be running to act on it.
    pub fn signal(&self, signal: Signal) {
        let _ = killpg(self.pid, signal).and_then(|()| killpg(self.pid, SIGCONT));
    }

    /// The command's exit status. Its children may live on. It is cancel safe.
    pub async fn wait(&mut self) -> u8 {
        loop {
            if let Some(status) = self.status {
                return status;
            }
            match waitpid(self.pid, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED)) {
                Ok(WaitStatus::Exited(_, status)) => self.status = Some(status as u8),
                Ok(WaitStatus::Signaled(_, signal, _)) => self.status = Some(status_after(signal)),
                Ok(WaitStatus::Stopped(_, SIGTTIN | SIGTTOU)) => self.wants_the_terminal = true,
                // Suspended, it would keep its keys, and no shell would know of it.
                Ok(WaitStatus::Stopped(_, SIGTSTP)) => self.signal(SIGCONT),
                Ok(_) if self.wants_the_terminal => self.lend_the_terminal().await,
                Ok(_) => _ = self.changes.recv().await,
                // A signal that has no name has ended it.
                Err(_) => self.status = Some(u8::MAX),
            }
        }
    }

    /// Gives the whole group so long to end, and then kills what is left of it.
    pub async fn finish_within(&mut self, grace: Duration) -> u8 {
        let all_end = async {
            self.wait().await;
            while killpg(self.pid, None).is_ok() {
                sleep(POLL).await;
            }
        };
        if timeout(grace, all_end).await.is_err() {
            self.signal(SIGKILL);
        }
        self.wait().await
    }

    /// Only when it asks, since a pager further down the pipe may need the terminal instead.
    async fn lend_the_terminal(&mut self) {
        self.terminal = None;
        self.terminal = Loan::to(self.pid);
        if self.terminal.is_none() {
            return sleep(POLL).await;
        }
        self.wants_the_terminal = false;
        self.signal(SIGCONT);
    }
}
