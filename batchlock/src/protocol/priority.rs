//! The order of waiters.

use std::time::Duration;

/// A waiter's place in every queue, in any process. The lowest goes first.
///
/// It is normally the time at which the request began, in µs on the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Priority(pub(crate) i64);

impl Priority {
    /// Subtracting this from a start time gives a priority that is ahead of every start time. The
    /// result is still exact as a Lua number.
    pub(crate) const PASSING_OFFSET: i64 = 1 << 53;
    /// Ahead of every waiter.
    pub(crate) const FIRST: Self = Self(-Self::PASSING_OFFSET);
    /// Behind every waiter.
    pub(crate) const LAST: Self = Self(Self::PASSING_OFFSET);

    /// How long a waiter with this priority has waited, at `now` on the store's clock. The result
    /// is a second too long for a waiter that was given a head start.
    pub(crate) fn age(self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_micros(self.0.rem_euclid(Self::PASSING_OFFSET) as u64))
    }
}
