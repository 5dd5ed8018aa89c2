//! How long a waiter puts up with a store that gives no usable answer.

use std::time::{Duration, Instant};

use super::deadline::Deadline;

pub(crate) struct OutageTolerance {
    /// Silence before this time does not count towards the timeout of the waiter's next attempt.
    patient_since: Instant,
    /// A request that has had to wait for a holder keeps its place through an outage.
    has_met_a_holder: bool,
    /// Since when every grant has had to be rolled back, because it was late or not replicated.
    untrusted_since: Option<Instant>,
}

impl OutageTolerance {
    pub(super) fn new(now: Instant) -> Self {
        Self { patient_since: now, has_met_a_holder: false, untrusted_since: None }
    }

    pub(crate) fn patient_since(&self) -> Instant {
        self.patient_since
    }

    pub(crate) fn has_met_a_holder(&self) -> bool {
        self.has_met_a_holder
    }

    pub(crate) fn note_holder(&mut self) {
        self.has_met_a_holder = true;
    }

    /// Records a grant that could not be trusted, after the request had `waited` for replicas.
    /// Returns how long the trouble will have lasted if the next attempt goes the same way.
    pub(crate) fn note_untrusted(&mut self, waited: Duration, now: Instant) -> Duration {
        now + waited - *self.untrusted_since.get_or_insert(now - waited)
    }

    /// The waiter is blocked by something else, which ends a run of untrusted grants.
    pub(crate) fn forget_untrusted(&mut self) {
        self.untrusted_since = None;
    }

    /// The store has been useless for a whole `timeout`. Returns whether the request goes on
    /// waiting. Its next attempt then gets another `timeout`, or as much as its `deadline` leaves.
    pub(crate) fn note_timeout(
        &mut self,
        deadline: &Deadline,
        timeout: Duration,
        now: Instant,
    ) -> bool {
        let latest = deadline.at().checked_sub(timeout).unwrap_or(deadline.started());
        self.patient_since = now.min(latest).max(deadline.started());
        (self.has_met_a_holder || deadline.is_endless()) && !deadline.has_passed(now)
    }
}
