//! A request that has no keys yet: what blocks it, where it stands, and when it gives up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::mpsc;

use super::attempt::Attempt;
use super::ticket::Ticket;
use super::timers::{Timer, earliest};
use super::{Engine, Grant, Id, REFRESH, lend};
use crate::input::keys::{Key, Keys};
use crate::input::limits::MAX_SPAN;
use crate::store::{Label, Token};
use crate::{Error, ErrorKind, Holder, Result};

/// A batch stands in all its lines after moving between them this often. Sooner idles keys that
/// others could use; never starves wide batches.
const MOVES_BEFORE_ALL_LINES: u32 = 8;
const LONG_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Ask {
    pub(crate) id: Id,
    pub(crate) keys: Keys,
    pub(crate) terms: Terms,
    /// The requests whose bodies enclose this one.
    pub(crate) ancestors: Vec<Id>,
    /// Whether the caller wants to hear of each refusal.
    pub(crate) verbose: bool,
    pub(crate) notices: mpsc::UnboundedSender<Notice>,
}

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) label: Label,
}

pub(crate) enum Notice {
    Refused { attempt: u32, key: Key, holder: Option<Holder> },
    LongWait { key: Key, holder: Option<Holder> },
    Done(Result<Arc<Grant>>),
}

pub(super) struct Waiter {
    pub(super) ask: Ask,
    pub(super) ticket: Ticket,
    /// Kept across refusals, so that a late copy of an attempt cannot lock its own request out.
    pub(super) token: Token,
    pub(super) attempt: Option<Attempt>,
    pub(super) refusals: u32,
    /// Since when it has needed an answer from the store and had none.
    pub(super) unanswered_since: Option<Instant>,
    /// Why its latest grant had to be given back.
    pub(super) trouble: Option<Error>,
    pub(super) started: Instant,
    give_up_at: Instant,
    warn_at: Option<Instant>,
    standing: Standing,
    /// The key that last blocked it.
    blocker: Option<Key>,
    moves: u32,
    timer: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Nowhere,
    OneLine,
    AllLines { until: Instant },
}

#[derive(Clone, Copy)]
enum Block {
    /// This request's attempt is in flight, so the key may yet turn out free.
    Undecided(Id),
    Taken,
}

impl Waiter {
    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.give_up_at <= now
    }

    pub(super) fn notify(&self, notice: Notice) {
        let _ = self.ask.notices.unbounded_send(notice);
    }

    fn all_lines_until(&self) -> Option<Instant> {
        match self.standing {
            Standing::AllLines { until } => Some(until),
            _ => None,
        }
    }

    /// When its attempt fails for want of an answer.
    fn answer_by(&self, timeout: Duration) -> Option<Instant> {
        self.attempt.as_ref().and(self.unanswered_since).map(|since| since + timeout)
    }
}

impl Engine {
    pub(super) fn admit(&mut self, ask: Ask) {
        let (id, nested) = (ask.id, !ask.ancestors.is_empty());
        let waiter = Box::new(Waiter {
            ticket: self.tickets.issue(id, nested, self.now),
            token: self.new_token(),
            attempt: None,
            refusals: 0,
            unanswered_since: None,
            trouble: None,
            started: self.now,
            give_up_at: self.now + ask.terms.wait.min(MAX_SPAN),
            warn_at: Some(self.now + LONG_WAIT),
            standing: Standing::Nowhere,
            blocker: None,
            moves: 0,
            timer: None,
            ask,
        });
        if self.is_closing() && !nested {
            return waiter.notify(Notice::Done(Err(ErrorKind::Closed.into())));
        }
        // Those already waiting move first, or they would block this one in lines they are leaving.
        self.settle();
        self.waiters.insert(id, waiter);
        self.consider(id);
    }

    /// Lets every waiter that can move do so, oldest first.
    pub(super) fn settle(&mut self) {
        loop {
            while let Some(key) = self.table.pop_changed() {
                self.recheck.extend(self.next_in_line(&key));
            }
            match self.recheck.pop_first() {
                Some(ticket) => self.consider(ticket.id),
                None => return,
            }
        }
    }

    fn consider(&mut self, id: Id) {
        let Some(waiter) = self.waiters.get(&id).filter(|waiter| waiter.attempt.is_none()) else {
            return;
        };
        if let Some(error) = self.lost_ancestor(&waiter.ask) {
            return self.dismiss(id, Some(error));
        }
        let (ticket, overdue) = (waiter.ticket, waiter.is_overdue(self.now));
        let mut keys = waiter.blocker.iter().chain(waiter.ask.keys.iter());
        let Some((key, block)) = keys.find_map(|key| Some((key.clone(), self.block(waiter, key)?)))
        else {
            return self.begin_attempt(id);
        };
        let has_moved = waiter.blocker.as_ref() != Some(&key);
        let is_warning_due = waiter.warn_at.is_some_and(|at| at <= self.now);
        match block {
            Block::Undecided(other) if overdue || is_warning_due => {
                self.watch_attempt(other, ticket)
            }
            Block::Undecided(_) => {}
            Block::Taken => {
                if has_moved || overdue {
                    self.count_refusal(id, &key);
                }
                self.warn_if_due(id, &key);
                if overdue {
                    return self.dismiss(id, Some(Error::busy(&key, self.holder(&key))));
                }
            }
        }
        self.stand(id, key);
    }

