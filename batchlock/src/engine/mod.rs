//! Who holds, who waits, and what to send next: a state machine with no I/O and no clock.
//!
//! Inputs arrive through [`Engine::handle`] with the current time. [`Engine::poll`] gives the
//! calls to send, and [`Engine::deadline`] says when to poll again.
//!
//! A request starts as a *waiter*. When nothing known blocks it, it claims all its keys in the
//! table and makes an *attempt* in the store. A granted attempt becomes a *hold*, which is renewed
//! until the request ends. A refused one drops its claims, so a waiting batch holds nothing.
//!
//! One rule orders waiters, here and in the store alike: each key has a line, and a free key goes
//! only to the first in its line. A waiter's ticket never changes, so in time it is the oldest. A
//! batch stands only in the line of the key that blocked it, which leaves its other keys in use.
//! One that keeps being blocked stands in all its lines, where nothing younger can pass it.

mod attempt;
mod grant;
mod hold;
mod lend;
mod line;
mod outbox;
mod receipts;
mod release;
mod renewal;
#[cfg(test)]
mod simulation;
mod table;
mod ticket;
mod timers;
mod waiter;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::oneshot;

pub(crate) use self::grant::Grant;
use self::hold::Hold;
pub(crate) use self::outbox::{Flight, Outcome, SlotOf};
use self::outbox::{Outbox, Parcel, Sender};
use self::receipts::{Done, Receipts};
use self::table::Table;
use self::ticket::{Ticket, Tickets};
use self::timers::{Timer, Timers};
use self::waiter::Waiter;
pub(crate) use self::waiter::{Ask, Notice, Terms};
use crate::api::stats::SharedStats;
use crate::store::record::Identity;
use crate::store::{Event, Fault, Op, Response, Token};
use crate::{Backoff, Error, ErrorKind, Result};

/// How often a waiting locker renews its place in a line, and so the cost of a lost wake-up.
pub(crate) const REFRESH: Duration = Duration::from_millis(400);

/// Names a request for its whole life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(pub(crate) u64);

pub(crate) enum Input {
    Ask(Box<Ask>),
    /// The request is over, whatever state it is in.
    End {
        id: Id,
        confirm: Option<oneshot::Sender<Result<()>>>,
    },
    /// Operations that take no lock, run in order with those that do.
    Errand {
        ops: Vec<Op>,
        nested: bool,
        reply: oneshot::Sender<Result<Vec<Outcome>>>,
    },
    /// The sender is dropped when the engine has finished.
    Close(oneshot::Sender<()>),
    Landed(Flight, Result<Response, Fault>),
    Event(Event),
}

pub(crate) struct Settings {
    pub(crate) identity: Arc<Identity>,
    pub(crate) response_timeout: Duration,
    pub(crate) refresh: Duration,
    pub(crate) backoff: Backoff,
    pub(crate) stats: SharedStats,
}

pub(crate) struct Engine {
    settings: Settings,
    started: Instant,
    now: Instant,
    table: Table,
    waiters: HashMap<Id, Box<Waiter>>,
    holds: HashMap<Id, Box<Hold>>,
    /// Waiters that may be able to move, oldest first.
    recheck: BTreeSet<Ticket>,
    /// Operations held back until the next poll, so that changes to lines are sent before them.
    staged: Vec<Parcel>,
    outbox: Outbox,
    receipts: Receipts,
    timers: Timers,
    tickets: Tickets,
    tokens_issued: u64,
    /// Whether wake-ups are arriving.
    listening: bool,
    /// The latest trouble with the store, to explain a timeout.
    trouble: Option<Error>,
    /// Not empty once the locker is closing.
    closers: Vec<oneshot::Sender<()>>,
    rng: fastrand::Rng,
}

