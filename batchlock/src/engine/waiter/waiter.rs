//! One waiting request: its phase, which queues it is in, and its deadlines.
//!
//! A batch is only in the queue of the key that blocked it, which leaves its other keys in use. One
//! that keeps being blocked joins all its queues, where nothing younger can pass it.

use std::time::{Duration, Instant};

use super::attempt::Attempt;
use crate::Error;
use crate::engine::lock_table::Applicant;
use crate::engine::output::Report;
use crate::engine::queues::REFRESH;
use crate::engine::request::{Request, RequestId};
use crate::engine::ticket::Ticket;
use crate::engine::timers::earliest;
use crate::engine::ttl::ttl_for;
use crate::input::keys::{Key, Keys};
use crate::input::limits::MAX_SPAN;
use crate::store::{Acquire, Action, Op, Token};

/// A batch joins all its queues after moving between them this often. Sooner idles keys that others
/// could use; never starves wide batches.
pub(super) const MOVES_BEFORE_ALL_QUEUES: u32 = 8;
pub(super) const LONG_WAIT: Duration = Duration::from_secs(5);

pub(in crate::engine) struct Waiter {
    request: Request,
    ticket: Ticket,
    /// Kept across refusals, so that a late copy of an attempt cannot lock its own request out.
    token: Token,
    attempt: Option<Attempt>,
    queued: Queued,
    /// The key that last blocked it.
    blocked_by: Option<Key>,
    moves: u32,
    refusals: u32,
    started: Instant,
    give_up_at: Instant,
    warn_at: Option<Instant>,
    /// Since when it has needed an answer from the store and had none.
    unanswered_since: Option<Instant>,
    /// Why its latest grant had to be rolled back.
    trouble: Option<Error>,
}

enum Queued {
    Nowhere,
    One(Keys),
    All { until: Instant },
}

impl Waiter {
    pub(in crate::engine) fn new(
        request: Request,
        ticket: Ticket,
        token: Token,
        now: Instant,
    ) -> Box<Self> {
        Box::new(Self {
            ticket,
            token,
            attempt: None,
            queued: Queued::Nowhere,
            blocked_by: None,
            moves: 0,
            refusals: 0,
            started: now,
            give_up_at: now + request.options.wait.min(MAX_SPAN),
            warn_at: Some(now + LONG_WAIT),
            unanswered_since: None,
            trouble: None,
            request,
        })
    }

    pub(in crate::engine) fn id(&self) -> RequestId {
        self.ticket.id
    }

    pub(in crate::engine) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(in crate::engine) fn token(&self) -> Token {
        self.token
    }

    pub(in crate::engine) fn request(&self) -> &Request {
        &self.request
    }

    pub(in crate::engine) fn into_request(self) -> Request {
        self.request
    }

    pub(in crate::engine) fn refusals(&self) -> u32 {
        self.refusals
    }

    pub(in crate::engine) fn is_attempting(&self) -> bool {
        self.attempt.is_some()
    }

    pub(in crate::engine) fn is_overdue(&self, now: Instant) -> bool {
        self.give_up_at <= now
    }

    /// Whether it has an answer or a warning to give as soon as it knows who has a key.
    pub(in crate::engine) fn has_report_due(&self, now: Instant) -> bool {
        self.is_overdue(now) || self.warn_at.is_some_and(|at| at <= now)
    }

