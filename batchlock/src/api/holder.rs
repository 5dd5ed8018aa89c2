use std::fmt;
use std::time::{Duration, SystemTime};

use crate::input::keys::Key;
use crate::store::Occupant;
use crate::store::record::{LiveRow, Shares, Who};

/// Who holds a key, as seen at one moment.
///
/// A permit key has one holder for each permit, and a shared key one for each locker that reads it.
/// That one is named after the locker's first reader.
///
/// A key set by another client or by [`try_set`](crate::Locker::try_set) is *foreign*: it has a
/// [`value`](Self::value) but no host, process, label or start time.
#[derive(Clone, Debug)]
pub struct Holder {
    key: Key,
    mode: Mode,
    value: Option<String>,
    ttl: Option<Duration>,
    who: Option<Box<Who>>,
}

/// How a key is held. A key has one mode at a time, and is busy for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// By one holder. A foreign key counts as this.
    Exclusive,
    /// By any number of [readers](crate::Request::shared).
    Shared,
    /// By up to a [limit](crate::Request::permit) of holders.
    Permit,
}

impl Mode {
    /// As the stored format has it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Permit => "permit",
        }
    }
}

impl Holder {
    /// Everyone who holds `key`, oldest first.
    pub(crate) fn all(key: &Key, Occupant { value, ttl }: &Occupant) -> Vec<Self> {
        let value = value.as_deref().map(String::from_utf8_lossy);
        let holder = |mode, value, ttl, who: Option<Who>| Self {
            key: key.clone(),
            mode,
            value,
            ttl,
            who: who.map(Box::new),
        };
        let mut holders = Vec::new();
        if let Some((shares, ttl)) = value.as_deref().and_then(Shares::parse).zip(*ttl) {
            let of_row = |it: LiveRow| holder(shares.mode, Some(it.value), Some(it.ttl), it.who);
            holders.extend(shares.live_rows(ttl).map(of_row));
            holders.sort_by_key(Self::acquired_at);
        } else {
            let who = value.as_deref().and_then(Who::in_record);
            holders.push(holder(Mode::Exclusive, value.map(Into::into), *ttl, who));
        }
        holders
    }

    /// The key, without the locker's prefix.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// How it holds the key.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The stored value, or `None` if the key is not a Redis string. That of a shared or permit key
    /// is given without its other holders.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// How long its hold lasts unless it is renewed, or `None` if it never expires.
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// The holder's host name.
    pub fn host(&self) -> Option<&str> {
        self.who.as_ref().map(|who| &*who.host)
    }

    /// The holder's process id.
    pub fn pid(&self) -> Option<u32> {
        self.who.as_ref().map(|who| who.pid)
    }

    /// The holder's [label](crate::Request::label), if it gave one.
    pub fn label(&self) -> Option<&str> {
        self.who.as_ref().map(|who| &*who.label).filter(|label| !label.is_empty())
    }

    /// About when the key was granted, by the holder's clock or the server's.
    pub fn acquired_at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.who.as_ref()?.acquired_ms))
    }
}

/// Names the holder, as in `"shop::checkout" (pid 71 on web-1)`.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.who.as_deref(), self.label(), self.value()) {
            (Some(Who { pid, host, .. }), None, _) => {
                write!(f, "pid {pid} on {}", host.escape_debug())
            }
            (Some(Who { pid, host, .. }), Some(label), _) => {
                write!(f, "{label:?} (pid {pid} on {})", host.escape_debug())
            }
            (None, _, Some(value)) => {
                let start: String = value.chars().take(80).collect();
                write!(f, "the foreign value {start:?}")
            }
            (None, _, None) => f.write_str("a foreign key that is not a string"),
        }
    }
}
