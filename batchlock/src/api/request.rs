use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::body::executor;
use super::body::finish::Finishing;
use super::body::run::{self, RunOptions};
use super::held::Held;
use super::input::limits;
use super::input::spec::Spec;
use super::on_lost::OnLost;
use super::permit::Permit;
use super::shared_locker::SharedLocker;
use crate::manager::{LockRequest, Nesting, Options};
use crate::protocol::Result;
use crate::support::{Function, events};

/// A request for a batch of keys, which has not been sent yet. Made by
/// [`Locker::lock`](crate::Locker::lock).
///
/// Await it for a [`Guard`](crate::Guard), or [`run`](Self::run) a body under it. If a locked body
/// of the same locker awaits it, it borrows the keys that the enclosing bodies hold, and acquires
/// only the rest.
///
/// | It asks for, inside a holder of | exclusive | shared | permit |
/// |---|---|---|---|
/// | exclusive | borrows, alone | `InvalidInput` | `InvalidInput` |
/// | [shared](Self::shared) | borrows, beside other readers | borrows, even past a waiting writer | `InvalidInput` |
/// | [permit](Self::permit) | borrows, alone | `InvalidInput` | borrows that permit, alone, unless it wants more weight |
///
/// The column is the mode of the innermost body that has the key. Asking for a stronger mode fails
/// at once, because two readers that both went on to write would wait for each other. A
/// [rate](Permit::per) is never borrowed.
///
/// # Errors
///
/// - `Busy`: a key was still taken when the wait ended, or the request was the youngest in a
///   [deadlock](crate::Error::is_deadlock).
/// - `InvalidInput`: more than `max_keys` keys, an empty key, a key or label over 4 KiB, a lease
///   under 100 ms, a `max_hold` of zero, a `keep` over a third of the lease, or a mode,
///   [permit](Permit) or ticket that cannot be used. A [quorum](crate::Builder::connect_quorum) refuses more.
/// - `Unavailable` or `Rejected`: Redis did not answer, or said no. A request that waits for a
///   holder is `Unavailable` only if its wait ends during the outage. So is any request whose wait
///   ends during a [grace](crate::Builder::grace).
/// - `Lost`: it needed a key from an enclosing body that has lost it, or its own grant was lost
///   before it was polled again.
/// - `Closed`: the locker is closing.
///
/// # Cancel safety
///
/// Drop it at any point. It loses its place in the queue, and whatever Redis had granted is
/// released.
#[derive(Debug)]
#[must_use = "a request takes no lock until it is awaited or run"]
pub struct Request {
    pub(crate) locker: Arc<SharedLocker>,
    pub(crate) spec: Spec,
    pub(crate) options: Options,
    /// The `keep` that was set on this request. It is refused if it is too long, whereas the
    /// locker's default in `options` is shortened.
    own_keep: Option<Duration>,
    pub(crate) run_options: RunOptions,
    pub(crate) function: Function,
}

impl Request {
    pub(crate) fn new(locker: Arc<SharedLocker>, spec: Spec) -> Self {
        let options = locker.defaults.options.clone();
        let run_options = RunOptions { on_lost: locker.defaults.on_lost, ..RunOptions::default() };
        Self { locker, spec, options, own_keep: None, run_options, function: Function::NONE }
    }

    /// Checks a request, and turns it into the manager's form. The bodies around it are filled in
    /// later.
    pub(crate) fn check(self) -> Result<(Arc<SharedLocker>, LockRequest)> {
        let Self { locker, spec, mut options, own_keep, run_options, .. } = self;
        let (keys, modes, goal) = spec.finish()?;
        limits::check_lease(options.lease)?;
        limits::check_length("label", &options.label)?;
        own_keep.map_or(Ok(()), |keep| limits::check_keep(keep, options.lease))?;
        options.keep = own_keep.unwrap_or(options.keep).min(limits::most_keep(options.lease));
        let (nesting, caller) = (Nesting::default(), executor::caller(run_options));
        let is_verbose = events::wants_refusals();
        let mut request = LockRequest { keys, modes, goal, options, nesting, caller, is_verbose };
        request.check_support(&locker.capabilities)?;
        if let Some(max_hold) = request.options.max_hold {
            limits::check_max_hold(max_hold)?;
            request.options.keep = Duration::ZERO;
        }
        if run_options.is_blocking {
            locker.engine.check_blocking()?;
        }
        Ok((locker, request))
    }

