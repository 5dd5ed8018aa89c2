//! The engine itself, which routes each input through the parts.
//!
//! **Invariant.** Between inputs it is settled: no timer is due, no result is unread, and no waiter
//! could move.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::answer::{self, Answer, Answers};
use super::dispatch::{Dispatch, Failure, Patience, SentCall};
use super::holds::{Basis, Ended, Holds, Lost};
use super::leases::{Due, Leases, Loss, Taken};
use super::lock_table::{Blocker, LockTable, Refusal};
use super::output::{Output, Outputs};
use super::queues::Queues;
use super::request::{Request, RequestId};
use super::ticket::Tickets;
use super::timers::earliest;
use super::waiter::{Conclusion, Retry, Waiter, Waiters};
use crate::input::keys::{Key, Keys};
use crate::input::limits::MAX_SPAN;
use crate::store::record::Identity;
use crate::store::{Fault, Label, Op, Reply, Signal, Token};
use crate::{Backoff, Error, ErrorKind, Holder};

pub(crate) struct Settings {
    pub(crate) identity: Arc<Identity>,
    pub(crate) prefix: String,
    pub(crate) response_timeout: Duration,
    pub(crate) refresh: Duration,
    pub(crate) backoff: Backoff,
    /// A first guess at the server's time since 1970.
    pub(crate) server_time: Duration,
    pub(crate) seed: u64,
}

pub(crate) struct Engine {
    table: LockTable,
    waiters: Waiters,
    holds: Holds,
    leases: Leases,
    queues: Queues,
    dispatch: Dispatch<Purpose>,
    tickets: Tickets,
    retry: Retry,
    outputs: Outputs,
    now: Instant,
    is_closing: bool,
}

/// Why an operation was sent.
enum Purpose {
    Attempt(RequestId),
    /// The request fails with `error` only afterwards, so that it is never seen to hold keys.
    Rollback {
        id: RequestId,
        label: Label,
        error: Option<Error>,
    },
    Release {
        id: RequestId,
        label: Label,
        loss: Option<Error>,
    },
    Renewal(Token),
    /// Pending only so that closing waits for withdrawals.
    Rows,
    Admin(RequestId),
}

