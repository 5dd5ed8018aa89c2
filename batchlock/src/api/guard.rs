use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::held::Held;
use super::hold_timer::HoldTimer;
use super::input::{limits, ticket};
use super::shared_locker::SharedLocker;
use crate::driver::{Grant, Handle, Holding};
use crate::manager::{Ancestors, Disposal};
use crate::protocol::{ErrorKind, Feature, Issuer, Label, RequestId, Result};
use crate::support::Function;

/// Holds a batch of keys, and keeps them renewed, until it is released or dropped.
///
/// Dropping it queues the release without waiting for Redis, from any thread, and the locker's next
/// request sees the keys free.
///
/// Prefer `#[locked]` or [`Request::run`](crate::Request::run) where they fit, for two reasons:
///
/// - A guard cannot stop your code when the lock is lost. Watch [`lost`](Self::lost) yourself.
/// - A locked function called while you hold a guard waits for that guard's keys like anyone else,
///   which means that it waits for its own caller. Call it through [`lend`](Self::lend).
#[must_use = "the keys are released as soon as the guard is dropped"]
pub struct Guard {
    held: Held,
    hold_timer: Option<Arc<HoldTimer>>,
    locker: Arc<SharedLocker>,
    handle: Handle,
    outer_guards: Ancestors,
    is_ended: bool,
}

impl Guard {
    pub(crate) fn new(
        locker: Arc<SharedLocker>,
        handle: Handle,
        grant: Arc<Grant>,
        function: Function,
    ) -> Self {
        grant.count_while_held(Holding::new(locker.engine.stats(), function));
        let held = Held::new(grant, &locker);
        let outer_guards = Ancestors::default();
        Self { held, hold_timer: None, locker, handle, outer_guards, is_ended: false }
    }

    pub(crate) fn start_timing(&mut self, label: Label, function: Function) {
        self.hold_timer = HoldTimer::begin(&self.held, label, function);
    }

    /// See [`Held::keys`].
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> + Clone + fmt::Debug {
        self.held.keys()
    }

    /// See [`Held::fence`].
    pub fn fence(&self, key: impl AsRef<str>) -> Option<u64> {
        self.held.fence(key)
    }

    /// See [`Held::fences`].
    pub fn fences(&self) -> impl ExactSizeIterator<Item = (&str, u64)> + Clone + fmt::Debug {
        self.held.fences()
    }

    /// See [`Held::fence_token`].
    pub fn fence_token(&self) -> String {
        self.held.fence_token()
    }

