//! What follows an attempt: a grant, a wait, another attempt or a failure.

use std::ops::ControlFlow;
use std::time::Duration;

use super::Engine;
use super::waiting::Then;
use crate::engine::answer::Outcome;
use crate::engine::dispatch::{Failure, Sequence};
use crate::engine::lock_table::{Blocker, Refusal};
use crate::engine::request::RequestId;
use crate::engine::waiter::{Attempt, Conclusion, Objection, Phase, Waiter};
use crate::input::keys::Key;
use crate::store::{Members, Op, Usage, Verdict};
use crate::{Error, ErrorKind};

/// Between a waiter's attempts during an outage. Others can claim its keys meanwhile.
const OUTAGE_PAUSE: Duration = Duration::from_millis(100);

impl Engine {
    pub(super) fn finish_attempt(&mut self, id: RequestId, result: Result<Outcome, Failure>) {
        let mut waiter = self.waiters.take(id);
        let Phase::Attempting(mut attempt, pending) = waiter.enter(Phase::Idle) else {
            unreachable!("an attempt has exactly one result")
        };
        self.queues.unpin_rows(pending);
        match attempt.advance(result, self.dispatch.quorum()) {
            ControlFlow::Continue((write_back, voters)) => {
                self.ask(waiter, attempt, (write_back, Sequence::Together), voters);
            }
            ControlFlow::Break(Ok(outcome)) => self.conclude(waiter, &attempt, &outcome),
            ControlFlow::Break(Err(Failure { error, reached, is_timeout })) => {
                self.roll_back(&mut waiter, attempt.abort(reached), Then::Nothing);
                match is_timeout {
                    true => self.wait_out(waiter, error),
                    false => self.abort(waiter, Some(error)),
                }
            }
        }
    }

    fn conclude(&mut self, mut waiter: Box<Waiter>, attempt: &Attempt, outcome: &Outcome) {
        let (rollback, timeout) =
            (|| attempt.rollback(outcome, &[]), self.dispatch.response_timeout());
        match attempt.conclude(outcome, self.dispatch.quorum(), self.now) {
            Conclusion::Granted(taken)
                if attempt.joins().all(|it| self.leases.loss(it).is_none()) =>
            {
                if waiter.is_picking() {
                    let kept = taken.first().map(|taken| taken.keys.clone()).unwrap_or_default();
                    self.keep_picked(&mut waiter, kept, attempt, outcome);
                }
                for (token, sent, ttl) in attempt.extensions() {
                    let due = self.leases.extend(token, sent, ttl);
                    self.tend_lease(due);
                }
                self.grant(waiter, taken, attempt.joins(), &outcome.answers);
            }
            Conclusion::Missing(key) if waiter.is_resuming() => {
                self.roll_back(&mut waiter, rollback(), Then::Fail(Error::stale_ticket(key)));
                self.forget_waiter(&waiter);
            }
            // A lease that it was to use is lost, so it needs its own.
            Conclusion::Granted(_) | Conclusion::Missing(_) => {
                self.roll_back(&mut waiter, rollback(), Then::Nothing);
                self.park_for_recheck(waiter);
            }
            Conclusion::Unconfirmed(error, waited) => {
                self.roll_back(&mut waiter, rollback(), Then::Nothing);
                match waiter.note_untrusted(waited, self.now) < timeout {
                    _ if error.kind() == ErrorKind::Rejected => self.abort(waiter, Some(error)),
                    true => self.park_for_recheck(waiter),
                    false => self.wait_out(waiter, error),
                }
            }
            Conclusion::TooLate(error) => {
                self.roll_back(&mut waiter, rollback(), Then::Nothing);
                match waiter.note_untrusted(Duration::ZERO, self.now) < timeout {
                    true => self.park_for_recheck(waiter),
                    false => self.abort(waiter, Some(error)),
                }
            }
            Conclusion::Undecided(key, error) => {
                self.roll_back(&mut waiter, rollback(), Then::Nothing);
                self.wait_for_votes(waiter, key, error);
            }
            Conclusion::Refused(objection, refusal) => {
                let won_a_slot = self.dispatch.slots().is_split()
                    && outcome.answers.iter().any(|answer| answer.verdict == Verdict::Done);
                self.take_refusal(waiter, (objection, refusal), won_a_slot, rollback());
            }
        }
    }

    fn take_refusal(
        &mut self,
        mut waiter: Box<Waiter>,
        (Objection { key, occupant, is_first, by, is_firm, .. }, refusal): (Objection, Refusal),
        won_a_slot: bool,
        rollback: Vec<Op>,
    ) {
        waiter.note_firmness(is_firm, self.now);
        let is_overdue = waiter.is_overdue(self.now);
        let must_pass = is_overdue && waiter.may_pass() && occupant.is_none();
        if waiter.note_store_refusal(won_a_slot, self.now) || must_pass {
            self.roll_back(&mut waiter, rollback, Then::TryAgain);
            waiter.enter(Phase::RollingBack);
            return self.park(waiter);
        }
        let server = self.dispatch.slots().server(key);
        let blockers = if self.dispatch.quorum().needs_one_of(by) { by } else { Members::NONE };
        let pause = self.retry.pause((blockers, server), waiter.refusals(), occupant, is_first);
        // A wake-up that overtook the refusal may be having its row withdrawn. And a row on too few
        // members could be passed.
        if self.table.is_woken_by(key, by) || blockers.is_empty() {
            self.queues.repost(key);
        }
        self.table.refuse(key, refusal, pause.map(|pause| self.now + pause));
        self.report_refusal(&mut waiter, key, Blocker::Store, true);
        if is_overdue {
            let busy = self.busy(&waiter, key, Blocker::Store);
            self.roll_back(&mut waiter, rollback, Then::Fail(busy));
            return self.forget_waiter(&waiter);
        }
        self.roll_back(&mut waiter, rollback, Then::Nothing);
        waiter.wait_for(key, self.least_stay, self.now);
        self.park(waiter);
    }

    /// The store has been no use for the response timeout. That ends a request, unless it was
    /// waiting for a holder anyway.
    pub(super) fn wait_out(&mut self, mut waiter: Box<Waiter>, outage: Error) {
        match waiter.note_outage(self.dispatch.response_timeout(), self.now) {
            Some(key) => self.pause(waiter, &key, (outage, Members::ALL), OUTAGE_PAUSE),
            None => self.abort(waiter, Some(outage)),
        }
    }

    /// No member has refused it, so none will wake it.
    fn wait_for_votes(&mut self, mut waiter: Box<Waiter>, key: &Key, error: Error) {
        waiter.note_undecided(self.dispatch.response_timeout());
        if waiter.is_overdue(self.now) {
            return self.abort(waiter, Some(error));
        }
        let pause = self.retry.poll_pause(waiter.refusals());
        self.report_refusal(&mut waiter, key, Blocker::Store, true);
        self.pause(waiter, key, (error, Members::NONE), pause);
    }

    /// An outage stands in for a refusal of `key` by these members.
    fn pause(
        &mut self,
        mut waiter: Box<Waiter>,
        key: &Key,
        (outage, by): (Error, Members),
        span: Duration,
    ) {
        let (now, rank, way) = (self.now, waiter.ticket().rank, waiter.way(key));
        let (usage, outage) = (Usage::Exclusive, Some(outage));
        let refusal = Refusal { rank, way, holder: None, usage, asked_at: now, by, outage };
        self.table.refuse(key, refusal, Some(now + span));
        waiter.wait_for(key, self.least_stay, now);
        self.park(waiter);
    }
}
