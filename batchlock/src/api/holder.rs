use std::fmt;
use std::time::{Duration, SystemTime};

use crate::input::keys::Key;
use crate::store::Occupant;
use crate::store::record::Record;

/// Who holds a key, as seen at one moment.
///
/// A key set by another client or by [`try_set`](crate::Locker::try_set) is *foreign*: it has a
/// [`value`](Self::value) but no host, process, label or start time.
#[derive(Clone, Debug)]
pub struct Holder {
    key: Key,
    value: Option<String>,
    ttl: Option<Duration>,
}

impl Holder {
    pub(crate) fn new(key: Key, occupant: &Occupant) -> Self {
        let value = occupant.value.as_deref().map(String::from_utf8_lossy);
        Self { key, value: value.map(Into::into), ttl: occupant.ttl }
    }

    /// The key, without the locker's prefix.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The stored value, or `None` if the key is not a Redis string.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// How long the key lasts unless it is renewed, or `None` if it never expires.
    pub fn ttl(&self) -> Option<Duration> {
        self.ttl
    }

    /// The holder's host name.
    pub fn host(&self) -> Option<&str> {
        self.record().map(|record| record.host)
    }

    /// The holder's process id.
    pub fn pid(&self) -> Option<u32> {
        self.record().map(|record| record.pid)
    }

    /// The holder's [label](crate::Request::label), if it gave one.
    pub fn label(&self) -> Option<&str> {
        self.record().map(|record| record.label).filter(|label| !label.is_empty())
    }

    /// About when the key was granted, by the holder's clock or the server's.
    pub fn acquired_at(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.record()?.acquired_ms))
    }

    fn record(&self) -> Option<Record<'_>> {
        Record::parse(self.value()?)
    }
}

/// Names the holder, as in `"shop::checkout" (pid 71 on web-1)`.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.record(), self.value()) {
            (Some(Record { label: "", pid, host, .. }), _) => write!(f, "pid {pid} on {host}"),
            (Some(Record { label, pid, host, .. }), _) => {
                write!(f, "{label:?} (pid {pid} on {host})")
            }
            (None, Some(value)) => {
                let start: String = value.chars().take(80).collect();
                write!(f, "the foreign value {start:?}")
            }
            (None, None) => f.write_str("a foreign key that is not a string"),
        }
    }
}
