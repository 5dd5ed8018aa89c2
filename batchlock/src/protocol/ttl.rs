//! The arithmetic of TTLs.

use std::time::{Duration, Instant};

use super::error::Error;
use super::keys::Key;

/// When keys stop being safe to use, and why. An earlier expiry compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Expiry {
    pub(crate) at: Instant,
    /// Whether the cause is the lease running out. The other cause is a `max_hold`.
    is_of_the_lease: bool,
}

impl Expiry {
    pub(crate) fn of_the_lease(at: Instant) -> Self {
        Self { at, is_of_the_lease: true }
    }

    pub(crate) fn of_max_hold(at: Instant) -> Self {
        Self { at, is_of_the_lease: false }
    }

    /// The error for `keys` once this expiry has passed.
    pub(crate) fn loss(self, keys: &[Key]) -> Error {
        if self.is_of_the_lease { Error::unrenewed(keys) } else { Error::overheld(keys) }
    }
}

/// When to stop trusting keys that were given `ttl` by a call sent at `sent`. The margin allows for
/// a server clock that runs fast, and for TTLs that are rounded to milliseconds.
pub(crate) fn safe_until(sent: Instant, ttl: Duration) -> Instant {
    sent + ttl.saturating_sub(ttl / 20 + Duration::from_millis(2))
}

/// The TTL for a lease. It is cut short if need be, so that the keys expire soon after `max_hold`
/// is up.
pub(crate) fn ttl_for(lease: Duration, hold_left: Option<Duration>) -> Duration {
    let outlast = |left: Duration| left.saturating_add(left / 10 + Duration::from_millis(100));
    hold_left.map_or(lease, |left| lease.min(outlast(left)))
}

/// The longest duration that is used. It is beyond any real need, and adding it to a clock cannot
/// overflow.
pub(crate) const MAX_SPAN: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
