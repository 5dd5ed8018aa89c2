//! The exit statuses, which scripts rely on. Most are those of `sysexits.h` and of shells.

use batchlock::ErrorKind;

pub const WARNED: u8 = 1;
/// The status that clap also uses for bad arguments.
pub const USAGE: u8 = 2;
const UNAVAILABLE: u8 = 69;
pub const LOST: u8 = 70;
const SYSTEM_ERROR: u8 = 71;
const BUSY: u8 = 75;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

pub struct Failure {
    pub status: u8,
    pub message: String,
    /// Redis gave no answer, and may give one later.
    pub is_outage: bool,
}

pub fn status_after(signal: nix::sys::signal::Signal) -> u8 {
    128 + signal as u8
}

impl Failure {
    pub fn new(status: u8, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), is_outage: false }
    }
}

impl From<batchlock::Error> for Failure {
    fn from(error: batchlock::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Busy => BUSY,
            ErrorKind::Lost => LOST,
            ErrorKind::InvalidInput => USAGE,
            _ => UNAVAILABLE,
        };
        Self { is_outage: error.kind() == ErrorKind::Unavailable, ..Self::new(status, error) }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(SYSTEM_ERROR, error)
    }
}
