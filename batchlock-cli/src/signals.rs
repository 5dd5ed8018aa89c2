//! The signals that `run` passes on to its command.
//!
//! They are blocked and waited for, and never caught. A handler would undo an ignored signal for the
//! command, and keep this process from ending by one.

use std::io;

use nix::sys::signal::Signal::{
    self, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigSet, killpg, raise};
use nix::unistd::getpgrp;
use tokio::sync::mpsc;

const PASSED_ON: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

pub struct Signals(mpsc::UnboundedReceiver<Signal>);

impl Signals {
    /// Blocks the signals. It must be called before any other thread starts, so that every thread
    /// blocks them.
    pub fn listen() -> io::Result<Self> {
        blocked().thread_block()?;
        let ignored = ignored();
        let is_heeded = |signal: &Signal| ignored & 1 << (*signal as u8 - 1) == 0;
        let wanted = SigSet::from_iter(PASSED_ON.into_iter().filter(is_heeded));
        let (sender, receiver) = mpsc::unbounded_channel();
        let listen = move || while wanted.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {};
        std::thread::Builder::new().spawn(listen)?;
        Ok(Self(receiver))
    }

    /// It is cancel safe.
    pub async fn next(&mut self) -> Signal {
        match self.0.recv().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }
}

/// Undoes [`Signals::listen`] for the command, which would otherwise inherit the blocked signals.
pub fn unblock() -> io::Result<()> {
    Ok(blocked().thread_unblock()?)
}

/// Ends this process by `SIGINT`. A shell stops its script for that, and not for the status 130.
pub fn end_by_interrupt() {
    let _ = SigSet::from(SIGINT).thread_unblock().and_then(|()| raise(SIGINT));
}

/// Does what Ctrl-C would have done, had the command not borrowed the terminal.
pub fn interrupt_the_caller() {
    let _ = killpg(getpgrp(), SIGINT);
}

/// `SIGTSTP` is blocked and never waited for, because a suspended holder would lose its lock.
fn blocked() -> SigSet {
    PASSED_ON.into_iter().chain([SIGTSTP]).collect()
}

/// A bit for each ignored signal. Only Linux has to be asked, because other systems never deliver
/// an ignored signal, even if it is blocked.
fn ignored() -> u128 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}