    fn block(&self, waiter: &Waiter, key: &Key) -> Option<Block> {
        let entry = self.table.get(key)?;
        let user = lend::user(entry, &self.holds).map(|claim| claim.request);
        if let Some(user) = user.filter(|user| !waiter.ask.ancestors.contains(user)) {
            return Some(if self.holds.contains_key(&user) {
                Block::Taken
            } else {
                Block::Undecided(user)
            });
        }
        let is_behind = self.next_in_line(key).is_some_and(|next| next < waiter.ticket);
        // A waiter fails as busy only on an answer that is no older than itself.
        let is_refused = entry.line.as_ref()?.refusal.as_ref().is_some_and(|refusal| {
            user.is_none()
                && refusal.rank <= waiter.ticket.rank
                && (waiter.started <= refusal.asked_at || !waiter.is_overdue(self.now))
        });
        (is_behind || is_refused).then_some(Block::Taken)
    }

    pub(super) fn count_refusal(&mut self, id: Id, key: &Key) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        waiter.refusals = waiter.refusals.saturating_add(1);
        if waiter.ask.verbose {
            let (attempt, holder) = (waiter.refusals, self.holder(key));
            self.waiters[&id].notify(Notice::Refused { attempt, key: key.clone(), holder });
        }
    }

    /// Called only when `key` is known to be taken: during an attempt its holder is unknown.
    pub(super) fn warn_if_due(&mut self, id: Id, key: &Key) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        if waiter.warn_at.take_if(|at| *at <= self.now).is_some() {
            let holder = self.holder(key);
            self.waiters[&id].notify(Notice::LongWait { key: key.clone(), holder });
        }
    }

    /// Puts the waiter in the line of `key`, which blocks it, or in all its lines.
    pub(super) fn stand(&mut self, id: Id, key: Key) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        (waiter.unanswered_since, waiter.trouble) = (None, None);
        if let Some(left) = waiter.blocker.replace(key.clone()).filter(|left| *left != key) {
            waiter.moves += 1;
            if waiter.standing == Standing::OneLine {
                self.table.leave(&left, waiter.ticket);
            }
        }
        if waiter.all_lines_until().is_none() {
            let (standing, keys) = if waiter.moves < MOVES_BEFORE_ALL_LINES {
                (Standing::OneLine, std::slice::from_ref(&key))
            } else {
                let until = self.now + (self.now - waiter.started).max(REFRESH);
                (Standing::AllLines { until }, &*waiter.ask.keys)
            };
            waiter.standing = standing;
            for key in keys {
                self.table.line(key).waiters.insert(waiter.ticket);
            }
        }
        self.arm_waiter(id);
    }

    /// An attempt uses up a place in one line. Places in all lines are kept until it succeeds.
    pub(super) fn step_forward(&mut self, id: Id) {
        if self.waiters.get(&id).is_some_and(|waiter| waiter.standing == Standing::OneLine) {
            self.leave_lines(id);
        }
    }

    fn leave_lines(&mut self, id: Id) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let keys = match std::mem::replace(&mut waiter.standing, Standing::Nowhere) {
            Standing::Nowhere => &[],
            Standing::OneLine => waiter.blocker.as_slice(),
            Standing::AllLines { .. } => &waiter.ask.keys,
        };
        keys.iter().for_each(|key| self.table.leave(key, waiter.ticket));
    }

    pub(super) fn remove_waiter(&mut self, id: Id) -> Option<Box<Waiter>> {
        self.leave_lines(id);
        let mut waiter = self.waiters.remove(&id)?;
        self.timers.set(Timer::Waiter(id), &mut waiter.timer, None);
        Some(waiter)
    }

    /// Ends a waiter without its keys. There is no error for a caller that has gone.
    pub(super) fn dismiss(&mut self, id: Id, error: Option<Error>) {
        let Some(mut waiter) = self.remove_waiter(id) else { return };
        if let Some(attempt) = waiter.attempt.take() {
            let maybe_granted = vec![attempt.fresh.clone()];
            self.give_back(&waiter, attempt, maybe_granted, None);
        }
        if let Some(error) = error {
            waiter.notify(Notice::Done(Err(error)));
        }
    }

    pub(super) fn arm_waiter(&mut self, id: Id) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let at = earliest([
            Some(waiter.give_up_at).filter(|at| *at > self.now),
            waiter.answer_by(self.settings.response_timeout),
            waiter.all_lines_until(),
            waiter.warn_at.filter(|at| *at > self.now),
        ]);
        self.timers.set(Timer::Waiter(id), &mut waiter.timer, at);
    }

    pub(super) fn on_waiter_timer(&mut self, id: Id) {
        let now = self.now;
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        waiter.timer = None;
        if waiter.answer_by(self.settings.response_timeout).is_some_and(|at| at <= now) {
            return self.time_out(id);
        }
        self.recheck.insert(waiter.ticket);
        // Stepping back breaks cycles through holders that we cannot see, such as one that
        // awaits a spawned task.
        if waiter.all_lines_until().is_some_and(|until| until <= now) {
            waiter.moves = 0;
            self.leave_lines(id);
        }
        self.arm_waiter(id);
    }
}
