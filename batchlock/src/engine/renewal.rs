//! Keeps leases alive, and notices when one has ended.

use std::time::{Duration, Instant};

use super::grant::RAN_OUT;
use super::hold::TAKEN_AWAY;
use super::outbox::{Outcome, Parcel, Sender};
use super::timers::{Timer, earliest};
use super::{Engine, Id};
use crate::store::{Action, Op};
use crate::{Error, Result};

const MAX_RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Renewal {
    due: Option<Instant>,
    round: Option<Box<Round>>,
    /// The latest round did not extend the lease.
    failing: bool,
}

/// One renewal in flight. On a cluster it is several calls.
struct Round {
    began: Instant,
    ttl: Duration,
    unanswered_keys: usize,
    confirmed: bool,
}

/// When to stop trusting keys given `ttl` by a call that was sent at `sent`. The margin covers a
/// server clock that runs fast, and TTLs rounded to milliseconds.
pub(super) fn safe_until(sent: Instant, ttl: Duration) -> Instant {
    sent + ttl.saturating_sub(ttl / 20 + Duration::from_millis(2))
}

/// A lease, cut short so that the keys expire soon after `max_hold` is up.
pub(super) fn ttl_for(lease: Duration, hold_left: Option<Duration>) -> Duration {
    let outlast = |left: Duration| left.saturating_add(left / 10 + Duration::from_millis(100));
    hold_left.map_or(lease, |left| lease.min(outlast(left)))
}

/// Rounds down to a whole number of steps, so that holds come due together and share calls.
fn align(at: Instant, epoch: Instant, step: Duration) -> Instant {
    at - Duration::from_nanos(((at - epoch).as_nanos() % step.as_nanos()) as u64)
}

impl Engine {
    pub(super) fn schedule_renewal(&mut self, id: Id) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let (sent, ttl) = (hold.lease.sent, hold.lease.ttl);
        let lasts_to_cutoff = hold.cutoff.is_some_and(|cutoff| cutoff <= safe_until(sent, ttl));
        hold.renewal.due =
            (!lasts_to_cutoff).then(|| align(sent + ttl / 3, self.started, ttl / 12));
        self.arm_hold(id);
    }

    /// Checks every hold now. Those that are failing keep their own pace, or a server that drops
    /// each connection would be hammered.
    pub(super) fn renew_all(&mut self) {
        let steady = self
            .holds
            .iter_mut()
            .filter(|(_, hold)| hold.renewal.round.is_none() && !hold.renewal.failing);
        for (id, hold) in steady {
            hold.renewal.due = Some(self.now);
            self.timers.set(Timer::Hold(*id), &mut hold.timer, Some(self.now));
        }
    }

    fn arm_hold(&mut self, id: Id) {
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let at = earliest([hold.renewal.due, hold.limit().filter(|_| hold.loss.is_none())]);
        self.timers.set(Timer::Hold(id), &mut hold.timer, at);
    }

    pub(super) fn on_hold_timer(&mut self, id: Id) {
        let now = self.now;
        let Some(hold) = self.holds.get_mut(&id) else { return };
        hold.timer = None;
        // A lost hold is still renewed: the keys it has left stay held until its body stops.
        let is_due = hold.renewal.due.take_if(|due| *due <= now).is_some();
        if is_due && !hold.lease.keys.is_empty() && hold.cutoff.is_none_or(|cutoff| now < cutoff) {
            let ttl = ttl_for(hold.terms.lease, hold.cutoff.map(|cutoff| cutoff - now));
            let keys = hold.lease.keys.clone();
            hold.renewal.round = Some(Box::new(Round {
                began: now,
                ttl,
                unanswered_keys: keys.len(),
                confirmed: true,
            }));
            let op = Op { keys, action: Action::Renew { token: hold.lease.token, ttl } };
            self.outbox.push(Parcel::new(op, Sender::Hold(id), now));
        }
        if hold.loss.is_none() && hold.limit().is_some_and(|limit| limit <= now) {
            let error = hold.grant.loss(RAN_OUT);
            self.lose(id, &error);
        }
        self.arm_hold(id);
    }

    pub(super) fn on_renew_reply(&mut self, id: Id, key_count: usize, result: Result<Outcome>) {
        let Some(hold) = self.holds.get(&id) else { return };
        // A key released while its renewal was in flight is missing, but not lost.
        let mut missing = result.iter().flat_map(Outcome::missing_keys);
        if let Some(key) = missing.find(|key| hold.lease.keys.binary_search(key).is_ok()) {
            self.lose(id, &Error::lost(key, TAKEN_AWAY));
        }
        let Some(hold) = self.holds.get_mut(&id) else { return };
        let Some(round) = &mut hold.renewal.round else { return };
        round.confirmed &= result.as_ref().is_ok_and(|outcome| outcome.answer.replicated);
        round.unanswered_keys -= key_count;
        let Some(round) = hold.renewal.round.take_if(|round| round.unanswered_keys == 0) else {
            return;
        };
        let was_failing = std::mem::replace(&mut hold.renewal.failing, !round.confirmed);
        if round.confirmed {
            (hold.lease.sent, hold.lease.ttl) = (round.began, round.ttl);
            self.publish_deadlines(id);
            self.schedule_renewal(id);
        } else {
            let pause = (round.ttl / 12).min(MAX_RETRY_PAUSE);
            hold.renewal.due = Some(if was_failing {
                align(self.now + pause, self.started, pause)
            } else {
                self.now
            });
            self.arm_hold(id);
        }
    }
}
