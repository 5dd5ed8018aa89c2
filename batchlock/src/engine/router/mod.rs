//! The engine itself, which routes each input through the parts.
//!
//! **Invariant.** Between inputs it is settled: no timer is due, no result is unread, and no waiter
//! could move.

mod blocking;
mod concluding;
mod detaching;
mod explaining;
mod holding;
mod keeping;
mod picking;
mod purpose;
#[cfg(test)]
mod tests;
mod verifying;
mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::purpose::Purpose;
use self::waiting::Room;
use super::deadlocks::Deadlocks;
use super::dispatch::{Dispatch, Patience, SentCall};
use super::holds::{Holds, Overdue};
use super::leases::Leases;
use super::lock_table::LockTable;
use super::output::{Output, Outputs};
use super::pickers::Pickers;
use super::queues::{Queues, REPOST};
use super::request::{Ending, Executor, Goal, Request, RequestId};
use super::slots::Slots;
use super::ticket::{Ticket, Tickets};
use super::timers::earliest;
use super::waiter::{Retry, Waiter, Waiters};
use crate::input::limits::MAX_SPAN;
use crate::store::record::Identity;
use crate::store::{Action, Admin, Fault, Member, Op, Quorum, Reply, Signal};
use crate::{Backoff, ErrorKind};

/// A holder that outlasts this is likely to be a loop that nobody has told to stop.
const SLOW_CLOSE: Duration = Duration::from_secs(5);

pub(crate) struct Settings {
    pub(crate) identity: Arc<Identity>,
    pub(crate) prefix: String,
    pub(crate) quorum: Quorum,
    pub(crate) response_timeout: Duration,
    pub(crate) window: usize,
    pub(crate) beat: Duration,
    /// The least time that a batch stays in all its queues.
    pub(crate) least_stay: Duration,
    pub(crate) backoff: Backoff,
    /// A first guess at the server's time since 1970.
    pub(crate) server_time: Duration,
    pub(crate) seed: u64,
}

pub(crate) struct Engine {
    table: LockTable,
    waiters: Waiters,
    pickers: Pickers,
    /// The blocking request that each executor stands still for.
    blocked_executors: HashMap<Executor, RequestId>,
    holds: Holds,
    leases: Leases,
    queues: Queues,
    dispatch: Dispatch<Purpose>,
    deadlocks: Deadlocks,
    tickets: Tickets,
    retry: Retry,
    outputs: Outputs,
    least_stay: Duration,
    now: Instant,
    is_closing: bool,
    warn_of_slow_close_at: Option<Instant>,
}

