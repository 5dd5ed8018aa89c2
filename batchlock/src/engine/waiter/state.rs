//! One waiting request: its phase, which queues it is in, and its deadlines.
//!
//! A batch is only in the queue of the key that blocked it, which leaves its other keys in use. One
//! that keeps being blocked joins all its queues, where nothing younger can pass it.

use std::time::{Duration, Instant};

use super::attempt::Attempt;
use crate::engine::dispatch::{PendingId, Place, Sequence};
use crate::engine::lock_table::{Applicant, Asked};
use crate::engine::output::Report;
use crate::engine::request::{Goal, Request, RequestId};
use crate::engine::ticket::{HEAD_START, Ticket};
use crate::engine::timers::earliest;
use crate::engine::ttl::ttl_for;
use crate::input::keys::{self, Key, Keys};
use crate::input::limits::MAX_SPAN;
use crate::store::{Acquire, Action, Members, Op, Take, Token, Way};

/// A batch joins all its queues after moving between them this often. Sooner idles keys that others
/// could use; never starves wide batches.
pub(super) const MOVES_BEFORE_ALL_QUEUES: u32 = 8;
/// After this, a waiter is worth a row in the store and a search for a deadlock.
pub(super) const SLOW: Duration = Duration::from_secs(1);
pub(super) const LONG_WAIT: Duration = Duration::from_secs(5);
/// Long enough for rivals to give up on a silent member, and roll back.
const OVERTIME: Duration = Duration::from_millis(200);

pub(in crate::engine) struct Waiter {
    request: Request,
    ticket: Ticket,
    /// Kept across refusals, so that a late copy of an attempt cannot lock its own request out.
    token: Token,
    /// For a nested request that has not yet passed the queue: how long that may hold it back.
    patience: Option<Duration>,
    phase: Phase,
    queued: Queued,
    /// The key that last blocked it.
    blocked_by: Option<Key>,
    moves: u32,
    refusals: u32,
    started: Instant,
    give_up_at: Instant,
    /// It goes on until this, if that is later, while a quorum's members disagree.
    overtime: Option<Instant>,
    warn_at: Option<Instant>,
    /// Since when its grants have had to be rolled back.
    untrusted_since: Option<Instant>,
    /// It has waited for a holder, and so keeps its place through an outage.
    has_met_a_holder: bool,
    /// No silence before this counts against its next attempt.
    patient_since: Instant,
    was_refused_by_the_store: bool,
    /// Its last try won only some of its slots, and it goes once more.
    is_trying_in_order: bool,
}

