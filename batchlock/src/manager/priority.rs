//! Gives each request its place in the queues. Requests are ordered by when they began, on the
//! store's clock, so that the waiters of all processes can be compared.

use std::time::Duration;

use super::request::LockRequest;
use crate::protocol::{Priority, RequestId};

/// A nested request holds other keys while it waits, so it counts as this much older than it is.
pub(super) const HEAD_START: Duration = Duration::from_secs(1);
/// A correction of the clock that is smaller than this never reorders one locker's own requests.
const SMALL_CORRECTION_MICROS: i64 = 1_000_000;

/// A waiter's place in this locker's queues: its priority, with its id to break a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueOrder {
    pub(crate) priority: Priority,
    pub(crate) id: RequestId,
}

#[derive(Default)]
pub(super) struct Priorities {
    last_start: i64,
}

impl QueueOrder {
    /// Less than the order of any waiter.
    pub(super) const MIN: Self = Self { priority: Priority(i64::MIN), id: RequestId(0) };

    /// The order with which a waiter that had a head start passes the queue. It is then behind only
    /// the older waiters that have done the same.
    pub(super) fn passing(self) -> Self {
        let start = self.priority.0 + HEAD_START.as_micros() as i64;
        Self { priority: Priority(start - Priority::PASSING_OFFSET), ..self }
    }
}

/// The priority of a nested request that begins at `now`, the store's time since 1970.
pub(super) fn of_nested(now: Duration) -> Priority {
    Priority(now.saturating_sub(HEAD_START).as_micros() as i64)
}

impl Priorities {
    /// The order of a request that begins at `now`, the store's time since 1970.
    pub(super) fn issue(
        &mut self,
        id: RequestId,
        request: &LockRequest,
        now: Duration,
    ) -> QueueOrder {
        if request.goes_first() {
            return QueueOrder { priority: Priority::FIRST, id };
        }
        let mut start = now.as_micros() as i64;
        if self.last_start - start < SMALL_CORRECTION_MICROS {
            start = start.max(self.last_start + 1);
        }
        self.last_start = start;
        let head_start = if request.has_head_start() { HEAD_START.as_micros() as i64 } else { 0 };
        QueueOrder { priority: Priority(start - head_start), id }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{MS, request};

    #[test]
    fn only_a_large_correction_of_the_clock_reorders_requests() {
        let (mut priorities, request) = (Priorities::default(), request("a", &[]));
        let mut issue = |ms| priorities.issue(RequestId(1), &request, ms * MS).priority.0;
        assert_eq!([9000, 8500, 501].map(&mut issue), [9_000_000, 9_000_001, 501_000]);
    }
}
