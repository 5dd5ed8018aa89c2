use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::identity::{Identity, Owner, Process, Token};
use super::keys::Key;
use super::mode::Mode;

/// Who holds a key, as seen at one moment.
///
/// A permit key has one holder for each permit, and a shared key one for each locker that reads it.
/// That one is named after the locker's first reader. A rate has one for each grant that is still
/// within its window. Tries that asked together count as one. If a rate has over 640, the older
/// ones are merged, and name no process.
///
/// A key set by another client or by [`try_set`](crate::Locker::try_set) is *foreign*: it has a
/// [`value`](Self::value) but no host, process, label or start time.
#[derive(Clone, Debug)]
#[cfg_attr(test, derive(PartialEq))]
pub struct Holder {
    pub(crate) key: Key,
    pub(crate) id: HolderId,
    pub(crate) mode: Mode,
    pub(crate) weight: u32,
    pub(crate) value: Option<String>,
    pub(crate) ttl: Option<Duration>,
    pub(crate) details: Option<Box<HolderDetails>>,
    /// Some release of batchlock set the key, so freeing it will send a wake-up.
    pub(crate) sends_wake_up: bool,
}

/// Tells one holder of a key from another. It is the same in every store that has the key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HolderId {
    Lease(Owner),
    /// The exact value that another program has set, or `None` if the key is not a string.
    Foreign(Option<Arc<[u8]>>),
}

/// What a locker records about itself when it takes a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HolderDetails {
    pub(crate) acquired_ms: u64,
    pub(crate) process: Process,
    pub(crate) label: String,
}

impl HolderId {
    /// The holder's token, if it is a lease of the locker with this `identity`.
    pub(crate) fn token_of(&self, identity: &Identity) -> Option<Token> {
        if let Self::Lease(owner) = self { identity.token_in(owner) } else { None }
    }
}

impl Holder {
    /// The key, without the locker's prefix.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// How it holds the key.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// How much of a limit it uses. It is 1 unless this is a [`Permit`](crate::Permit) with a weight.
    pub fn weight(&self) -> u32 {
        self.weight
    }

    /// The stored value, or `None` for a foreign key that is not a Redis string. For a key that can
    /// have several holders, it is this holder's part.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// How long its hold lasts unless it is renewed, or `None` if it never expires.
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// The holder's host name.
    pub fn host(&self) -> Option<&str> {
        self.details.as_ref().map(|details| &*details.process.host)
    }

    /// The holder's process id.
    pub fn pid(&self) -> Option<u32> {
        self.details.as_ref().map(|details| details.process.pid)
    }

    /// The holder's [label](crate::Request::label), if it gave one.
    pub fn label(&self) -> Option<&str> {
        self.details.as_ref().map(|details| &*details.label).filter(|label| !label.is_empty())
    }

    /// About when the key was granted, by the holder's clock or the server's.
    pub fn acquired_at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH
            .checked_add(Duration::from_millis(self.details.as_ref()?.acquired_ms))
    }
}

/// Names the holder, as in `"shop::checkout" (pid 71 on web-1)`.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.details.as_ref().map(|details| &details.process), self.label(), self.value()) {
            (Some(Process { pid, host }), None, _) => {
                write!(f, "pid {pid} on {}", host.escape_debug())
            }
            (Some(Process { pid, host }), Some(label), _) => {
                write!(f, "{label:?} (pid {pid} on {})", host.escape_debug())
            }
            (None, ..) if self.mode == Mode::Rate => f.write_str("earlier grants"),
            (None, _, Some(value)) => {
                let start: String = value.chars().take(80).collect();
                write!(f, "the foreign value {start:?}")
            }
            (None, _, None) => f.write_str("a foreign key that is not a string"),
        }
    }
}

/// What a locker knows about one of its own leases, which is enough to describe it as a [`Holder`].
pub(crate) struct LeaseSummary<'a> {
    pub(crate) token: Token,
    pub(crate) mode: Mode,
    pub(crate) weight: u32,
    pub(crate) label: &'a str,
    pub(crate) acquired_ms: u64,
    pub(crate) ttl: Option<Duration>,
}