impl Engine {
    /// `clock` is a first guess at the server's time at `now`.
    pub(crate) fn new(
        settings: Settings,
        slot_of: SlotOf,
        now: Instant,
        clock: Duration,
        seed: u64,
    ) -> Self {
        Self {
            settings,
            started: now,
            now,
            table: Table::default(),
            waiters: HashMap::default(),
            holds: HashMap::default(),
            recheck: BTreeSet::new(),
            staged: Vec::new(),
            outbox: Outbox::new(slot_of),
            receipts: Receipts::default(),
            timers: Timers::default(),
            tickets: Tickets::new(now, clock),
            tokens_issued: 0,
            listening: false,
            trouble: None,
            closers: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub(crate) fn handle(&mut self, now: Instant, input: Input) {
        self.advance(now);
        match input {
            Input::Ask(ask) => self.admit(*ask),
            Input::End { id, confirm } if self.holds.contains_key(&id) => {
                self.end_hold(id, confirm)
            }
            Input::End { id, .. } => self.dismiss(id, None),
            Input::Errand { nested: false, reply, .. } if self.is_closing() => {
                let _ = reply.send(Err(ErrorKind::Closed.into()));
            }
            Input::Errand { ops, reply, .. } => {
                let parcels =
                    self.track(ops, Duration::ZERO, Box::new(|result| drop(reply.send(result))));
                self.staged.extend(parcels);
            }
            Input::Close(closer) => self.close(closer),
            Input::Landed(flight, result) => self.land(flight, result),
            Input::Event(Event::Wake(key, rank)) => self.wake(&key, rank),
            Input::Event(Event::Listening(listening)) => self.set_listening(listening),
            Input::Event(Event::Disconnected) => self.renew_all(),
        }
    }

    /// The calls to send now. Each must come back as [`Input::Landed`].
    pub(crate) fn poll(&mut self, now: Instant) -> Vec<Flight> {
        self.advance(now);
        self.settle();
        self.post_places();
        for parcel in self.staged.drain(..) {
            self.outbox.push(parcel);
        }
        self.outbox.pack(now)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        timers::earliest([self.timers.next(), self.receipts.deadline(), self.outbox.deadline()])
    }

    pub(crate) fn is_closing(&self) -> bool {
        !self.closers.is_empty()
    }

    /// Whether every request has ended, and every release is confirmed or timed out.
    pub(crate) fn is_idle(&self) -> bool {
        self.waiters.is_empty() && self.holds.is_empty() && self.receipts.is_empty()
    }

    fn advance(&mut self, now: Instant) {
        self.now = now;
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Waiter(id) => self.on_waiter_timer(id),
                Timer::Hold(id) => self.on_hold_timer(id),
                Timer::Line(key) => self.on_line_timer(&key),
            }
        }
        while let Some(receipt) = self.receipts.pop_overdue(now) {
            receipt.fail(self.timeout_error());
        }
    }

    fn land(&mut self, flight: Flight, result: Result<Response, Fault>) {
        match &result {
            Ok(response) => {
                self.trouble = None;
                self.tickets.correct(response.clock, flight.sent, self.now);
            }
            Err(Fault::CrossSlot | Fault::Rejected(_)) => {}
            Err(fault) => self.trouble = Some(fault.error()),
        }
        for (sender, op, result) in self.outbox.land(flight, result, self.now) {
            let key_count = op.keys.len();
            let result = result.map(|answer| Outcome { op, answer });
            if let Ok(outcome) = &result {
                self.note_place(outcome);
                self.note_eviction(outcome);
            }
            match sender {
                Sender::Waiter(id) => self.on_acquire_reply(id, result),
                Sender::Hold(id) => self.on_renew_reply(id, key_count, result),
                Sender::Receipt(number) => self.receipts.record(number, result),
            }
        }
    }

    fn close(&mut self, closer: oneshot::Sender<()>) {
        self.closers.push(closer);
        let outermost = self.waiters.values().filter(|waiter| !waiter.ticket.is_nested());
        for id in outermost.map(|waiter| waiter.ticket.id).collect::<BTreeSet<_>>() {
            self.dismiss(id, Some(ErrorKind::Closed.into()));
        }
    }

    /// Wraps `ops` for sending, and calls `done` when all are answered, one fails, or the response
    /// timeout passes. They are resent for that long, or for `persist` if that is longer.
    fn track(
        &mut self,
        ops: Vec<Op>,
        persist: Duration,
        done: Done,
    ) -> impl Iterator<Item = Parcel> + use<> {
        let timeout = self.settings.response_timeout;
        let key_count = ops.iter().map(|op| op.keys.len()).sum();
        let sender = Sender::Receipt(self.receipts.open(key_count, self.now + timeout, done));
        let give_up_at = self.now + timeout.max(persist);
        ops.into_iter().map(move |op| Parcel::new(op, sender, give_up_at))
    }

    fn new_token(&mut self) -> Token {
        self.tokens_issued += 1;
        Token(self.tokens_issued)
    }

    fn timeout_error(&self) -> Error {
        let timeout = self.settings.response_timeout;
        let silence = || Error::unavailable(format_args!("no answer within {timeout:?}"));
        self.trouble.clone().unwrap_or_else(silence)
    }
}

impl Drop for Engine {
    /// With the engine gone nothing is renewed, and holders must not go on as if it were.
    fn drop(&mut self) {
        for hold in self.holds.values() {
            hold.grant.lose(
                hold.grant.loss("is no longer renewed, because the locker's runtime stopped"),
            );
        }
    }
}