    /// Adds keys to the batch that it only reads. Any number of readers can hold a key at once, and
    /// a key that is also named as exclusive is exclusive.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let _tea = locker.lock(["sku:tea"]).shared(["tenant:1"]).await?;
    /// let _jam = locker.lock(["sku:jam"]).shared(["tenant:1"]).await?;
    /// assert!(locker.try_lock(["tenant:1"]).await.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// A locker's readers of a key share one lease and one fence, and are lost together. That lease
    /// is the longest that any of them asked for. Each keeps its own `max_hold`. Only a
    /// [`resume`](Self::resume) starts a second lease on the key.
    ///
    /// # Downgrading
    ///
    /// If an exclusive hold ends while only readers borrow its key, the key becomes shared in one step.
    /// Other readers can then enter, and no writer gets in between.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let writer = locker.lock(["index"]).await?;
    /// let reader = writer.lend(locker.lock_shared(["index"])).await?;
    /// writer.release().await?;
    /// let _other = locker.lock_shared(["index"]).await?;
    /// assert!(locker.try_lock(["index"]).await.is_err());
    /// # drop(reader); Ok(()) }
    /// ```
    ///
    /// The readers get a new fence, except during a [grace](crate::Builder::grace). They keep the writer's
    /// lease length, but are no longer bound by its `max_hold`.
    pub fn shared(mut self, keys: impl IntoIterator<Item: Display>) -> Self {
        self.spec.turn_to_shared();
        self.spec.extend(keys);
        self
    }

    /// Adds one permit of `key` to the batch. It is granted while fewer than `limit` are held, in
    /// all processes together. This is short for [`permits`](Self::permits) with [`Permit::new`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let call = || locker.lock_permit("partner:acme", 2).wait(std::time::Duration::ZERO);
    /// let _both = (call().await?, call().await?);
    /// assert!(call().await.is_err());
    /// # Ok(()) }
    /// ```
    pub fn permit(self, key: impl Display, limit: u32) -> Self {
        self.permits(Permit::new(key, limit))
    }

    /// Adds a [`Permit`], which may have a weight or be a rate limit. A batch may have several.
    ///
    /// A key that is named twice takes the sum of the weights, and must have the same limit and window
    /// both times. A key that is also named as exclusive is exclusive, unless it is a rate. That, and a
    /// permit's key that is also shared, are `InvalidInput`.
    pub fn permits(mut self, permit: Permit) -> Self {
        self.spec.add_permit(permit);
        self
    }

    /// Takes over the keys that [`Guard::detach`](crate::Guard::detach) gave `ticket` for, in any
    /// process.
    ///
    /// It does so at once, ahead of any waiter, with new fences and a fresh lease. It fails with
    /// `Lost` unless the batch is exactly those keys, with the same ones [`shared`](Self::shared), and
    /// each still bears the ticket. So a ticket works once. A malformed ticket is `InvalidInput`, and so
    /// is a request that has a [`permit`](Self::permit) or is from
    /// [`Locker::lock_any`](crate::Locker::lock_any).
    ///
    /// A resume that fails or is cancelled may free the keys. After a restart or a failover it is
    /// `Lost`, and does free them. In any other [grace](crate::Builder::grace), it waits.
    pub fn resume(mut self, ticket: impl AsRef<str>) -> Self {
        self.spec.resume(ticket.as_ref());
        self
    }