impl Engine {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            table: LockTable::default(),
            waiters: Waiters::default(),
            holds: Holds::default(),
            leases: Leases::new(settings.identity, now),
            queues: Queues::new(settings.refresh),
            dispatch: Dispatch::new(settings.response_timeout, settings.prefix),
            tickets: Tickets::new(now, settings.server_time),
            retry: Retry::new(settings.refresh, settings.backoff, settings.seed),
            outputs: Outputs::new(),
            now,
            is_closing: false,
        }
    }

    /// Brings the engine up to `now`. The inputs that follow happen at that time.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.settle();
    }

    pub(crate) fn request(&mut self, id: RequestId, request: Request) {
        let is_nested = !request.ancestors.is_empty();
        if self.is_closing && !is_nested {
            return self.outputs.push_back((id, Output::Failed(ErrorKind::Closed.into())));
        }
        let ticket = self.tickets.issue(id, is_nested, self.now);
        let waiter = Waiter::new(request, ticket, self.leases.new_token(), self.now);
        self.consider(waiter);
        self.settle();
    }

    /// Ends a request, whatever state it is in. Its holder may have seen a `loss` before we did.
    pub(crate) fn end(&mut self, id: RequestId, loss: Option<Error>) {
        if self.holds.contains(id) {
            loss.inspect(|error| self.lose_hold(id, error));
            self.release(id);
        } else if let Some(waiter) = self.waiters.try_take(id) {
            self.abort(waiter, None);
        }
        self.settle();
    }

    /// Runs operations that take no lock, in order with those that do.
    pub(crate) fn admin(&mut self, id: RequestId, ops: Vec<Op>, is_nested: bool) {
        if self.is_closing && !is_nested {
            return self.outputs.push_back((id, Output::AdminDone(Err(ErrorKind::Closed.into()))));
        }
        self.dispatch.submit(Purpose::Admin(id), ops, Patience::Since(self.now));
        self.settle();
    }

    /// From now on, only what is nested in a running body is served.
    pub(crate) fn close(&mut self) {
        self.is_closing = true;
        for id in self.waiters.outermost() {
            let waiter = self.waiters.take(id);
            self.abort(waiter, Some(ErrorKind::Closed.into()));
        }
        self.settle();
    }

    pub(crate) fn handle_reply(&mut self, sent: SentCall, reply: Result<Reply, Fault>) {
        match reply {
            Ok(reply) => {
                self.tickets.correct(reply.clock, sent.sent_at(), self.now);
                for (pending, answer) in self.dispatch.handle_reply(sent, reply) {
                    self.queues.note(&answer, self.now);
                    if let Some(loss) = self.leases.note(&answer) {
                        self.lose_lease(loss);
                    }
                    self.dispatch.record(pending, answer);
                }
            }
            Err(fault) => self.dispatch.handle_fault(sent, &fault, self.now),
        }
        self.settle();
    }

    pub(crate) fn handle_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Wake(key, rank) => {
                self.table.wake(&key);
                self.queues.note_wake(&key, rank, self.now);
            }
            Signal::Listening(is_listening) => {
                self.retry.set_listening(is_listening);
                // Wake-ups may have been missed just before either change.
                self.table.wake_all();
            }
            Signal::Disconnected => self.leases.renew_all(self.now),
        }
        self.settle();
    }

    pub(crate) fn poll_output(&mut self) -> Option<(RequestId, Output)> {
        self.outputs.pop_front()
    }

    /// Whether [`poll_calls`](Self::poll_calls) has anything to look at.
    pub(crate) fn has_calls(&self) -> bool {
        self.dispatch.has_calls() || self.table.has_touched() || self.queues.has_work()
    }

    /// The calls to send now. Each must come back through [`handle_reply`](Self::handle_reply).
    pub(crate) fn poll_calls(&mut self) -> Vec<SentCall> {
        while let Some((key, head)) = self.table.pop_touched() {
            self.queues.set_head(&key, head);
        }
        let rows = self.queues.poll_ops(self.now);
        if !rows.is_empty() {
            // First, since a row can share a call with an acquire of its key only from in front.
            self.dispatch.submit_first(Purpose::Rows, rows, Patience::Since(self.now));
        }
        self.dispatch.poll_calls(self.now)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let Self { table, waiters, holds, leases, queues, dispatch, .. } = self;
        let local = earliest([table.deadline(), waiters.deadline(), holds.deadline()]);
        earliest([local, leases.deadline(), queues.deadline(), dispatch.deadline()])
    }

    /// Whether it is closed, every request has ended, and every release is confirmed or timed out.
    pub(crate) fn is_finished(&self) -> bool {
        let is_unused = || self.waiters.is_empty() && self.holds.is_empty();
        self.is_closing && is_unused() && self.dispatch.is_idle() && !self.has_calls()
    }

    /// Losses go first, so that nothing is granted on the strength of a lease that has run out.
    fn settle(&mut self) {
        let now = self.now;
        self.queues.handle_timers(now);
        loop {
            if let Some(due) = self.leases.pop_due(now) {
                match due {
                    Due::Loss(loss) => self.lose_lease(loss),
                    Due::Renewal(token, op) => {
                        self.dispatch.submit(Purpose::Renewal(token), [op], Patience::OneCall);
                    }
                }
            } else if let Some((id, error)) = self.holds.overdue(now) {
                self.lose_hold(id, &error);
            } else if let Some((purpose, result)) = self.dispatch.poll_result(now) {
                self.route_result(purpose, result);
            } else if let Some(waiter) = self.waiters.take_due(now) {
                self.park_for_recheck(waiter);
            } else if let Some(id) = self.table.pop_ready(now) {
                let waiter = self.waiters.take(id);
                self.consider(waiter);
            } else {
                return;
            }
        }
    }

    fn route_result(&mut self, purpose: Purpose, result: Result<Answers, Failure>) {
        match purpose {
            // Its request may have ended while it was in flight.
            Purpose::Attempt(id) => match (self.waiters.try_take(id), result) {
                (Some(waiter), Ok(answers)) => self.conclude(waiter, &answers),
                (Some(waiter), Err(failure)) => self.fail_attempt(waiter, failure),
                (None, _) => {}
            },
            Purpose::Rollback { id, label, error } => {
                if let Err(Failure { error, .. }) = result {
                    self.outputs.push_back((id, Output::ReleaseFailed { label, error }));
                }
                self.outputs.extend(error.map(|error| (id, Output::Failed(error))));
            }
            Purpose::Release { id, label, loss } => {
                let result = match (loss, result) {
                    (None, Ok(answers)) => answer::check_release(&answers).inspect_err(|error| {
                        self.outputs.push_back((id, Output::Lost { label, error: error.clone() }));
                    }),
                    (Some(loss), Ok(_)) => Err(loss),
                    (loss, Err(Failure { error, .. })) => {
                        let reported = loss.unwrap_or_else(|| error.clone());
                        self.outputs.push_back((id, Output::ReleaseFailed { label, error }));
                        Err(reported)
                    }
                };
                self.outputs.push_back((id, Output::Released(result)));
            }
            Purpose::Renewal(token) => {
                let is_confirmed = result.is_ok_and(|all| all.iter().all(|it| it.is_replicated));
                let holds = self.leases.finish_renewal(token, is_confirmed, self.now);
                self.extend_holds(holds.into_iter().collect());
            }
            Purpose::Rows => {}
            Purpose::Admin(id) => {
                let result = result.map(Answers::into_vec).map_err(|failure| failure.error);
                self.outputs.push_back((id, Output::AdminDone(result)));
            }
        }
    }

    /// Lets a waiter make an attempt if nothing known blocks it, and otherwise wait or fail.
    fn consider(&mut self, mut waiter: Box<Waiter>) {
        if waiter.is_attempting() {
            return self.park(waiter);
        }
        if let Some(error) = self.holds.lost_ancestor(waiter.request()) {
            return self.abort(waiter, Some(error));
        }
        let (now, ticket, applicant) = (self.now, waiter.ticket(), waiter.applicant(self.now));
        let blocked = |key: &Key| self.table.blocker(key, &applicant).map(|by| (key.clone(), by));
        let Some((key, blocker)) = waiter.keys_to_check().find_map(blocked) else {
            return self.attempt(waiter);
        };
        // During an attempt nobody knows who has the key, so there is nothing to report yet.
        if !matches!(blocker, Blocker::Attempt(_)) {
            let is_new = waiter.is_news(&key, now);
            self.report_refusal(&mut waiter, &key, is_new);
            if waiter.is_overdue(now) {
                return self.abort(waiter, Some(Error::busy(&key, self.holder(&key))));
            }
        }
        waiter.wait_for(&key, now);
        let must_watch = waiter.has_report_due(now);
        self.park(waiter);
        if must_watch {
            self.table.watch(&key, ticket);
        }
    }

    /// Claims all the waiter's keys, and asks the store for those that it cannot borrow.
    fn attempt(&mut self, mut waiter: Box<Waiter>) {
        let id = waiter.id();
        let (fresh, borrowed) = self.table.claim(id, &waiter.request().keys, waiter.token());
        borrowed.into_iter().for_each(|token| self.leases.join(token, id));
        if fresh.is_empty() {
            return self.grant(waiter, None, &[]);
        }
        let (acquire, since) = waiter.begin_attempt(fresh, self.now);
        self.dispatch.submit(Purpose::Attempt(id), [acquire], Patience::Since(since));
        self.park(waiter);
    }

    fn conclude(&mut self, mut waiter: Box<Waiter>, answers: &[Answer]) {
        let attempt = waiter.take_attempt().expect("an attempt has exactly one result");
        match attempt.conclude(answers, self.now) {
            Conclusion::Granted(taken) => self.grant(waiter, Some(taken), answers),
            Conclusion::Refused { key, occupant, asked_at } => {
                let holder = occupant.map(|occupant| Holder::new(key.clone(), occupant));
                let refusal = Refusal { rank: waiter.ticket().rank, holder, asked_at };
                let retry_at = self.now + self.retry.pause(waiter.refusals(), occupant);
                self.table.refuse(key, refusal, retry_at);
                self.report_refusal(&mut waiter, key, true);
                if waiter.is_overdue(self.now) {
                    let busy = Error::busy(key, self.holder(key));
                    self.roll_back(&mut waiter, attempt.rollback(answers), Some(busy));
                    return self.table.dequeue(waiter.ticket());
                }
                self.roll_back(&mut waiter, attempt.rollback(answers), None);
                waiter.wait_for(key, self.now);
                self.park(waiter);
            }
            Conclusion::Untrusted(trouble) => {
                self.roll_back(&mut waiter, attempt.rollback(answers), None);
                waiter.note_trouble(trouble);
                self.park_for_recheck(waiter);
            }
        }
    }

    fn fail_attempt(&mut self, mut waiter: Box<Waiter>, Failure { error, is_timeout }: Failure) {
        if !is_timeout {
            return self.abort(waiter, Some(error));
        }
        self.withdraw(&mut waiter);
        self.outputs.push_back((waiter.id(), Output::Failed(waiter.trouble().unwrap_or(error))));
        for id in waiter.request().keys.iter().filter_map(|key| self.table.next_for(key)) {
            let mut next = self.waiters.take(id);
            next.share_silence(&waiter);
            self.waiters.park(next, self.now);
        }
    }

    /// Turns a waiter into a hold. It has `taken` no lease of its own if it only borrows.
    fn grant(&mut self, waiter: Box<Waiter>, taken: Option<Taken>, answers: &[Answer]) {
        self.table.dequeue(waiter.ticket());
        let (id, token, request) = (waiter.id(), waiter.token(), waiter.into_request());
        let cutoff = request.options.max_hold.map(|max_hold| self.now + max_hold.min(MAX_SPAN));
        let (keys, mut fences) = (request.keys.clone(), answer::fences(&request.keys, answers));
        let (leases, lenders) = self.table.grant(id, &keys, token, &mut fences);
        if let Some(taken) = taken {
            self.leases.open(id, taken, &request.options, cutoff);
        }
        leases.iter().for_each(|token| self.leases.grant(*token, id, cutoff));
        let basis = Basis { cutoff, leases, lenders };
        let (safe_until, loss) = self.holds.begin(id, request, basis, &self.leases);
        self.outputs.push_back((id, Output::Granted { keys, fences, safe_until }));
        loss.inspect(|error| self.lose_hold(id, error));
    }

    /// Ends a waiter without its keys. There is no error for a caller that has gone.
    fn abort(&mut self, mut waiter: Box<Waiter>, error: Option<Error>) {
        self.withdraw(&mut waiter);
        self.outputs.extend(error.map(|error| (waiter.id(), Output::Failed(error))));
    }

    fn withdraw(&mut self, waiter: &mut Waiter) {
        if let Some(attempt) = waiter.take_attempt() {
            self.roll_back(waiter, attempt.abort(), None);
        }
        self.table.dequeue(waiter.ticket());
    }

    /// Drops an attempt's claims, and sends the `releases` of what it took.
    fn roll_back(&mut self, waiter: &mut Waiter, releases: Vec<Op>, error: Option<Error>) {
        let (id, Request { keys, options, .. }) = (waiter.id(), waiter.request());
        let borrowed = self.unclaim(id, keys, Some(waiter.token()));
        let purpose = Purpose::Rollback { id, label: options.label.clone(), error };
        let patience = Patience::Persist(self.now, options.lease);
        if !releases.is_empty() {
            waiter.replace_token(self.leases.new_token());
        }
        self.dispatch.submit(purpose, borrowed.into_iter().chain(releases), patience);
    }

    /// Ends a hold, and frees the keys that nothing else in this process is using.
    fn release(&mut self, id: RequestId) {
        let Ended { keys, label, lease_length, loss, borrowers } = self.holds.end(id);
        let releases = self.unclaim(id, &keys, None);
        self.extend_holds(borrowers);
        let patience = Patience::Persist(self.now, lease_length);
        self.dispatch.submit(Purpose::Release { id, label, loss }, releases, patience);
    }

    /// Drops a request's claims, and returns releases for the leased keys that it leaves unused.
    /// The token of an attempt that was not granted has no lease.
    fn unclaim(&mut self, id: RequestId, keys: &Keys, ungranted: Option<Token>) -> Vec<Op> {
        let claims = self.table.unclaim(id, keys).into_iter();
        let leased = claims.filter(|(token, _)| Some(*token) != ungranted);
        leased.filter_map(|(token, unused)| self.leases.leave(token, id, unused)).collect()
    }

    fn lose_lease(&mut self, Loss { token, keys, holds, error }: Loss) {
        self.table.mark_lost(token, &keys);
        holds.into_iter().for_each(|id| self.lose_hold(id, &error));
    }

    fn lose_hold(&mut self, id: RequestId, error: &Error) {
        for Lost { id, keys, label } in self.holds.lose(id, error) {
            self.table.recheck_nested(&keys);
            self.outputs.push_back((id, Output::Lost { label, error: error.clone() }));
        }
    }

    fn extend_holds(&mut self, holds: BTreeSet<RequestId>) {
        for (id, safe_until) in self.holds.extend(holds, &self.leases) {
            self.outputs.push_back((id, Output::Extended { safe_until }));
        }
    }

    fn park(&mut self, waiter: Box<Waiter>) {
        match waiter.queues() {
            Some(keys) => self.table.enqueue(waiter.ticket(), &waiter.request().ancestors, keys),
            None => self.table.dequeue(waiter.ticket()),
        }
        self.waiters.park(waiter, self.now);
    }

    fn park_for_recheck(&mut self, waiter: Box<Waiter>) {
        let ticket = waiter.ticket();
        self.park(waiter);
        self.table.recheck(ticket);
    }

    fn report_refusal(&mut self, waiter: &mut Waiter, key: &Key, is_new: bool) {
        for report in waiter.note_refusal(is_new, self.now) {
            let blocked = Output::Blocked { key: key.clone(), holder: self.holder(key), report };
            self.outputs.push_back((waiter.id(), blocked));
        }
    }

    /// Who holds `key`, as far as this locker knows.
    fn holder(&self, key: &Key) -> Option<Holder> {
        match self.table.lease_on(key) {
            Some(token) => Some(self.leases.holder(token, key, self.now)),
            None => self.table.holder_elsewhere(key),
        }
    }
}

#[cfg(test)]
impl Engine {
    /// Checks each part's invariant, and that the parts agree.
    pub(super) fn check(&self) {
        self.leases.check(&self.table.check(), self.now);
        self.holds.check(&self.leases, self.now);
        self.waiters.check();
        self.queues.check(self.now);
        self.dispatch.check();
        assert!(self.deadline().is_none_or(|deadline| self.now < deadline), "a timer is due");
        let is_unused = self.waiters.is_empty() && self.holds.is_empty() && !self.has_calls();
        assert!(!is_unused || self.table.is_empty(), "the table has kept a key");
    }
}
