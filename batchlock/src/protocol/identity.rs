//! The names of a locker, of its requests and of its leases.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// Names one request of a locker. A nested request has a higher id than the requests around it.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct RequestId(pub(crate) u64);

/// Names one lease of a locker. The store writes it on the lease's keys, and a locker never issues
/// the same token twice.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct Token(pub(crate) u64);

/// Names a lease among those of all lockers: `<locker id>-<token>`.
pub(crate) type Owner = Arc<str>;

/// The text that tells other people what a request is for.
pub(crate) type Label = Cow<'static, str>;

/// Who a locker is, as other lockers see it.
#[derive(Debug)]
pub(crate) struct Identity {
    /// 24 random hexadecimal digits.
    pub(crate) id: String,
    pub(crate) process: Process,
}

/// The operating system's process in which a locker runs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    pub(crate) host: String,
}

impl RequestId {
    /// Stands for the locker itself, where it acts for no request.
    pub(crate) const LOCKER: Self = Self(0);
}

impl Token {
    /// The token for one of a batch's keys that need a lease of their own. A request reserves these
    /// tokens after its main one, and `position` counts them from 0.
    pub(crate) fn reserved(self, position: usize) -> Self {
        Self(self.0 + 1 + position as u64)
    }
}

impl Identity {
    pub(crate) fn new(id: [u8; 12]) -> Self {
        let host = gethostname::gethostname().to_string_lossy().replace(' ', "_");
        let process = Process { pid: std::process::id(), host };
        Self { id: id.map(|byte| format!("{byte:02x}")).concat(), process }
    }

    /// The text of the [`Owner`] for one of this locker's tokens.
    pub(crate) fn owner(&self, token: Token) -> String {
        [&self.id, "-", itoa::Buffer::new().format(token.0)].concat()
    }

    /// The token that `owner` names, if it is one of this locker's.
    pub(crate) fn token_in(&self, owner: &str) -> Option<Token> {
        owner.strip_prefix(&self.id)?.strip_prefix('-')?.parse().ok().map(Token)
    }
}

impl Process {
    /// Reads the text that [`Display`](fmt::Display) writes.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (pid, host) = text.split_once(' ')?;
        Some(Self { pid: pid.parse().ok()?, host: host.into() })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.pid, self.host)
    }
}
