//! The arithmetic of TTLs.

use std::time::{Duration, Instant};

/// When to stop trusting keys given `ttl` by a call that was sent at `sent`. The margin covers a
/// server clock that runs fast, and TTLs rounded to milliseconds.
pub(super) fn safe_until(sent: Instant, ttl: Duration) -> Instant {
    sent + ttl.saturating_sub(ttl / 20 + Duration::from_millis(2))
}

/// A lease's length, cut short so that the keys expire soon after `max_hold` is up.
pub(super) fn ttl_for(lease: Duration, hold_left: Option<Duration>) -> Duration {
    let outlast = |left: Duration| left.saturating_add(left / 10 + Duration::from_millis(100));
    hold_left.map_or(lease, |left| lease.min(outlast(left)))
}
