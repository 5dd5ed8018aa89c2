use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use super::body::scope;
use super::held::Held;
use super::input::batch::Batch;
use super::input::spec::Spec;
use super::permit::Permit;
use super::request::Request;
use super::shared_locker::{Defaults, SharedLocker};
use crate::driver::{SharedEngine, Stats};
use crate::protocol::{Capabilities, Identity};
use crate::support::Reported;

/// A handle for taking locks. Make one for each process, and clone it freely.
///
/// ```
/// # #[tokio::main] async fn main() -> batchlock::Result<()> {
/// let locker = batchlock::Locker::in_memory();
///
/// let total = locker.lock(["account:1", "account:2"]).run(async |_held| 40 + 2).await?;
///
/// let guard = locker.lock(["account:1"]).await?;
/// assert!(locker.try_lock(["account:1"]).await.is_err());
/// guard.release().await?;
/// # assert_eq!(total, 42); Ok(()) }
/// ```
///
/// A locker has one thread of its own, which renews its locks. It has up to three connections to
/// each primary: for requests, for renewals, and for wake-ups, each opened when first needed.
///
/// While one tokio runtime keeps the locker busy, the locker may do its I/O there. If that runtime
/// blocks or ends, the locker's thread takes over within 10 ms. On a runtime that was built without I/O,
/// tokio prints one panic message as the locker finds that out, and no call is affected.
///
/// When its last handle and guard are dropped, it sends the releases that are still queued and
/// stops. That drop blocks for up to 250 ms until they are confirmed, so a guard that lasts to the
/// end of `main` frees its keys. It never blocks a spawned tokio task, or with
/// [`Builder::runtime`](crate::Builder::runtime).
///
/// It does not survive `fork`: in the child, every call fails with `Closed`.
///
/// # Fairness
///
/// A released key goes to the request that has waited longest for it, in any process. A request
/// nested in a locked body counts as one second older, and goes first if a key is free and only
/// earlier waiters have blocked it for a second. A waiting batch holds none of its keys.
///
/// The order is the same for every [`Mode`](crate::Mode). Readers that are next in line enter
/// together, and one that arrives behind a waiting writer waits.
#[derive(Clone)]
pub struct Locker(pub(crate) Arc<SharedLocker>);

impl Locker {
    /// A request for all of `keys`. Await it for a [`Guard`](crate::Guard), or call
    /// [`run`](Request::run).
    ///
    /// The keys are collected now, and duplicates collapse. [`Request`] gives the errors and the
    /// cancel safety.
    pub fn lock(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        Request::new(self.0.clone(), Spec::all(self.batch(keys)))
    }

    /// The same as [`lock`](Self::lock) with no wait: it fails with `Busy` if a key is taken.
    ///
    /// This prevents overlap, not repetition: the next caller gets the keys as soon as they are
    /// free. To run something once, see [`try_set`](Self::try_set).
    pub fn try_lock(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        self.lock(keys).wait(Duration::ZERO)
    }

    /// A request to read all of `keys`, beside any other readers. See [`Request::shared`].
    pub fn lock_shared(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        self.lock([""; 0]).shared(keys)
    }

    /// A request for one of `limit` permits of `key`. See [`Request::permit`].
    pub fn lock_permit(&self, key: impl Display, limit: u32) -> Request {
        self.lock([""; 0]).permit(key, limit)
    }

    /// A request for a [`Permit`], which may have a weight or be a rate limit.
    pub fn lock_permits(&self, permit: Permit) -> Request {
        self.lock([""; 0]).permits(permit)
    }

    /// A request for up to `at_most` of `keys`, like SQL's `SKIP LOCKED`. It takes the first free
    /// ones in the order given, exclusively.
    ///
    /// It never waits for a holder, whatever its [`wait`](Request::wait). It skips the keys that
    /// are held, promised to a waiter, or the caller's own, and may get none. [`Guard::keys`] says
    /// which it got, and [`Guard::split`] lets each be freed by itself. It does use its
    /// wait for a [grace](crate::Builder::grace).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let _taken = locker.lock(["job:2"]).await?;
    /// let mine = locker.lock_any(["job:4", "job:2", "job:3", "job:1"], 2).await?;
    /// assert_eq!(mine.keys().collect::<Vec<_>>(), ["job:3", "job:4"]);
    /// # Ok(()) }
    /// ```
    ///
    /// Another worker may have finished a job and freed its key since you listed it. So check, once
    /// you hold a key, that its job is still to do.
    ///
    /// On a cluster, each round trip asks only for as many keys as it still lacks, unless they are
    /// in one slot. Give the keys one hash tag if many of the first are likely to be held.
    ///
    /// [`Guard::keys`]: crate::Guard::keys
    /// [`Guard::split`]: crate::Guard::split
    pub fn lock_any(&self, keys: impl IntoIterator<Item: Display>, at_most: usize) -> Request {
        let candidates = Batch::in_order(self.0.defaults.max_keys, keys);
        Request::new(self.0.clone(), Spec::any(candidates, at_most))
    }

    /// The innermost locked body around the calling code that has `key`, in any mode. Code deep in a
    /// call can use it to find its fence, or to assert that it runs under a lock. It does not ask Redis.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let token = || locker.enclosing("account:7").map(|held| held.fence_token());
    /// assert!(token().is_none());
    /// assert!(locker.lock(["account:7"]).run(async |_| token()).await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// It finds this locker's bodies, async or blocking, and a guard that [lends](crate::Guard::lend)
    /// its keys. It finds nothing across a spawned task or thread. A body that runs on after a loss is
    /// still found, and its [`is_lost`](Held::is_lost) is true.
    ///
    /// While a body waits for rayon, its thread may run other jobs, and those can find that body
    /// too. So under rayon, pass the [`Held`] down instead.
    pub fn enclosing(&self, key: impl Display) -> Option<Held> {
        let keys = Batch::of(1, [key]).finish().ok()?;
        scope::innermost_grant(&self.0, &keys[0]).map(|grant| Held::new(grant, &self.0))
    }

    /// This locker's counts, shared with its clones.
    pub fn stats(&self) -> Stats {
        *self.engine().stats().lock()
    }

    /// Shuts the locker and its clones down, leaving no key behind.
    ///
    /// Waiting and new requests fail with `Closed`, except those made inside a running body. It
    /// returns when every holder has ended and the releases are sent. That includes a body which has
    /// [outlived its caller](Request::spawn). So never call it while holding a guard, or from a locked
    /// body. It stops no holder: end a loop that holds a key, such as a leader's, first. After 5 s, a
    /// `slow_close` warning names those that it waits for.
    ///
    /// If this future is dropped after its first poll, the locker still closes.
    pub async fn close(&self) {
        let _closed = self.engine().close().receive().await;
    }

    pub(crate) fn new(
        engine: Arc<SharedEngine>,
        identity: Arc<Identity>,
        prefix: String,
        defaults: Defaults,
        capabilities: Capabilities,
    ) -> Self {
        Self(Arc::new(SharedLocker {
            engine,
            identity,
            prefix: prefix.into(),
            defaults,
            capabilities,
            reported: Reported::default(),
        }))
    }

    pub(crate) fn engine(&self) -> &SharedEngine {
        &self.0.engine
    }

    pub(crate) fn batch(&self, keys: impl IntoIterator<Item: Display>) -> Batch {
        Batch::of(self.0.defaults.max_keys, keys)
    }
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