impl Engine {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        Self {
            table: LockTable::default(),
            waiters: Waiters::default(),
            pickers: Pickers::default(),
            blocked_executors: HashMap::default(),
            holds: Holds::default(),
            leases: Leases::new(settings.identity, now),
            queues: Queues::new(settings.beat),
            dispatch: Dispatch::new(
                settings.quorum,
                &Slots::new(settings.prefix),
                settings.window,
                settings.response_timeout,
            ),
            deadlocks: Deadlocks::default(),
            tickets: Tickets::new(now, settings.server_time),
            retry: Retry::new(settings.backoff, settings.seed),
            outputs: Outputs::new(),
            least_stay: settings.least_stay,
            now,
            is_closing: false,
            warn_of_slow_close_at: None,
        }
    }

    /// Brings the engine up to `now`. The inputs that follow happen at that time.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.settle();
    }

    pub(crate) fn request(&mut self, id: RequestId, request: Request) {
        if self.is_closing && !request.is_nested() {
            return self.outputs.push_back((id, Output::Failed(ErrorKind::Closed.into())));
        }
        let error = self.reentry(&request).or_else(|| self.table.misuse(&request));
        if let Some(error) = error.or_else(|| self.begin_blocking(id, &request)) {
            return self.outputs.push_back((id, Output::Failed(error)));
        }
        let ticket = match request.goal {
            Goal::Resume(_) => Ticket::foremost(id),
            _ => self.tickets.issue(id, !request.lenders().is_empty(), self.now),
        };
        let token = self.leases.new_token(request.ways.len());
        self.consider(Waiter::new(request, ticket, token, self.now), Room::Unknown);
        self.settle();
    }

    /// Ends a request, whatever state it is in, or one guard of it. Returns whether it is over.
    pub(crate) fn end(&mut self, id: RequestId, ending: Ending) -> bool {
        if self.holds.contains(id) {
            self.end_guard(id, ending);
        } else if let Some(waiter) = self.waiters.try_take(id) {
            self.abort(waiter, None);
        }
        self.settle();
        !self.holds.contains(id)
    }

    /// Runs operations that take no lock, in order with those that do.
    pub(crate) fn admin(&mut self, id: RequestId, ops: Vec<Op>, is_nested: bool) {
        if self.is_closing && !is_nested {
            return self.outputs.push_back((id, Output::AdminDone(Err(ErrorKind::Closed.into()))));
        }
        let marks = ops.iter().filter(|op| matches!(op.action, Action::Admin(Admin::Mark { .. })));
        marks.for_each(|op| self.stop_keeping(&op.keys));
        // Between a row's withdrawal and its attempt, these would let other lockers pass a waiter.
        self.post_rows();
        // An eviction should also reach a member that the majority does not wait for. Questions
        // would only pile up there.
        let patience =
            match ops.iter().any(|op| matches!(op.action, Action::Admin(Admin::Evict(_)))) {
                true => Patience::Persist(self.now, self.dispatch.response_timeout()),
                false => Patience::Since(self.now),
            };
        self.dispatch.submit(Purpose::Admin(id), ops, patience, self.now);
        self.dispatch.fix_order(self.now);
        self.settle();
    }

    /// From now on, only what is nested in a running body is served.
    pub(crate) fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.warn_of_slow_close_at = Some(self.now + SLOW_CLOSE);
        }
        for id in self.waiters.outermost() {
            let waiter = self.waiters.take(id);
            self.abort(waiter, Some(ErrorKind::Closed.into()));
        }
        while let Some(keys) = self.table.pop_overkept(self.now + MAX_SPAN) {
            self.stop_keeping(&keys);
        }
        self.settle();
    }

    pub(crate) fn handle_reply(&mut self, sent: SentCall, reply: Result<Reply, Fault>) {
        let now = self.now;
        match reply {
            Ok(reply) => {
                // A call that left before the map of slots came may have gone to any primary.
                let is_routed = sent.route().slot.is_some() == self.dispatch.slots().is_split();
                if let Some(clock) = reply.clock.filter(|_| is_routed) {
                    let server = (sent.route().member, sent.server());
                    self.tickets.correct(server, clock, sent.sent_at(), now);
                }
                for (pending, answer) in self.dispatch.handle_reply(sent, reply, now) {
                    match self.dispatch.is_outrun(pending) {
                        true => self.queues.note_outrun(&answer),
                        false => self.queues.note(&answer, self.dispatch.slots(), now),
                    }
                    self.note_sightings(&answer);
                    for due in self.leases.note(&answer, now) {
                        self.tend_lease(due);
                    }
                    let posted = answer.posted_row().map(|(key, _)| key.clone());
                    self.dispatch.record(pending, answer, now);
                    if let Some(key) = posted.filter(|_| self.dispatch.is_pending(pending)) {
                        self.queues.pin_row(key, pending);
                    }
                }
            }
            Err(fault) => {
                if matches!(fault, Fault::Unanswered(_)) {
                    self.queues.note_unanswered(sent.call(), now);
                }
                self.dispatch.handle_fault(sent, &fault, now);
            }
        }
        self.settle();
    }

    pub(crate) fn handle_signal(&mut self, member: Member, signal: Signal) {
        let (slots, now) = (self.dispatch.slots(), self.now);
        match signal {
            Signal::Wake(key, rank) => {
                self.table.wake(&key, member);
                self.queues.note_wake(&key, rank);
            }
            // Wake-ups may have been missed just before either change.
            Signal::Listening(server, is_listening) => {
                if self.retry.set_listening(member, server, is_listening) {
                    self.table.wake_all(member, |key| slots.server(key) == server);
                }
            }
            Signal::Disconnected(server) => {
                self.leases.renew_all(server, slots, now);
                self.queues.note_disconnected(server, slots, now);
            }
            Signal::Owners(owners) => {
                self.tickets
                    .retain_servers(|server| owners.get(usize::from(server.0)) == Some(&server));
                self.dispatch.set_owners(owners, now);
            }
            Signal::Clock { server, micros, round_trip } => {
                let sent = now.checked_sub(round_trip).unwrap_or(now);
                self.tickets.correct((member, server), micros, sent, now);
            }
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
        self.post_rows();
        let calls = self.dispatch.poll_calls(self.now);
        // What was dropped unsent may have made room.
        self.settle();
        calls
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let Self { table, waiters, holds, leases, queues, dispatch, .. } = self;
        let local = earliest([table.deadline(), waiters.deadline(), holds.deadline()]);
        let remote = earliest([leases.deadline(), queues.deadline(), dispatch.deadline()]);
        earliest([local, remote, self.warn_of_slow_close_at, self.lingers_until()])
    }

    /// Whether it is closed, every request has ended, and every release is confirmed or timed out.
    pub(crate) fn is_finished(&self) -> bool {
        let is_unused = || self.waiters.is_empty() && self.holds.is_empty();
        let is_done = || self.dispatch.is_idle() && self.lingers_until().is_none();
        self.is_closing && is_unused() && is_done() && !self.has_calls()
    }

    fn lingers_until(&self) -> Option<Instant> {
        self.is_closing.then(|| self.dispatch.stragglers_until())?.filter(|until| self.now < *until)
    }

    /// Each goes before the acquires that are still staged, to share a call with that of its key.
    fn post_rows(&mut self) {
        while let Some((key, head)) = self.table.pop_touched() {
            self.queues.set_head(&key, head);
        }
        let (now, rows) = (self.now, self.queues.poll_ops(self.dispatch.slots(), self.now));
        if !rows.is_empty() {
            self.dispatch.submit(Purpose::Rows, rows, Patience::Persist(now, REPOST), now);
        }
    }

    /// Losses go first, so that nothing is granted on the strength of a lease that has run out, or
    /// has been kept for too long.
    fn settle(&mut self) {
        let now = self.now;
        loop {
            if let Some(due) = self.leases.pop_due(self.dispatch.slots(), now) {
                self.tend_lease(due);
            } else if let Some(overdue) = self.holds.pop_overdue(now) {
                match overdue {
                    Overdue::Cutoff(id, error) => self.lose_hold(id, &error),
                    Overdue::Stripped(all) => {
                        all.into_iter().for_each(|(id, keys)| self.strip(id, keys))
                    }
                }
            } else if let Some(keys) = self.table.pop_overkept(now) {
                self.stop_keeping(&keys);
            } else if let Some((purpose, result)) = self.dispatch.poll_result(now) {
                self.route_result(purpose, result);
            } else if let Some((id, safe_until)) = self.holds.pop_extended(&self.leases) {
                self.outputs.push_back((id, Output::Extended { safe_until }));
            } else if let Some((id, result)) = self.dispatch.poll_admitted(now) {
                self.admit(id, result);
            } else if let Some(waiter) = self.waiters.take_due(now) {
                self.park_for_recheck(waiter);
            } else if let Some(id) = self.table.pop_ready(now) {
                let waiter = self.waiters.take(id);
                self.consider(waiter, Room::Unknown);
            } else if let Some(id) = self.pickers.pop_ready() {
                let waiter = self.waiters.take(id);
                self.consider(waiter, Room::Unknown);
            } else if let Some(held_back) = self.table.pop_held_back(now) {
                for id in held_back {
                    let mut waiter = self.waiters.take(id);
                    self.let_pass(&mut waiter);
                    self.park_for_recheck(waiter);
                }
            } else {
                break;
            }
        }
        for (slot, ops) in self.queues.poll_beats(self.tickets.server_time(now), now) {
            self.dispatch.submit(Purpose::Beat(slot), ops, Patience::OneTry, now);
        }
        if self.warn_of_slow_close_at.take_if(|at| *at <= now).is_some() && !self.holds.is_empty() {
            self.outputs.push_back((RequestId::KEEPER, Output::SlowClose(self.holds.labels())));
        }
    }
}

#[cfg(test)]
impl Engine {
    /// Checks each part's invariant, and that the parts agree.
    pub(super) fn check(&self) {
        self.leases.check(&self.table.check(), self.now);
        self.holds.check(&self.leases, self.now);
        assert_eq!(self.waiters.check(), self.dispatch.check());
        assert!(self.queues.check().into_iter().all(|it| self.dispatch.is_pending(it)));
        self.pickers.check(&self.waiters);
        self.deadlocks.check(&self.waiters);
        assert!(self.deadline().is_none_or(|deadline| self.now < deadline), "a timer is due");
        let is_unused = self.waiters.is_empty() && self.holds.is_empty() && !self.has_calls();
        assert!(!is_unused || self.table.is_empty(), "the table has kept a key");
    }
}