    /// How long to wait for busy keys. Zero tries once. [`Duration::MAX`] waits for ever, and also
    /// waits out any outage, except in `lock_any` and `resume`.
    ///
    /// It does not limit the wait for a server that is overloaded but answering. To limit that too,
    /// put a timeout around the request.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = wait;
        self
    }

    /// How long the keys outlive this holder if it crashes. They are renewed while it lives.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.options.lease = lease;
        self
    }

    /// After this long the lock counts as lost and renewal stops. The keys are freed just after,
    /// even if the holder never lets go. A borrowed key stays held for as long as its lender has
    /// it, and a nested call's own keys until that call ends.
    ///
    /// [`Duration::MAX`] sets no limit, which overrides a [locker's](crate::Builder::max_hold).
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.options.set_max_hold(max_hold);
        self
    }

    /// For this long after Redis grants them, the exclusive and shared keys stay with this locker
    /// between requests. It is at most a third of the lease, and zero overrides a `keep` that was
    /// set on the locker.
    ///
    /// Meanwhile a request that also has a `keep`, and the same mode and lease, takes them with no
    /// round trip. Any other request of this locker has an idle key released first.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let sell = || locker.lock(["sku:tea"]).keep(std::time::Duration::from_millis(10));
    /// let first = sell().run(async |held| held.fence("sku:tea")).await?;
    /// let second = sell().run(async |held| held.fence("sku:tea")).await?;
    /// assert!(first < second);
    /// # Ok(()) }
    /// ```
    ///
    /// It trades three things:
    ///
    /// - A key may stay locked for up to `keep` after a body ends, so a try from elsewhere can be
    ///   `Busy`.
    /// - Waiters in other processes are delayed for up to `keep`, plus the length of one body.
    /// - After Redis loses data, or a `force_release` from elsewhere, bodies may still start for up
    ///   to `keep`, with fences below the new holder's.
    ///
    /// The request that took the key from Redis decides how long it is kept, and is the one that a
    /// [`Holder`](crate::Holder) describes. Permits and requests with a
    /// [`max_hold`](Self::max_hold) never keep, and `lock_any` and `resume` always ask Redis.
    pub fn keep(mut self, keep: Duration) -> Self {
        self.own_keep = Some(keep);
        self
    }

    /// What [`run`](Self::run) does when the lock is lost. A bare [`Guard`](crate::Guard) cannot
    /// stop anything.
    pub fn on_lost(mut self, on_lost: OnLost) -> Self {
        self.run_options.on_lost = on_lost;
        self
    }

    /// Text that tells others who holds the keys, through [`Holder::label`](crate::Holder::label).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.options.label = Cow::Owned(label.into());
        self
    }

    /// Takes the keys, runs `body`, and releases them. This is what `#[locked]` does.
    ///
    /// The keys are free before the caller sees the body's value or its panic. `Ok` means that no
    /// loss is known, so the value is still returned if Redis does not answer the release.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let fence = locker.lock(["doc:7"]).run(async |held| held.fence("doc:7")).await?;
    /// assert!(fence.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Any error of [`Request`], in which case the body has not started. `Lost` if the lock is lost
    /// while the body runs, or the release finds a key gone, unless it has [`OnLost::Finish`]. The
    /// outcome is then unknown: the body may have done all, some or none of its work.
    ///
    /// # Cancel safety
    ///
    /// Drop it at any point. The body is dropped first, and then the release is queued. For a body
    /// that must finish, see [`spawn`](Self::spawn).
    pub async fn run<T>(mut self, body: impl AsyncFnOnce(Held) -> T) -> Result<T> {
        self.run_options.has_body = true;
        let run_options = self.run_options;
        run::to_the_end(self.await?, run_options, |held| body(held)).await
    }

    /// Like [`run`](Self::run), for a body that must finish even if its caller goes away, as a
    /// handler does when an HTTP client hangs up. This is what `on_cancel = finish` does.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let order = String::from("order:7");
    /// let receipt = locker.lock([&order]).spawn(async move |_held| format!("{order} is paid")).await?;
    /// # assert_eq!(receipt, "order:7 is paid"); Ok(()) }
    /// ```
    ///
    /// Unlike `tokio::spawn`, it does nothing until it is awaited.
    ///
    /// # Errors
    ///
    /// Those of `run`. [`on_lost`](Self::on_lost) applies with or without a caller.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped while it waits for its keys, the body never starts. If it is dropped later,
    /// the body moves to a task of its own on the caller's runtime, or outside tokio to a thread. It
    /// runs on there with its keys held, and its value is dropped.
    ///
    /// The body keeps its `tracing` span and its [`with_locker`](crate::with_locker), but no other
    /// task-local value, and it borrows nothing more from the bodies around its caller. A runtime that
    /// shuts down drops it, so await [`close`](crate::Locker::close) first, which waits for it.
    pub async fn spawn<F>(
        mut self,
        body: impl FnOnce(Held) -> F + Send + 'static,
    ) -> Result<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.run_options.has_body = true;
        let run_options = self.run_options;
        Finishing::new(run::to_the_end(self.await?, run_options, body), || true).await
    }
}
