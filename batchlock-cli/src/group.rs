//! The process group of the command and its children.

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Group(Pid);

impl Group {
    pub fn new(leader: Pid) -> Self {
        Self(leader)
    }

    pub fn id(self) -> Pid {
        self.0
    }

    /// Sends a signal, and then `SIGCONT`, because a stopped group could not act on it.
    pub fn signal(self, signal: Signal) {
        let _ = killpg(self.0, signal).and_then(|()| killpg(self.0, Signal::SIGCONT));
    }

    /// A process that cannot be signalled, such as one under `sudo`, still counts as part of the
    /// group.
    pub fn has_ended(self) -> bool {
        killpg(self.0, None) == Err(Errno::ESRCH)
    }
}
