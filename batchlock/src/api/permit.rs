use std::fmt::Display;
use std::time::Duration;

use super::input::batch::Batch;
use crate::protocol::{Key, Result};

/// A part of a limit that all processes share. Pass it to
/// [`Locker::lock_permits`](crate::Locker::lock_permits), or add it to a batch with
/// [`Request::permits`](crate::Request::permits).
///
/// ```
/// # #[tokio::main] async fn main() -> batchlock::Result<()> {
/// # let locker = batchlock::Locker::in_memory();
/// use batchlock::Permit;
/// let minute = std::time::Duration::from_secs(60);
///
/// // Jobs may use 80 gigabytes together.
/// let _job = locker.lock_permits(Permit::new("gpu", 80).weight(24)).await?;
///
/// // Each chat has one writer, and all chats together may spend 90,000 tokens a minute.
/// let tokens = |count| Permit::new("llm", 90_000).per(minute).weight(count);
/// locker.lock(["chat:7"]).permits(tokens(60_000)).run(async |_| ()).await?;
/// let error = locker.try_lock(["chat:8"]).permits(tokens(40_000)).await.unwrap_err();
/// assert!(error.retry_after().is_some_and(|pause| pause <= minute));
/// # Ok(()) }
/// ```
///
/// The limit is not stored. Each request is checked against its own, so a limit can change in a rolling
/// deploy. Waiters are served in order, so light requests cannot starve a heavy one.
///
/// A request is `InvalidInput` if a limit is 0, a weight is over its limit, or a window is under 1 ms
/// or over 10 years. A [quorum](crate::Builder::connect_quorum) has no permits.
#[derive(Clone, Debug)]
#[must_use = "a permit is taken only as part of a request"]
pub struct Permit {
    pub(crate) key: Result<Key>,
    pub(crate) limit: u32,
    pub(crate) weight: u32,
    pub(crate) window: Option<Duration>,
}

impl Permit {
    /// One of `limit` permits of `key`. It is held, renewed and released with the rest of its batch.
    ///
    /// An exclusive request for the key waits until all its permits are back. Whatever its limit, a key
    /// has at most 100,000 holders at once, and further requests wait.
    pub fn new(key: impl Display, limit: u32) -> Self {
        let key = Batch::of(1, [key]).finish().map(|keys| keys[0].clone());
        Self { key, limit, weight: 1, window: None }
    }

    /// Takes this much of the limit, whole or not at all. A weight of 0 takes nothing, and never waits.
    pub fn weight(mut self, weight: u32) -> Self {
        self.weight = weight;
        self
    }

    /// Makes it a rate limit. The permit returns this long after its grant, whether or not the body has
    /// ended, so Redis never grants more than the limit in any `window`.
    ///
    /// A batch that is refused spends nothing, and its error has
    /// [`retry_after`](crate::Error::retry_after). A permit that is spent is not held: it is never
    /// released, lost or lent, so a nested call spends its own.
    ///
    /// If a key has over 640 grants within one window, a permit may return up to 1/64 of the window late.
    /// Asking for one key both with and without `per` is `InvalidInput`, also across processes.
    pub fn per(mut self, window: Duration) -> Self {
        self.window = Some(window);
        self
    }
}
