//! Lets a command read the terminal, which only the foreground process group may do.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

/// The command has the terminal until this is dropped. It then goes back to the script that started
/// this process.
pub struct Loan(File);

impl Loan {
    /// Hands the terminal to `group`. Returns `None` while this process is itself in the
    /// background.
    pub fn to(group: Pid) -> Option<Self> {
        let terminal = File::open("/dev/tty").ok().filter(|it| tcgetpgrp(it) == Ok(getpgrp()))?;
        // Taking it back from the background would otherwise suspend this process.
        SigSet::from(Signal::SIGTTOU).thread_block().ok()?;
        tcsetpgrp(&terminal, group).ok().map(|()| Self(terminal))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let _ = tcsetpgrp(&self.0, getpgrp());
    }
}
