//! What follows an attempt: a grant, a wait, another attempt or a failure.

use std::ops::ControlFlow;
use std::time::Duration;

use super::purpose::{AfterRollback, Purpose};
use super::state::Manager;
use crate::manager::lock_table::{Blocker, StandingRefusal, Tokens};
use crate::manager::waiter::{LocalWaiter, Phase};
use crate::protocol::{Error, ErrorKind, Key, Mode, RequestId, Usage};
use crate::replication::{Conclusion, EndedAttempt, OpResult, Origin, Refusal};

/// The pause between a waiter's attempts during an outage. Others can claim its keys meanwhile.
const OUTAGE_PAUSE: Duration = Duration::from_millis(100);

impl Manager {
    pub(super) fn finish_attempt(&mut self, id: RequestId, result: OpResult) {
        let mut waiter = self.waiters.take(id);
        let Phase::Attempting(attempt, joined) = waiter.enter(Phase::Idle) else {
            unreachable!("each step of an attempt has exactly one result")
        };
        match self.store.advance(Purpose::Attempt(id), attempt, result, self.now) {
            ControlFlow::Continue(attempt) => {
                waiter.enter(Phase::Attempting(attempt, joined));
                self.park(waiter);
            }
            ControlFlow::Break(attempt) => self.conclude(waiter, attempt, joined),
        }
    }

    pub(super) fn conclude(
        &mut self,
        mut waiter: Box<LocalWaiter>,
        ended: EndedAttempt,
        joined: Tokens,
    ) {
        let attempt = &ended;
        match self.store.conclude(attempt, self.now) {
            Conclusion::Granted(leases)
                if joined.iter().all(|it| self.leases.loss(*it).is_none()) =>
            {
                self.narrow_to_picked(&mut waiter, &leases, attempt);
                for (token, sent, ttl) in attempt.extensions() {
                    let event = self.leases.extend(token, sent, ttl);
                    self.tend_lease(event);
                }
                self.grant(waiter, leases, joined, attempt.receipt());
            }
            Conclusion::Refused(refusal) => self.take_refusal(waiter, ended, refusal),
            Conclusion::Missing(key) if waiter.request.goes_first() => {
                self.roll_back_and_fail(waiter, attempt, Error::stale_ticket(&key));
            }
            Conclusion::Revoked(key) => {
                self.roll_back_and_fail(waiter, attempt, Error::revoked_ticket(&key));
            }
            setback => {
                self.roll_back(&mut waiter, attempt.rollback(&[]), AfterRollback::Nothing);
                self.take_setback(waiter, setback);
            }
        }
    }

    /// Continues after an attempt that was not refused, and yet had to be rolled back.
    fn take_setback(&mut self, mut waiter: Box<LocalWaiter>, setback: Conclusion) {
        let (now, timeout) = (self.now, self.store.response_timeout());
        match setback {
            Conclusion::Rejected(error) => self.abort(waiter, Some(error)),
            Conclusion::TimedOut(error) => self.wait_out(waiter, error),
            Conclusion::Undecided(key, error) => self.wait_for_a_decision(waiter, &key, error),
            Conclusion::Unconfirmed(error, _) if error.kind() == ErrorKind::Rejected => {
                self.abort(waiter, Some(error))
            }
            Conclusion::Unconfirmed(error, waited) => {
                match waiter.outage.note_untrusted(waited, now) < timeout {
                    true => self.park_for_recheck(waiter),
                    false => self.wait_out(waiter, error),
                }
            }
            Conclusion::TooLate(error) => {
                match waiter.outage.note_untrusted(Duration::ZERO, now) < timeout {
                    true => self.park_for_recheck(waiter),
                    false => self.abort(waiter, Some(error)),
                }
            }
            // A lease that it meant to use has been lost, so its next attempt asks for its own.
            _ => self.park_for_recheck(waiter),
        }
    }

