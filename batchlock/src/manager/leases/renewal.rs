//! The keys of a lease that are on one server, and when they are renewed. Each server's are renewed
//! by themselves, so one that is silent does not let the others' expire under a body.

use std::time::{Duration, Instant};

use crate::protocol::{Keys, safe_until};

const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) struct Renewal {
    pub(super) keys: Keys,
    /// They are known to last for `ttl` from `sent`.
    sent: Instant,
    ttl: Duration,
    phase: RenewalPhase,
    /// The latest try did not extend them.
    is_failing: bool,
}

#[derive(Clone, Copy)]
enum RenewalPhase {
    Due(Instant),
    InFlight {
        sent: Instant,
        ttl: Duration,
    },
    /// The keys last until the cutoff, or have all been released.
    Needless,
}

/// What times a lease's renewals.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    /// Renewals are timed in steps from this, so that they come due together and share calls.
    pub(super) epoch: Instant,
    /// When its taker's `max_hold` is up.
    pub(super) cutoff: Option<Instant>,
}

impl Renewal {
    pub(super) fn new(keys: Keys, sent: Instant, ttl: Duration, schedule: Schedule) -> Self {
        Self { keys, sent, ttl, phase: schedule.after(sent, ttl), is_failing: false }
    }

    pub(super) fn expires(&self) -> Instant {
        self.sent + self.ttl
    }

    pub(super) fn ttl(&self) -> Duration {
        self.ttl
    }

    /// A shared lease gets shorter when a reader leaves, but its row never does.
    pub(super) fn extend(&mut self, sent: Instant, ttl: Duration) {
        if safe_until(sent, ttl) >= safe_until(self.sent, self.ttl) {
            (self.sent, self.ttl) = (sent, ttl);
        }
    }

    /// `None` if it has no keys left.
    pub(super) fn safe_until(&self) -> Option<Instant> {
        (!self.keys.is_empty()).then(|| safe_until(self.sent, self.ttl))
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        if let RenewalPhase::Due(at) = self.phase { Some(at) } else { None }
    }

    pub(super) fn start(&mut self, ttl: Duration, now: Instant) {
        self.phase = RenewalPhase::InFlight { sent: now, ttl };
    }

    pub(super) fn stop(&mut self) {
        self.phase = RenewalPhase::Needless;
    }

    pub(super) fn finish(&mut self, is_confirmed: bool, now: Instant, schedule: Schedule) {
        let RenewalPhase::InFlight { sent, ttl } = self.phase else {
            unreachable!("a renewal has exactly one result")
        };
        let was_failing = std::mem::replace(&mut self.is_failing, !is_confirmed);
        self.phase = if is_confirmed {
            self.extend(sent, ttl);
            schedule.after(sent, ttl)
        } else if was_failing {
            let pause = (ttl / 12).min(MAX_RETRY_PAUSE);
            RenewalPhase::Due(schedule.align(now + pause, pause))
        } else {
            RenewalPhase::Due(now)
        };
    }

    /// Has it sent by `at`, even if the keys need no more time.
    pub(super) fn set_due_by(&mut self, at: Instant) {
        self.phase = RenewalPhase::Due(self.due_at().map_or(at, |due| due.min(at)));
    }

    /// One that is failing keeps its own pace, or a server that drops each connection would be
    /// hammered.
    pub(super) fn hasten(&mut self, now: Instant) {
        if !self.is_failing && !matches!(self.phase, RenewalPhase::InFlight { .. }) {
            self.phase = RenewalPhase::Due(now);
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
        RenewalPhase::Due(self.align(sent + ttl / 3, ttl / 12))
    }

    /// Rounds down to a whole number of steps.
    fn align(self, at: Instant, step: Duration) -> Instant {
        at - Duration::from_nanos(((at - self.epoch).as_nanos() % step.as_nanos()) as u64)
    }
}
