//! The signals that would end or suspend this process, and so leave its command running unlocked.

use std::io;

use futures_util::future::select_all;
use nix::sys::signal::Signal::{
    self, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2,
};
use tokio::signal::unix::{self, SignalKind};

const PASSED_ON: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        // It stays caught, and nobody listens.
        drop(listen(SIGTSTP)?);
        let wanted = PASSED_ON.into_iter().filter(|signal| *signal != SIGHUP || !is_under_nohup());
        wanted.map(|signal| Ok((signal, listen(signal)?))).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        let listeners = self.0.iter_mut().map(|(_, listener)| Box::pin(listener.recv()));
        let (_, position, _) = select_all(listeners).await;
        self.0[position].0
    }
}

pub fn listen(signal: Signal) -> io::Result<unix::Signal> {
    unix::signal(SignalKind::from_raw(signal as i32))
}

/// Catching a signal would undo that for the command. Only Linux can be asked without `unsafe`.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (SIGHUP as u8 - 1) != 0)
}
