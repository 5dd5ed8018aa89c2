//! One request that is waiting for its keys. Each of its policies has a file of its own.

use std::time::{Duration, Instant};

use super::deadline::Deadline;
use super::outage::OutageTolerance;
use super::queueing::Queueing;
use super::reports::Reports;
use crate::manager::lock_table::{Applicant, Tokens};
use crate::manager::priority::{self, HEAD_START, QueueOrder};
use crate::manager::request::LockRequest;
use crate::protocol::{Acquire, KeyMap, Keys, Op, Priority, RequestId, Share, Token};
use crate::replication::{Attempt, Bid};
use crate::support::earliest;
use crate::transport::{BacklogPlace, Sequence, Staging};

/// A request that has waited this long is *slow*. It is then shown in the store's queue.
const SLOW: Duration = Duration::from_secs(1);

pub(crate) struct LocalWaiter {
    pub(crate) request: LockRequest,
    pub(crate) order: QueueOrder,
    /// It stays the same across refusals, so that a late copy of an attempt cannot lock out its own
    /// request. It is replaced once it has been released.
    pub(crate) token: Token,
    /// How long other waiters alone may hold it back before it passes them. It is `None` if the
    /// request has no head start, or has already passed.
    patience: Option<Duration>,
    phase: Phase,
    /// The bid that its latest attempt has left, and when to give up on hearing of it.
    pub(crate) bid: Option<(Bid, Instant)>,
    pub(crate) deadline: Deadline,
    pub(crate) queueing: Queueing,
    pub(crate) outage: OutageTolerance,
    pub(crate) reports: Reports,
    pub(crate) staging: Staging,
}

pub(crate) enum Phase {
    Idle,
    /// It is a picker, and other attempts have yet to decide on some of its candidates.
    BehindPickers,
    /// It is a request that joins no queue, and it asks the undecided store again at this time.
    Paused(Instant),
    /// It is in a backlog, because the store is too busy for another attempt.
    AwaitingRoom(BacklogPlace),
    /// Its attempt is in flight, and will also use these existing leases if it is granted.
    Attempting(Attempt, Tokens),
    /// It tries again once the store has confirmed the rollback of its last attempt.
    RollingBack,
}

impl LocalWaiter {
    pub(crate) fn new(
        request: LockRequest,
        order: QueueOrder,
        token: Token,
        now: Instant,
    ) -> Box<Self> {
        Box::new(Self {
            order,
            token,
            patience: request.has_head_start().then(|| HEAD_START.min(request.wait() / 2)),
            phase: Phase::Idle,
            bid: None,
            deadline: Deadline::new(request.wait(), now),
            queueing: Queueing::default(),
            outage: OutageTolerance::new(now),
            reports: Reports::new(request.is_verbose, now),
            staging: Staging::default(),
            request,
        })
    }

    pub(crate) fn id(&self) -> RequestId {
        self.order.id
    }

    pub(crate) fn phase(&self) -> &Phase {
        &self.phase
    }

    /// Returns the phase that it leaves.
    pub(crate) fn enter(&mut self, phase: Phase) -> Phase {
        std::mem::replace(&mut self.phase, phase)
    }

    /// Whether nothing can move it until the store has answered.
    pub(crate) fn awaits_the_store(&self) -> bool {
        matches!(self.phase, Phase::Attempting(..) | Phase::RollingBack)
    }

    /// Its place among the attempts that wait for room. One that `goes_last` is placed as if it
    /// were new.
    pub(crate) fn backlog_place(&self, goes_last: bool, now: Instant) -> BacklogPlace {
        let started = self.deadline.started();
        let early = started.checked_sub(HEAD_START).filter(|_| self.request.is_nested());
        BacklogPlace(if goes_last { now } else { early.unwrap_or(started) }, self.id())
    }

    /// Whether its time is up, and it passes other waiters before it fails. One that wants a rate does
    /// not, or nested tries could take all of that rate from its waiters.
    pub(crate) fn must_pass(&self, now: Instant) -> bool {
        self.patience.is_some() && self.deadline.has_passed(now) && !self.request.modes.has_rates()
    }

    /// Takes the order that passes other waiters, if it may. Returns the order that it had.
    pub(crate) fn pass(&mut self) -> Option<QueueOrder> {
        let old = self.patience.take().map(|_| self.order)?;
        self.order = old.passing();
        Some(old)
    }

    /// The priority that a nested waiter had before it passed any other.
    pub(crate) fn first_priority(&self) -> Priority {
        let QueueOrder { priority, .. } = self.order;
        match self.patience {
            Some(_) => priority,
            None => priority::of_nested(Duration::from_micros(
                (priority.0 + Priority::PASSING_OFFSET) as u64,
            )),
        }
    }

    pub(crate) fn is_slow(&self, now: Instant) -> bool {
        self.deadline.started() + SLOW <= now
    }

    /// Since when its `Busy` error or its long-wait warning has been due. Both must name the key's
    /// holder, so they are delayed until that is known.
    pub(crate) fn report_due_since(&self, now: Instant) -> Option<Instant> {
        [Some(self.deadline.at()), self.reports.warn_at()]
            .into_iter()
            .flatten()
            .find(|at| *at <= now)
    }

    pub(crate) fn applicant(&self, now: Instant) -> Applicant<'_> {
        // A request must not fail as busy because of a refusal that is older than itself.
        let needs_refusal_since = self.deadline.has_passed(now).then_some(self.deadline.started());
        Applicant {
            order: self.order,
            request: &self.request,
            patience: self.patience,
            needs_refusal_since,
        }
    }

    /// The acquire for the keys that only the store can grant, and the sequence in which to ask.
    pub(crate) fn acquire(
        &self,
        keys: Keys,
        shares: KeyMap<Share>,
        now: Instant,
    ) -> (Op<Acquire>, Sequence) {
        assert!(matches!(self.phase, Phase::Idle), "a waiter makes one attempt at a time");
        let is_last = self.deadline.has_passed(now);
        let op = self.request.acquire(keys, shares, (self.token, self.order.priority), is_last);
        (op, self.staging.sequence(self.queueing.blocked_by(), is_last))
    }

    /// When it must next be looked at. One that awaits the store is looked at when that answers.
    pub(super) fn next_timer(&self, now: Instant) -> Option<Instant> {
        let is_ahead = |at: &Instant| now < *at && !self.awaits_the_store();
        earliest([
            if let Phase::Paused(until) = self.phase { Some(until) } else { None },
            self.queueing.all_queues_until(),
            self.bid.as_ref().map(|(_, until)| *until),
            Some(self.deadline.at()).filter(is_ahead),
            Some(self.deadline.started() + SLOW).filter(is_ahead),
            self.reports.warn_at().filter(is_ahead),
        ])
    }
}
