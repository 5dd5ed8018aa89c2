use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use super::metrics::Reported;
use crate::driver::SharedEngine;
use crate::input::keys::Batch;
use crate::input::wish::Wish;
use crate::store::Quorum;
use crate::store::record::Identity;
use crate::{Builder, Request, Result, Stats};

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
/// A locker does its I/O and renewal on one thread of its own. It has up to three connections to
/// each primary: for requests, for renewals, and for wake-ups, each opened when first needed.
///
/// When its last handle and guard are dropped, it sends the releases that are still queued and
/// stops. That drop blocks for up to 250 ms until they are confirmed, so a guard that lasts to the
/// end of `main` frees its keys. It never blocks a spawned tokio task, or with [`Builder::runtime`].
///
/// It does not survive `fork`: in the child, every call fails with `Closed`.
///
/// # Fairness
///
/// A released key goes to the request that has waited longest for it, in any process. A request
/// nested in a locked body counts as one second older, and passes every waiter if only they keep it
/// from a key. A waiting batch holds none of its keys.
///
/// The order is the same for every [`Mode`](crate::Mode). Readers that are next in line enter
/// together, and one that arrives behind a waiting writer waits.
#[derive(Clone)]
pub struct Locker(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    engine: Arc<SharedEngine>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) defaults: Defaults,
    pub(crate) reported: Reported,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Defaults {
    pub(crate) lease: Duration,
    pub(crate) wait: Duration,
    pub(crate) keep: Duration,
    pub(crate) max_keys: usize,
    pub(crate) quorum: Quorum,
}

impl Locker {
    /// Connects with the default settings, and checks that Redis can be used.
    ///
    /// | URL | Connects to |
    /// |---|---|
    /// | `redis://user:password@host:6379/0` | one server, or the cluster that it belongs to |
    /// | `redis+cluster://host1:6379,host2:6379` | a cluster |
    /// | `redis+sentinel://host1:26379,host2:26379/name/0` | the primary called `name` |
    /// | `unix:///run/redis.sock?db=0&user=u&pass=p` | one server, by socket |
    /// | `memory://` | nothing: see [`in_memory`](Self::in_memory) |
    ///
    /// Write `rediss` for TLS, which needs the `tls` feature. `valkey` and `valkeys` mean the same
    /// as `redis` and `rediss`. For several independent servers, see [`Builder::connect_quorum`].
    ///
    /// # Errors
    ///
    /// As for [`Builder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(url).await
    }

    /// A locker with a store of its own in this process, for tests.
    ///
    /// It behaves as one on Redis does, but excludes only its own clones. To play several
    /// processes or an outage, use a [`MemoryStore`](crate::MemoryStore).
    ///
    /// # Panics
    ///
    /// If the system cannot start a thread. [`Builder::in_memory`] returns that as an error.
    pub fn in_memory() -> Self {
        Self::builder().in_memory().expect("the default settings are valid")
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// A request for all of `keys`. Await it for a [`Guard`](crate::Guard), or call
    /// [`run`](Request::run).
    ///
    /// The keys are collected now, and duplicates collapse. [`Request`] gives the errors and the
    /// cancel safety.
    pub fn lock(&self, keys: impl IntoIterator<Item: Display>) -> Request {
        Request::new(self.clone(), Wish::all(self.batch(keys)))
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

    /// A request for up to `at_most` of `keys`, exclusively and earliest first, as SQL's
    /// `SKIP LOCKED` is.
    ///
    /// It never waits for a holder, whatever its [`wait`](Request::wait). It skips the keys that are
    /// held, promised to a waiter, or the caller's own, and may get none. [`Guard::keys`] says which
    /// it got, and [`Guard::split`] lets each be freed by itself.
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
    /// On a cluster, each round trip asks only for as many keys as it still lacks, unless they are in
    /// one slot. Give the keys one hash tag if many of the first are likely to be held.
    ///
    /// [`Guard::keys`]: crate::Guard::keys
    /// [`Guard::split`]: crate::Guard::split
    pub fn lock_any(&self, keys: impl IntoIterator<Item: Display>, at_most: usize) -> Request {
        let candidates = Batch::in_order(self.0.defaults.max_keys, keys);
        Request::new(self.clone(), Wish::any(candidates, at_most))
    }

    /// This locker's counts, shared with its clones.
    pub fn stats(&self) -> Stats {
        *self.engine().stats().lock()
    }

    /// Shuts the locker and its clones down, leaving no key behind.
    ///
    /// Waiting and new requests fail with `Closed`, except those made inside a running body. It
    /// returns when every holder has ended and the releases are sent, so never call it while
    /// holding a guard, or from a locked body. It stops no holder: end a loop that holds a key, such
    /// as a leader's, first. After 5 s, a `slow_close` warning names those that it waits for.
    ///
    /// If this future is dropped after its first poll, the locker still closes.
    pub async fn close(&self) {
        let _closed = self.engine().close().receive().await;
    }

    pub(crate) fn new(
        engine: Arc<SharedEngine>,
        identity: Arc<Identity>,
        defaults: Defaults,
    ) -> Self {
        Self(Arc::new(Inner { engine, identity, defaults, reported: Reported::default() }))
    }

    pub(crate) fn engine(&self) -> &SharedEngine {
        &self.0.engine
    }

    pub(crate) fn batch(&self, keys: impl IntoIterator<Item: Display>) -> Batch {
        Batch::of(self.0.defaults.max_keys, keys)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.engine.close_and_linger();
    }
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker")
            .field("defaults", &self.0.defaults)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
