//! The process that becomes the command. It first stops itself, so that the watchdog can be told
//! its process group before any of the command has run.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;

use nix::sys::signal::{SigSet, Signal, raise};

use crate::failure::{CANNOT_RUN, Failure, NOT_FOUND};
use crate::signals;

/// Returns only if the command could not be run.
pub fn launch(parent: u32, program: &OsStr, arguments: &[OsString]) -> Failure {
    let is_watched =
        parent_id() == parent && raise(Signal::SIGSTOP).is_ok() && parent_id() == parent;
    let error = match signals::unblock() {
        // Like a shell, this gives a script with no `#!` line to `sh`.
        Ok(()) if is_watched => Command::new(program).args(arguments).exec(),
        Ok(()) => io::Error::other("batchlock run has ended"),
        Err(error) => error,
    };
    // `exec` has reset `SIGPIPE`. If the error message goes to a closed pipe, that must not change
    // the exit status.
    let _ = SigSet::from(Signal::SIGPIPE).thread_block();
    let status = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
    Failure::new(status, format!("cannot run {program:?}: {error}"))
}
