use std::time::Duration;

use crate::protocol::QueueEntry;

/// The first request of one process that waits for a key, as seen at one moment. From
/// [`Locker::waiters`](crate::Locker::waiters).
///
/// Another process's host and id are unknown for about its first half second in the queue.
#[derive(Clone, Debug)]
pub struct Waiter(pub(crate) QueueEntry);

impl Waiter {
    /// How long it has waited, to within a second.
    pub fn waited(&self) -> Duration {
        self.0.waited
    }

    /// The waiter's host name.
    pub fn host(&self) -> Option<&str> {
        self.0.process.as_ref().map(|process| &*process.host)
    }

    /// The waiter's process id.
    pub fn pid(&self) -> Option<u32> {
        self.0.process.as_ref().map(|process| process.pid)
    }
}
