//! When a refused waiter tries again without a wake-up.

use std::time::Duration;

use crate::manager::backoff::Backoff;
use crate::protocol::{Holder, Mode, NEAR_EXPIRY};
use crate::support::earliest;

/// The longest pause between polls. News of a holder that is older than this is also too old to
/// report.
pub(crate) const MAX_POLL_PAUSE: Duration = Duration::from_millis(400);

pub(crate) struct Retry {
    backoff: Backoff,
    rng: fastrand::Rng,
}

impl Retry {
    pub(crate) fn new(backoff: Backoff, seed: u64) -> Self {
        Self { backoff, rng: fastrand::Rng::with_seed(seed) }
    }

    /// The pause before the next attempt, or `None` if a wake-up or a heartbeat will prompt it.
    ///
    /// `holder` is the one that left the request no room, if any did. `is_listening` says whether
    /// the store's wake-ups are arriving, and `is_first` whether this locker heads the key's queue.
    pub(crate) fn pause(
        &mut self,
        holder: Option<&Holder>,
        is_listening: bool,
        is_first: bool,
        earlier_refusals: u32,
    ) -> Option<Duration> {
        let expiry = match holder {
            // A rate's time is already rounded up, and each further millisecond would be lost to its callers.
            Some(Holder { mode: Mode::Rate, ttl, .. }) => ttl.filter(|ttl| *ttl <= NEAR_EXPIRY),
            _ => Self::until_expiry(holder.and_then(|holder| holder.ttl)),
        };
        if is_listening && holder.is_none_or(|holder| holder.sends_wake_up) {
            return expiry.filter(|_| is_first);
        }
        earliest([expiry, Some(self.poll_pause(earlier_refusals))])
    }

    pub(crate) fn poll_pause(&mut self, earlier_refusals: u32) -> Duration {
        self.backoff.pause(earlier_refusals, &mut self.rng).min(MAX_POLL_PAUSE)
    }

    /// An expiry sends no wake-up, so it needs a timer if it may come before the next heartbeat.
    pub(crate) fn until_expiry(ttl: Option<Duration>) -> Option<Duration> {
        ttl.filter(|ttl| *ttl <= NEAR_EXPIRY).map(|ttl| ttl + Duration::from_millis(1))
    }
}
