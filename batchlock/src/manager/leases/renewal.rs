//! When the keys of one partition of a lease are renewed. Each partition is renewed by itself, so
//! that one which cannot be reached does not let the others expire under a running body.

use std::time::{Duration, Instant};

use crate::protocol::{Generation, Keys, safe_until};
use crate::support::round_down;

const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The longest step of a [`Schedule`]. The renewals of one step are sent in one burst, and a larger
/// burst would take more memory, which the allocator then keeps.
const MAX_STEP: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) struct Renewal {
    pub(super) keys: Keys,
    /// The keys are known to last for `ttl` from this time.
    sent: Instant,
    ttl: Duration,
    /// When the store last showed that it had the keys.
    pub(super) confirmed_in: Generation,
    phase: RenewalPhase,
    /// The latest renewal did not extend the keys.
    is_failing: bool,
}

#[derive(Clone, Copy)]
enum RenewalPhase {
    Due(Instant),
    InFlight {
        sent: Instant,
        ttl: Duration,
        /// Something has happened since it was sent that calls for another at once.
        is_overtaken: bool,
    },
    /// The keys already last until the cutoff, or have all been released.
    Needless,
}

/// What decides when a lease is renewed.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// Renewals are timed in steps from this instant, so that many come due together and share a
    /// call.
    pub(super) epoch: Instant,
    /// When the `max_hold` of the lease's taker is up.
    pub(super) cutoff: Option<Instant>,
}

impl Renewal {
    pub(super) fn new(
        keys: Keys,
        (sent, confirmed_in): (Instant, Generation),
        ttl: Duration,
        schedule: Schedule,
    ) -> Self {
        Self { keys, sent, ttl, confirmed_in, phase: schedule.after(sent, ttl), is_failing: false }
    }

    pub(super) fn expires(&self) -> Instant {
        self.sent + self.ttl
    }

    pub(super) fn ttl(&self) -> Duration {
        self.ttl
    }

    /// Records a new TTL, unless it ends sooner than the old one. The store never shortens a lease
    /// that can be joined, even if its longest user has left.
    pub(super) fn extend(&mut self, sent: Instant, ttl: Duration) {
        if safe_until(sent, ttl) >= safe_until(self.sent, self.ttl) {
            (self.sent, self.ttl) = (sent, ttl);
        }
    }

    /// Until when its keys are safe, or `None` if it has none left.
    pub(super) fn safe_until(&self) -> Option<Instant> {
        (!self.keys.is_empty()).then(|| safe_until(self.sent, self.ttl))
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        if let RenewalPhase::Due(at) = self.phase { Some(at) } else { None }
    }

    pub(super) fn start(&mut self, ttl: Duration, now: Instant) {
        self.phase = RenewalPhase::InFlight { sent: now, ttl, is_overtaken: false };
    }

    pub(super) fn stop(&mut self) {
        self.phase = RenewalPhase::Needless;
    }

    /// `confirmed_in` is `None` if the renewal did not extend the keys.
    pub(super) fn finish(
        &mut self,
        confirmed_in: Option<Generation>,
        now: Instant,
        schedule: Schedule,
    ) {
        let RenewalPhase::InFlight { sent, ttl, is_overtaken } = self.phase else {
            unreachable!("a renewal has exactly one result")
        };
        let was_failing = std::mem::replace(&mut self.is_failing, confirmed_in.is_none());
        self.phase = if let Some(generation) = confirmed_in {
            self.extend(sent, ttl);
            self.confirmed_in = generation;
            if is_overtaken { RenewalPhase::Due(now) } else { schedule.after(sent, ttl) }
        } else if was_failing {
            let pause = (ttl / 12).min(MAX_RETRY_PAUSE);
            RenewalPhase::Due(round_down(now + pause, schedule.epoch, pause))
        } else {
            RenewalPhase::Due(now)
        };
    }

    /// Makes it due by `at`, even if the keys need no more time.
    pub(super) fn set_due_by(&mut self, at: Instant) {
        self.phase = RenewalPhase::Due(self.due_at().map_or(at, |due| due.min(at)));
    }

    /// Makes it due now. A renewal that is failing keeps its own pace, or a store that drops every
    /// connection would be flooded.
    pub(super) fn hasten(&mut self, now: Instant) {
        match &mut self.phase {
            _ if self.is_failing => {}
            RenewalPhase::InFlight { is_overtaken, .. } => *is_overtaken = true,
            phase => *phase = RenewalPhase::Due(now),
        }
    }

    #[cfg(test)]
    pub(super) fn check(&self, cutoff: Option<Instant>, now: Instant) {
        let lasts = |until| cutoff.is_some_and(|cutoff| cutoff <= now.max(until));
        let is_renewed = !matches!(self.phase, RenewalPhase::Needless);
        assert!(is_renewed || self.safe_until().is_none_or(lasts), "its renewal stopped early");
    }
}

impl Schedule {
    fn after(self, sent: Instant, ttl: Duration) -> RenewalPhase {
        if self.cutoff.is_some_and(|cutoff| cutoff <= safe_until(sent, ttl)) {
            return RenewalPhase::Needless;
        }
        RenewalPhase::Due(round_down(sent + ttl / 3, self.epoch, (ttl / 12).min(MAX_STEP)))
    }
}
