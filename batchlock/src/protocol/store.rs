//! The interface that every store implements.

use std::time::{Duration, Instant, SystemTime};

use futures_util::future::BoxFuture;
use tokio::sync::mpsc::UnboundedSender;

use super::call::{Call, Fault, Reply, Route};
use super::diagnosis::Diagnosis;
use super::error::{Error, Result};
use super::keys::Key;
use super::signal::Signal;

/// A place where locks are kept. Its only clock is its own, and it decides nothing about resending.
pub(crate) trait Store: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Runs a call as one atomic step. `now` is the locker's clock, for a store that has no other.
    fn call<'a>(
        &'a self,
        call: &'a Call,
        route: Route,
        now: Instant,
    ) -> BoxFuture<'a, Result<Reply, Fault>>;

    /// Finds up to `limit` keys that begin with `start`.
    fn scan<'a>(
        &'a self,
        start: &'a str,
        limit: usize,
        now: Instant,
    ) -> BoxFuture<'a, Result<Vec<Key>>>;

    /// Reports on the store's settings, and changes nothing.
    fn diagnose(&self) -> BoxFuture<'_, Result<Diagnosis>>;

    /// Connects once. It fails if the store cannot be found, or refuses this locker.
    fn reach(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// The length of the grace that follows a restart.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }

    /// Waits until the grace that is running has ended, if one is.
    fn wait_out_grace(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// Does the store's background work, which sends its [`Signal`]s. It never ends.
    fn maintain(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    /// A first estimate of the store's time since 1970, before any reply has given it.
    fn estimate_time(&self, _now: Instant) -> Duration {
        since_1970()
    }
}

/// What a store can do. The checks on a user's input read this.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Every future that the store returns is ready at once, and its wake-ups always arrive.
    pub(crate) is_in_process: bool,
    /// The features that the store lacks, each with the error message for a user who asks for it.
    pub(crate) lacks: &'static [(Feature, &'static str)],
    /// The longest lease that is safe, if there is a limit, and the words that introduce it.
    pub(crate) longest_lease: Option<(Duration, &'static str)>,
}

/// Something beyond exclusive locks, which a store may lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Feature {
    LockAny,
    Shares,
    Keep,
    Detach,
    TrySet,
}

/// A store's position among those of a locker. Most lockers have only one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StoreId(pub(crate) u8);

/// The channel on which one store sends its signals to a locker.
#[derive(Clone)]
pub(crate) struct SignalSender {
    pub(crate) store: StoreId,
    pub(crate) channel: UnboundedSender<(StoreId, Signal)>,
}

impl Capabilities {
    /// A store on the network that has every feature.
    pub(crate) const FULL: Self = Self { is_in_process: false, lacks: &[], longest_lease: None };

    /// Fails with `InvalidInput` if the store lacks `feature`.
    pub(crate) fn require(&self, feature: Feature) -> Result<()> {
        let lacked = self.lacks.iter().find(|(lacked, _)| *lacked == feature);
        lacked.map_or(Ok(()), |(_, message)| Err(Error::invalid(message)))
    }

    pub(crate) fn check_lease(&self, lease: Duration) -> Result<()> {
        match self.longest_lease {
            Some((longest, reason)) if lease > longest => Err(Error::invalid(format_args!(
                "the lease is {lease:?}, and {reason} {longest:?}; \
                 lower it, or raise Builder::lease on every locker"
            ))),
            _ => Ok(()),
        }
    }
}

impl StoreId {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

impl SignalSender {
    /// The signal is dropped if the locker has stopped.
    pub(crate) fn send(&self, signal: Signal) {
        let _ = self.channel.send((self.store, signal));
    }
}

/// This machine's time since 1970.
pub(crate) fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