    /// It fails as busy only on a refusal that is no older than itself.
    pub(in crate::engine) fn applicant(&self, now: Instant) -> Applicant<'_> {
        Applicant {
            ticket: self.ticket,
            ancestors: &self.request.ancestors,
            needs_refusal_since: self.is_overdue(now).then_some(self.started),
        }
    }

    /// Its keys, led by the one that last blocked it, so that it does not move without need.
    pub(in crate::engine) fn keys_to_check(&self) -> impl Iterator<Item = &Key> {
        self.blocked_by.iter().chain(self.request.keys.iter())
    }

    /// The keys in whose queues it belongs.
    pub(in crate::engine) fn queues(&self) -> Option<&Keys> {
        match &self.queued {
            Queued::Nowhere => None,
            Queued::One(key) => Some(key),
            Queued::All { .. } => Some(&self.request.keys),
        }
    }

    /// Whether being blocked by `key`, without asking the store, counts as another refusal.
    pub(in crate::engine) fn is_news(&self, key: &Key, now: Instant) -> bool {
        self.blocked_by.as_ref() != Some(key) || self.is_overdue(now)
    }

    /// Counts a refusal, if it `is_new`, and returns what to tell the caller.
    pub(in crate::engine) fn note_refusal(
        &mut self,
        is_new: bool,
        now: Instant,
    ) -> impl Iterator<Item = Report> + use<> {
        self.refusals = self.refusals.saturating_add(is_new.into());
        let refused = Report::Refused { attempt: self.refusals };
        let warning = self.warn_at.take_if(|at| *at <= now).map(|_| Report::LongWait);
        (is_new && self.request.is_verbose).then_some(refused).into_iter().chain(warning)
    }

    /// Goes on waiting in the queue of `key`, which blocks it, or in all its queues.
    pub(in crate::engine) fn wait_for(&mut self, key: &Key, now: Instant) {
        (self.unanswered_since, self.trouble) = (None, None);
        if self.blocked_by.replace(key.clone()).is_some_and(|left| left != *key) {
            self.moves += 1;
        }
        self.queued = match self.queued {
            Queued::All { .. } => return,
            _ if self.moves < MOVES_BEFORE_ALL_QUEUES => Queued::One([key.clone()].into()),
            _ => Queued::All { until: now + (now - self.started).max(REFRESH) },
        };
    }

    /// Leaving all its queues breaks cycles through holders that we cannot see, such as one that
    /// awaits a spawned task.
    pub(super) fn step_back_if_due(&mut self, now: Instant) {
        if matches!(self.queued, Queued::All { until } if until <= now) {
            (self.queued, self.moves) = (Queued::Nowhere, 0);
        }
    }

    /// Starts an attempt for the `fresh` keys, which it does not borrow. Returns the acquire, and
    /// the time from which the response timeout counts.
    pub(in crate::engine) fn begin_attempt(&mut self, fresh: Keys, now: Instant) -> (Op, Instant) {
        // An attempt uses up a turn in one queue. All queues are kept until it succeeds.
        if matches!(self.queued, Queued::One(_)) {
            self.queued = Queued::Nowhere;
        }
        let (options, token) = (&self.request.options, self.token);
        let (ttl, label) = (ttl_for(options.lease, options.max_hold), options.label.clone());
        let earlier = self.attempt.replace(Attempt::new(token, fresh.clone(), ttl, now));
        assert!(earlier.is_none(), "a waiter makes one attempt at a time");
        let (rank, enqueue) = (self.ticket.rank, !self.is_overdue(now));
        let action = Action::Acquire(Acquire { token, ttl, label, rank, enqueue });
        (Op { keys: fresh, action }, *self.unanswered_since.get_or_insert(now))
    }

    pub(in crate::engine) fn take_attempt(&mut self) -> Option<Attempt> {
        self.attempt.take()
    }

    /// A release may run again, late, so its token must never acquire again.
    pub(in crate::engine) fn replace_token(&mut self, token: Token) {
        self.token = token;
    }

    /// Its grant could not be trusted. It tries again until the response timeout.
    pub(in crate::engine) fn note_trouble(&mut self, trouble: Error) {
        self.trouble = Some(trouble);
    }

    pub(in crate::engine) fn trouble(&self) -> Option<Error> {
        self.trouble.clone()
    }

    /// It was next in a queue, waiting for the answer that `other` never got. So its own response
    /// timeout is already running.
    pub(in crate::engine) fn share_silence(&mut self, other: &Self) {
        self.unanswered_since = other.unanswered_since.max(Some(self.started));
    }

    /// When it must be looked at again. The end of an attempt is such a look.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let step_back_at = if let Queued::All { until } = self.queued { Some(until) } else { None };
        let is_ahead = |at: &Instant| now < *at && !self.is_attempting();
        earliest([
            step_back_at,
            Some(self.give_up_at).filter(is_ahead),
            self.warn_at.filter(is_ahead),
        ])
    }
}