    fn take_refusal(
        &mut self,
        mut waiter: Box<LocalWaiter>,
        attempt: EndedAttempt,
        refusal: Refusal,
    ) {
        let (now, wanted) = (self.now, waiter.request.modes.of(&refusal.key));
        if let Some(error) = Self::clash_in(&refusal, wanted) {
            return self.roll_back_and_fail(waiter, &attempt, error);
        }
        waiter.deadline.note_refusal(refusal.is_firm, now);
        let is_overdue = waiter.deadline.has_passed(now);
        let in_the_way = refusal.holder.as_ref().filter(|_| !wanted.is_compatible(refusal.usage));
        // Before it fails, a request that may pass the queue tries that, if no holder is in its
        // way.
        let must_pass = waiter.must_pass(now) && in_the_way.is_none();
        if waiter.staging.note_refusal(refusal.was_partly_granted, is_overdue) || must_pass {
            self.roll_back(&mut waiter, attempt.rollback(&[]), AfterRollback::TryAgain);
            waiter.enter(Phase::RollingBack);
            return self.park(waiter);
        }

        let will_wake = self.store.will_wake(&refusal);
        let pause =
            self.retry.pause(in_the_way, will_wake, refusal.is_first, waiter.reports.refusals());
        self.store.secure_row(&refusal, self.table.is_woken_by(&refusal.key, refusal.origin));
        let room_at =
            in_the_way.filter(|it| it.mode == Mode::Rate).and_then(|it| now.checked_add(it.ttl?));
        let Refusal { key, holder, usage, origin, .. } = refusal;
        let (priority, asked_at) = (waiter.order.priority, attempt.began());
        let standing = StandingRefusal {
            priority,
            wanted,
            holder,
            usage,
            asked_at,
            room_at,
            origin,
            outage: None,
        };
        self.table.refuse(&key, standing, pause.map(|pause| now + pause));
        self.report_blocked(&mut waiter, &key, Blocker::Store, true);
        if is_overdue {
            let busy = self.busy(&waiter, &key, Blocker::Store);
            return self.roll_back_and_fail(waiter, &attempt, busy);
        }
        self.roll_back_to_bid(&mut waiter, attempt);
        self.wait_for(waiter, &key);
    }

    fn roll_back_and_fail(
        &mut self,
        mut waiter: Box<LocalWaiter>,
        attempt: &EndedAttempt,
        error: Error,
    ) {
        self.roll_back(&mut waiter, attempt.rollback(&[]), AfterRollback::Fail(error));
        self.forget_waiter(&waiter);
    }

    /// The store has been useless for the response timeout. That fails a request, unless the
    /// request was waiting for a holder anyway, or waits for ever.
    pub(super) fn wait_out(&mut self, mut waiter: Box<LocalWaiter>, outage: Error) {
        if !waiter.outage.note_timeout(&waiter.deadline, self.store.response_timeout(), self.now) {
            return self.abort(waiter, Some(outage));
        }
        // A request that has met no holder waits for a key on the silent server, and asks for that
        // key first. Otherwise each attempt would hold its other keys for a whole response timeout.
        let key = match waiter.queueing.blocked_by() {
            Some(key) if waiter.outage.has_met_a_holder() => key.clone(),
            _ => {
                waiter.staging.note_setback();
                self.store.least_reachable(&waiter.request.keys).clone()
            }
        };
        self.pause(waiter, &key, (outage, Origin::ANY), OUTAGE_PAUSE);
    }

    /// The store has not refused the request, so it will send no wake-up, and the request must
    /// poll. A picker or a resume waits for no holder, but it does use its `wait` for this.
    fn wait_for_a_decision(&mut self, mut waiter: Box<LocalWaiter>, key: &Key, error: Error) {
        waiter
            .deadline
            .note_undecided(self.store.response_timeout().max(waiter.request.options.wait));
        if waiter.deadline.has_passed(self.now) {
            return self.abort(waiter, Some(error));
        }
        if !waiter.request.is_ordinary() {
            self.table.dequeue(waiter.order);
            waiter.enter(Phase::Paused(self.now + OUTAGE_PAUSE));
            return self.park(waiter);
        }
        let pause = self.retry.poll_pause(waiter.reports.refusals());
        self.report_blocked(&mut waiter, key, Blocker::Store, true);
        self.pause(waiter, key, (error, Origin::NONE), pause);
    }

    /// Records an outage as if it were a refusal of `key`, so that the key's other waiters wait
    /// too.
    fn pause(
        &mut self,
        waiter: Box<LocalWaiter>,
        key: &Key,
        (outage, origin): (Error, Origin),
        span: Duration,
    ) {
        let (priority, wanted) = (waiter.order.priority, waiter.request.modes.of(key));
        let (usage, asked_at, outage) = (Usage::Exclusive, self.now, Some(outage));
        let standing = StandingRefusal {
            priority,
            wanted,
            holder: None,
            usage,
            asked_at,
            room_at: None,
            origin,
            outage,
        };
        self.table.refuse(key, standing, Some(self.now + span));
        self.wait_for(waiter, key);
    }
}
