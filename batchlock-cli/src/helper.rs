//! `run` starts this program twice more, as its launcher and its watchdog.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::failure::Failure;
use crate::{launcher, watchdog};

pub const LAUNCHER: &str = "--internal-launcher";
pub const WATCHDOG: &str = "--internal-watchdog";

/// Starts a helper in a process group of its own.
pub fn command(role: &str) -> io::Result<Command> {
    // On Linux this still works if the program was upgraded while `run` waited.
    let program = match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe()?,
    };
    let mut command = Command::new(program);
    // Under another name, a helper survives `pkill -9 batchlock`.
    command.arg0("lock-helper").arg(role).process_group(0);
    Ok(command)
}

/// Does a helper's job, if this process was started as one, and returns its exit status.
pub fn run() -> Option<Result<u8, Failure>> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let number = |text: &OsString| text.to_str()?.parse::<u32>().ok();
    match &arguments[..] {
        [role, parent, program, arguments @ ..] if role == LAUNCHER => {
            Some(Err(launcher::launch(number(parent)?, program, arguments)))
        }
        [role, group, kill_after_ms] if role == WATCHDOG => {
            watchdog::watch(number(group)?, number(kill_after_ms)?);
            Some(Ok(0))
        }
        _ => None,
    }
}
