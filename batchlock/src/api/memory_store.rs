use std::fmt;
use std::sync::Arc;

use crate::stores::MemoryServer;

/// A stand-in for Redis, in this process, for tests. Its clones are the same store.
///
/// The lockers that [`Builder::memory_store`](crate::Builder::memory_store) makes on it act as
/// separate processes do.
///
/// ```
/// use batchlock::{ErrorKind, Locker, MemoryStore};
///
/// # #[tokio::main] async fn main() -> batchlock::Result<()> {
/// let store = MemoryStore::new();
/// let ours = Locker::builder().memory_store(&store)?;
/// let theirs = Locker::builder().memory_store(&store)?;
///
/// let guard = ours.lock(["report"]).await?;
/// assert_eq!(theirs.try_lock(["report"]).await.unwrap_err().kind(), ErrorKind::Busy);
/// store.clear();
/// guard.lost().await;
/// # Ok(()) }
/// ```
///
/// Its time is that of its lockers. So if one follows a [paused](crate::Builder::runtime) clock,
/// all of them should.
#[derive(Clone, Default)]
pub struct MemoryStore(pub(crate) Arc<MemoryServer>);

impl MemoryStore {
    /// An empty store, which is available.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins or ends an outage, in which the data stays and keys go on expiring.
    ///
    /// As with Redis, a request fails with `Unavailable` only after its locker's
    /// [response timeout](crate::Builder::response_timeout), and a hold is lost as its lease ends.
    pub fn set_available(&self, is_available: bool) {
        self.0.set_available(is_available);
    }

    /// Plays a restart that loses all data. Holders restore their keys and go on, tickets are lost,
    /// and new locks pause for the lockers' [grace](crate::Builder::grace).
    pub fn restart(&self) {
        self.0.restart();
    }

    /// Plays a `FLUSHALL`, which deletes every lock and queue. Holders learn of their loss a moment
    /// later, waiters queue again, and fences go on growing.
    pub fn clear(&self) {
        self.0.clear();
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