    /// See [`Held::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.held.is_lost()
    }

    /// See [`Held::lost`].
    pub async fn lost(&self) {
        self.held.lost().await;
    }

    /// A view of the batch that can be cloned and sent elsewhere.
    pub fn held(&self) -> Held {
        self.held.clone()
    }

    /// Releases the keys, and waits for Redis to confirm it. A key that a nested request has
    /// borrowed stays held until that request ends.
    ///
    /// # Errors
    ///
    /// `Lost` if the lock was lost at any time. `Unavailable` or `Rejected` if the release was not
    /// confirmed; the keys are then free within one lease.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the release still happens.
    pub async fn release(self) -> Result<()> {
        self.end(Disposal::Release).await.map(drop)
    }

    /// Makes one guard for each key, in order of key, without asking Redis.
    ///
    /// Each key is freed when its own guard ends, and each guard [lends](Self::lend) only its own.
    /// The keys are still lost together, and count as one request in [`Stats`](crate::Stats). A
    /// [`Held`] that was taken before the split ends, as on release.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// for job in locker.lock_any(["job:1", "job:2", "job:3"], 2).await?.split() {
    ///     println!("working on {:?}", job.keys());
    ///     job.release().await?;
    /// }
    /// # Ok(()) }
    /// ```
    #[must_use = "each key is released as soon as its guard is dropped"]
    pub fn split(mut self) -> Vec<Self> {
        if self.held.grant.keys.is_empty() {
            return Vec::new();
        }
        self.is_ended = true;
        let guard = |grant| Self {
            held: Held::new(grant, &self.locker),
            hold_timer: self.hold_timer.clone(),
            locker: self.locker.clone(),
            handle: self.handle,
            outer_guards: Ancestors::default(),
            is_ended: false,
        };
        self.held.grant.split().into_iter().map(guard).collect()
    }

    /// Ends the guard, and leaves its keys locked for `ttl`, with no renewal. Returns a ticket,
    /// with which any process can [`resume`](crate::Request::resume) them, once.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let (seats, minutes) = (["seat:7", "seat:8"], std::time::Duration::from_secs(300));
    /// let ticket = locker.lock(seats).await?.detach(minutes).await?;
    /// assert!(locker.try_lock(seats).await.is_err());
    ///
    /// // The customer's next HTTP request, on any instance.
    /// locker.lock(seats).resume(&ticket).run(async |_| println!("paid")).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// [Shared](crate::Request::shared) keys stay shared, so seats that are held can keep a writer out
    /// of their venue. Other readers of such a key come and go as before.
    ///
    /// The ticket is URL-safe text of about 80 characters, and 8 more for each further primary of a
    /// cluster that has its keys. It cannot be guessed, but anyone who can read Redis can work it out.
    /// It is lost if Redis restarts or fails over.
    ///
    /// # Errors
    ///
    /// After any of these the keys have been released, as by [`release`](Self::release).
    ///
    /// - `InvalidInput`: a `ttl` under 1 ms, a permit, an exclusive key that is borrowed or lent, or a
    ///   [quorum](crate::Builder::connect_quorum).
    /// - `Lost`: the lock was lost at any time.
    /// - `Unavailable` or `Rejected`: Redis did not confirm it.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped after its first poll, the keys may stay locked for `ttl`, as they
    /// do when a ticket is never used.
    pub async fn detach(self, ttl: Duration) -> Result<String> {
        let checked = self.locker.capabilities.require(Feature::Detach);
        match checked.and(limits::check_span("ttl", ttl)).and_then(|()| ticket::new_token()) {
            Ok(token) => {
                let owner = self.locker.identity.owner(token);
                let grant = self.held.grant.clone();
                let issuer = self.end(Disposal::Detach(token, ttl)).await?;
                Ok(ticket::write(&owner, &grant.keys, &grant.modes, &issuer.unwrap_or_default()))
            }
            Err(error) => {
                let _ = self.release().await;
                Err(error)
            }
        }
    }

    /// Makes this guard also [lend](Self::lend) whatever `outer` lends, for as long as that is held.
    ///
    /// This is not public API. It is for the Python package, which tracks its own nesting, and so needs only
    /// one `lend` for a chain of any length. A later call replaces an earlier one, and an `outer` of another
    /// locker lends nothing. The guards from `split` start with no outer guard.
    #[doc(hidden)]
    pub fn nest_in(&mut self, outer: &Self) {
        self.outer_guards = match Arc::ptr_eq(&self.locker, &outer.locker) {
            true => outer.outer_guards.clone().with(outer.handle.id, outer.held.grant.part()),
            false => Ancestors::default(),
        };
    }

    /// Renews the keys if their release would not reach the store, so that any loss is still found.
    pub(crate) async fn verify(&self) {
        let _ = self.locker.engine.verify(self.handle).receive().await;
    }

    pub(crate) fn locker(&self) -> &SharedLocker {
        &self.locker
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.held.check()
    }

    pub(crate) fn request(&self) -> RequestId {
        self.handle.id
    }

    pub(crate) fn outer_guards(&self) -> &Ancestors {
        &self.outer_guards
    }

    pub(crate) fn grant(&self) -> &Arc<Grant> {
        &self.held.grant
    }

    async fn end(mut self, disposal: Disposal) -> Result<Option<Issuer>> {
        let (still_held, part) = (self.check(), self.held.grant.part());
        self.stop_holding();
        let disposal = if still_held.is_ok() { disposal } else { Disposal::Release };
        let released = self.locker.engine.release(self.handle, part, disposal).receive().await;
        let result = still_held.and(released);
        if let (Some(hold_timer), Err(error)) = (&self.hold_timer, &result)
            && error.kind() == ErrorKind::Lost
        {
            hold_timer.note_loss();
        }
        result
    }

    fn stop_holding(&mut self) {
        self.is_ended = true;
        self.held.grant.end();
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if !self.is_ended {
            if let Some(hold_timer) = self.hold_timer.as_ref().filter(|_| self.is_lost()) {
                hold_timer.note_loss();
            }
            self.stop_holding();
            self.locker.engine.release_in_background(self.handle, self.held.grant.part());
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.held).finish()
    }
}