pub(in crate::engine) enum Phase {
    Idle,
    /// It asks for any of its keys, and other requests have yet to decide on some of them.
    AwaitingTurn,
    AwaitingRoom(Place),
    Attempting(Attempt, PendingId),
    /// It goes on once the store has confirmed the rollback of its last attempt.
    RollingBack,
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
        let wait =
            if matches!(request.goal, Goal::All) { request.options.wait } else { Duration::ZERO };
        let patience = HEAD_START.min(wait / 2);
        Box::new(Self {
            ticket,
            token,
            patience: (!request.lenders().is_empty()).then_some(patience),
            phase: Phase::Idle,
            queued: Queued::Nowhere,
            blocked_by: None,
            moves: 0,
            refusals: 0,
            started: now,
            give_up_at: now + wait.min(MAX_SPAN),
            overtime: None,
            warn_at: Some(now + LONG_WAIT),
            untrusted_since: None,
            has_met_a_holder: false,
            patient_since: now,
            was_refused_by_the_store: false,
            is_trying_in_order: false,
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

    /// The TTL that it asks the store for.
    pub(in crate::engine) fn ttl(&self) -> Duration {
        ttl_for(self.request.options.lease, self.request.options.max_hold)
    }

    pub(in crate::engine) fn way(&self, key: &Key) -> Way {
        self.request.ways.of(key)
    }

    pub(in crate::engine) fn is_picking(&self) -> bool {
        matches!(self.request.goal, Goal::Any { .. })
    }

    pub(in crate::engine) fn is_resuming(&self) -> bool {
        matches!(self.request.goal, Goal::Resume(_))
    }

    /// Leaves a request for any of its keys with only these.
    pub(in crate::engine) fn narrow(&mut self, keys: Keys) {
        self.request.keys = keys;
    }

    pub(in crate::engine) fn refusals(&self) -> u32 {
        self.refusals
    }

    pub(in crate::engine) fn patient_since(&self) -> Instant {
        self.patient_since
    }

    pub(in crate::engine) fn phase(&self) -> &Phase {
        &self.phase
    }

    /// Returns the phase that it leaves.
    pub(in crate::engine) fn enter(&mut self, phase: Phase) -> Phase {
        std::mem::replace(&mut self.phase, phase)
    }

    /// Whether nothing can move it until the store has answered.
    pub(in crate::engine) fn awaits_the_store(&self) -> bool {
        matches!(self.phase, Phase::Attempting(..) | Phase::RollingBack)
    }

    pub(in crate::engine) fn blocked_by(&self) -> Option<&Key> {
        self.blocked_by.as_ref()
    }

    /// Where it stands among the attempts that wait for room. Polls go to the back, or there would
    /// never be room for anything else.
    pub(in crate::engine) fn place(&self, is_poll: bool, now: Instant) -> Place {
        let early = self.started.checked_sub(HEAD_START).filter(|_| self.request.is_nested());
        Place(if is_poll { now } else { early.unwrap_or(self.started) }, self.id())
    }

    pub(in crate::engine) fn may_pass(&self) -> bool {
        self.patience.is_some()
    }

    /// Takes the ticket that passes every waiter. It must be in no queue under its old one.
    pub(in crate::engine) fn pass(&mut self) {
        if self.patience.take().is_some() {
            self.ticket = self.ticket.passing();
        }
    }

    pub(in crate::engine) fn is_slow(&self, now: Instant) -> bool {
        self.started + SLOW <= now
    }

    pub(in crate::engine) fn is_overdue(&self, now: Instant) -> bool {
        self.ends_at() <= now
    }

    /// A refusal is `firm` if it is no mere race. Each of those who split the members gives back,
    /// and the oldest then wins, so even a try stays for that.
    pub(in crate::engine) fn note_firmness(&mut self, is_firm: bool, now: Instant) {
        if is_firm {
            self.overtime = self.overtime.map(|_| self.give_up_at);
        } else if self.give_up_at <= now {
            self.overtime.get_or_insert(now + OVERTIME);
        }
    }

    /// No member has refused it, yet too few have granted it. That is given as long as an outage is.
    pub(in crate::engine) fn note_undecided(&mut self, timeout: Duration) {
        self.overtime = self.overtime.max(Some(self.started + timeout));
    }

    /// Since when it has had an answer or a warning to give, as soon as it knows who has a key.
    pub(in crate::engine) fn report_due_since(&self, now: Instant) -> Option<Instant> {
        [Some(self.ends_at()), self.warn_at].into_iter().flatten().find(|at| *at <= now)
    }

    /// It fails as busy only on a refusal that is no older than itself.
    pub(in crate::engine) fn applicant(&self, now: Instant) -> Applicant<'_> {
        Applicant {
            ticket: self.ticket,
            request: &self.request,
            patience: self.patience,
            needs_refusal_since: self.is_overdue(now).then_some(self.started),
        }
    }

    /// Its keys, starting from the one that last blocked it. So it does not move without need, and a
    /// large batch does not look again at all the keys that have been freed before that one.
    pub(in crate::engine) fn keys_to_check(&self) -> impl Iterator<Item = &Key> {
        let keys = &self.request.keys;
        let start =
            self.blocked_by.as_ref().map_or(0, |last| keys.partition_point(|key| key < last));
        keys[start..].iter().chain(&keys[..start])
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
    /// It stays in all of them for as long as it has waited so far, and for `least_stay`.
    pub(in crate::engine) fn wait_for(&mut self, key: &Key, least_stay: Duration, now: Instant) {
        self.untrusted_since = None;
        if self.blocked_by.replace(key.clone()).is_some_and(|left| left != *key) {
            self.moves += 1;
        }
        self.queued = match self.queued {
            Queued::All { .. } => return,
            _ if self.moves < MOVES_BEFORE_ALL_QUEUES => Queued::One([key.clone()].into()),
            _ => Queued::All { until: now + (now - self.started).max(least_stay) },
        };
    }

    /// Leaving all its queues breaks cycles through holders that we cannot see, such as one that
    /// awaits a spawned task.
    pub(super) fn step_back_if_due(&mut self, now: Instant) {
        if matches!(self.queued, Queued::All { until } if until <= now) {
            (self.queued, self.moves) = (Queued::Nowhere, 0);
        }
    }

    /// Plans an attempt for the keys that only the store can give. That uses up its turn in one
    /// queue, unless it `stays_queued`. All its queues are kept until it succeeds.
    pub(in crate::engine) fn plan_attempt(
        &mut self,
        Asked { keys, shares, kept, .. }: Asked,
        stays_queued: bool,
        now: Instant,
    ) -> (Attempt, (Op, Sequence)) {
        assert!(matches!(self.phase, Phase::Idle), "a waiter makes one attempt at a time");
        if matches!(self.queued, Queued::One(_)) && !stays_queued {
            self.queued = Queued::Nowhere;
        }
        let (keys, take, rank) = match &self.request.goal {
            Goal::All => (keys, Take::All(shares), self.ticket.rank),
            Goal::Resume(owner) => (keys, Take::From(owner.clone()), self.ticket.rank),
            Goal::Any { order, at_most } => {
                let candidates = keys::filter(order, |key| keys.binary_search(key).is_ok());
                (candidates, Take::Any(*at_most), Ticket::LAST_RANK)
            }
        };
        let (token, ttl, label) = (self.token, self.ttl(), self.request.options.label.clone());
        let sequence = match &self.blocked_by {
            _ if self.is_trying_in_order => Sequence::InSlotOrder,
            Some(key) if self.was_refused_by_the_store => Sequence::StartingWith(key.clone()),
            _ if self.is_overdue(now) => Sequence::LowestFirst,
            _ => Sequence::Together,
        };
        let enqueue = !self.is_overdue(now);
        let acquire = Acquire { token, ttl, label, rank, enqueue, take, members: Members::ALL };
        let attempt = Attempt::new(keys.clone(), kept, &acquire, now);
        (attempt, (Op { keys, action: Action::Acquire(acquire) }, sequence))
    }

    /// Notes a refusal by the store. Returns whether it earns one more go before `Busy`, because it
    /// may have lost only a race in which nobody won every slot.
    pub(in crate::engine) fn note_store_refusal(&mut self, won_a_slot: bool, now: Instant) -> bool {
        self.was_refused_by_the_store = true;
        won_a_slot && self.is_overdue(now) && !std::mem::replace(&mut self.is_trying_in_order, true)
    }

    /// A release may run again, late, so its token must never acquire again.
    pub(in crate::engine) fn replace_token(&mut self, token: Token) {
        self.token = token;
    }

    /// Its grant could not be trusted, after it had `waited` for replicas. Returns for how long
    /// none will have been, if the next goes the same way.
    pub(in crate::engine) fn note_untrusted(&mut self, waited: Duration, now: Instant) -> Duration {
        now + waited - *self.untrusted_since.get_or_insert(now - waited)
    }

    pub(in crate::engine) fn note_holder(&mut self) {
        self.has_met_a_holder = true;
    }

    /// Its store has been no use for a `timeout`. Returns the key that it goes on waiting for, if
    /// it does. Its next attempt has another `timeout`, or until its wait ends.
    pub(in crate::engine) fn note_outage(
        &mut self,
        timeout: Duration,
        now: Instant,
    ) -> Option<Key> {
        let latest = self.ends_at().checked_sub(timeout).unwrap_or(self.started);
        self.patient_since = now.min(latest).max(self.started);
        self.blocked_by.clone().filter(|_| self.has_met_a_holder && !self.is_overdue(now))
    }

    /// When it must be looked at again. The end of an attempt is such a look.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        let step_back_at = if let Queued::All { until } = self.queued { Some(until) } else { None };
        let is_ahead = |at: &Instant| now < *at && !self.awaits_the_store();
        earliest([
            step_back_at,
            Some(self.ends_at()).filter(is_ahead),
            Some(self.started + SLOW).filter(is_ahead),
            self.warn_at.filter(is_ahead),
        ])
    }

    fn ends_at(&self) -> Instant {
        self.overtime.map_or(self.give_up_at, |until| until.max(self.give_up_at))
    }
}
