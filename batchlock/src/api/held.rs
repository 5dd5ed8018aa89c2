use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::fence_token;
use super::shared_locker::SharedLocker;
use crate::driver::{Clock, Grant};
use crate::protocol::Result;

/// A view of a held batch: its keys, their fences, and whether it is still held.
///
/// It does not keep the keys held, so it is safe to clone into other tasks.
#[derive(Clone)]
pub struct Held {
    pub(crate) grant: Arc<Grant>,
    pub(crate) clock: Clock,
    /// An `Arc<str>` would be twice the size, and every locked function's future contains two `Held`s.
    prefix: Arc<String>,
}

impl Held {
    pub(crate) fn new(grant: Arc<Grant>, locker: &SharedLocker) -> Self {
        Self { grant, clock: locker.engine.clock().clone(), prefix: locker.prefix.clone() }
    }

    /// The distinct keys, sorted, without the locker's prefix. A [rate](crate::Permit::per) is spent and
    /// not held, so it is not among them, and nor is a permit with no weight.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> + Clone + fmt::Debug {
        self.grant.keys.iter().map(|key| &**key)
    }

    /// The key's fence, or `None` if the key is not in this batch.
    ///
    /// A fence is a number below 2^53 that grows with every grant of its key, in any process. Code
    /// can outlast its lease, for example when its process is frozen. So send the fence with each
    /// read and write, and have the receiver record it, and refuse one lower than it has seen. If
    /// only writes carried it, a stale holder could still write between this holder's read and its
    /// write. For data in PostgreSQL or MySQL, [`fence_token`](Self::fence_token) does all that.
    ///
    /// A borrowed key has its lender's fence, until it is [downgraded](crate::Request::shared). The
    /// fence of a shared or permit key is above every earlier exclusive holder's and below every later
    /// one's, but does not order those who hold it together.
    pub fn fence(&self, key: impl AsRef<str>) -> Option<u64> {
        self.grant.fence(key.as_ref())
    }

    /// Each key with its [fence](Self::fence).
    pub fn fences(&self) -> impl ExactSizeIterator<Item = (&str, u64)> + Clone + fmt::Debug {
        self.keys().enumerate().map(|(position, key)| (key, self.grant.fence_at(position)))
    }

    /// One text for the whole batch, to pass to `batchlock_fence` at the start of each SQL
    /// transaction. [`sql`](crate::sql) shows how, and has the migration.
    ///
    /// It has a hash of each exclusive or shared key with its prefix, the key's mode and its fence,
    /// in 50 bytes for each key. It has only ASCII letters, digits and colons, so it needs no escaping.
    pub fn fence_token(&self) -> String {
        let Grant { keys, modes, .. } = &*self.grant;
        let entries =
            keys.iter().zip(self.fences()).map(|(key, it)| (it.0, modes.of(key).mode(), it.1));
        fence_token::write(&self.prefix, entries)
    }

    /// Whether the keys can no longer be relied on: one was lost, or they have been released.
    ///
    /// Once true, it stays true. It asks the clock and not Redis, so it is cheap enough for a loop.
    pub fn is_lost(&self) -> bool {
        self.check().is_err()
    }

    /// Resolves when [`is_lost`](Self::is_lost) becomes true. It is cancel safe.
    pub async fn lost(&self) {
        if !self.is_lost() {
            self.grant.over().await;
        }
    }

    /// How much longer the keys are sure to be held, even if no further renewal reaches Redis. It
    /// is zero once [`is_lost`](Self::is_lost) is true.
    ///
    /// Use it to bound work that cannot be cancelled from here, such as another process.
    pub fn time_left(&self) -> Duration {
        self.grant.time_left(self.clock.now())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.grant.check(self.clock.now())
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held")
            .field("keys", &self.grant.keys)
            .field("is_lost", &self.is_lost())
            .finish()
    }
}
