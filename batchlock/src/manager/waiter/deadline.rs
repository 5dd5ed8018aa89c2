//! When a waiter gives up.

use std::time::{Duration, Instant};

use crate::protocol::MAX_SPAN;

/// The extra time given after a race that nobody won. It lets the rivals time out and roll back.
const OVERTIME: Duration = Duration::from_millis(200);

pub(crate) struct Deadline {
    started: Instant,
    wait_ends: Instant,
    /// While the store's answer is unclear, the waiter goes on until this time if that is later.
    overtime: Option<Instant>,
}

impl Deadline {
    pub(super) fn new(wait: Duration, now: Instant) -> Self {
        Self { started: now, wait_ends: now + wait.min(MAX_SPAN), overtime: None }
    }

    pub(crate) fn started(&self) -> Instant {
        self.started
    }

    pub(super) fn at(&self) -> Instant {
        self.overtime.map_or(self.wait_ends, |until| until.max(self.wait_ends))
    }

    /// Whether the request waits for ever.
    pub(super) fn is_endless(&self) -> bool {
        self.wait_ends == self.started + MAX_SPAN
    }

    pub(crate) fn has_passed(&self, now: Instant) -> bool {
        self.at() <= now
    }

    /// A firm refusal ends any overtime. One that is not firm may come from a race in which every
    /// rival rolls back and the oldest then wins, so even a request with no wait stays for that.
    pub(crate) fn note_refusal(&mut self, is_firm: bool, now: Instant) {
        if is_firm {
            self.overtime = self.overtime.map(|_| self.wait_ends);
        } else if self.wait_ends <= now {
            self.overtime.get_or_insert(now + OVERTIME);
        }
    }

    /// The store has neither granted nor refused the batch. As in an outage, the request gets at
    /// least the response `timeout`.
    pub(crate) fn note_undecided(&mut self, timeout: Duration) {
        self.overtime = self.overtime.max(Some(self.started + timeout.min(MAX_SPAN)));
    }
}
