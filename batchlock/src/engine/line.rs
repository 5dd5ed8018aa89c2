//! Keeps the store's lines in step with the table's.
//!
//! In the store a line has one place per locker, with the rank of that locker's first waiter.

use std::time::Duration;

use super::outbox::Outcome;
use super::timers::{Timer, earliest};
use super::{Engine, lend};
use crate::input::keys::Key;
use crate::store::{Action, Op, Rank, Reply};

impl Engine {
    pub(super) fn wake(&mut self, key: &Key, rank: Rank) {
        let line = self.table.line(key);
        line.refusal = None;
        if line.posted != Some(rank) {
            line.repost_at = Some(self.now);
        }
        self.table.entry(key).woken = true;
        self.table.touch(key);
    }

    /// Wake-ups may have been missed just before either change, so every waiter tries again.
    pub(super) fn set_listening(&mut self, listening: bool) {
        self.listening = listening;
        self.table.wake_all();
    }

    pub(super) fn on_line_timer(&mut self, key: &Key) {
        let line = self.table.line(key);
        line.timer = None;
        line.refusal.take_if(|refusal| refusal.retry_at <= self.now);
        self.table.touch(key);
    }

    /// Records what an answered operation did to this locker's place in a line.
    pub(super) fn note_place(&mut self, Outcome { op, answer }: &Outcome) {
        let (index, rank) = match (&op.action, &answer.reply) {
            (Action::Stand(rank), _) => (0, *rank),
            (Action::Acquire { rank, queue: true, .. }, Reply::Refused { index, .. }) => {
                (*index, Some(*rank))
            }
            _ => return,
        };
        let line = self.table.line(&op.keys[index]);
        line.posted = rank;
        line.repost_at = rank.map(|_| self.now + self.settings.refresh);
    }

    /// Sends each place that has changed or is due for a refresh, and drops finished lines.
    pub(super) fn post_places(&mut self) {
        let ops: Vec<_> =
            self.table.take_unposted().into_iter().filter_map(|key| self.post_place(key)).collect();
        if !ops.is_empty() {
            // Tracked only so that closing waits for withdrawals. A failure costs one refresh.
            for parcel in self.track(ops, Duration::ZERO, Box::new(drop)) {
                self.outbox.push(parcel);
            }
        }
    }

    fn post_place(&mut self, key: Key) -> Option<Op> {
        let entry = self.table.entry(&key);
        let in_use_here = lend::user(entry, &self.holds).is_some();
        let line = entry.line.get_or_insert_default();
        let wanted = line.waiters.first().map(|ticket| ticket.rank);
        // A key in use here needs no new place: its release and the next attempt share a call.
        let can_wait = in_use_here && line.posted.is_none();
        let is_due = wanted != line.posted || line.repost_at.is_some_and(|at| at <= self.now);
        let send = is_due && !can_wait;
        if send {
            line.posted = wanted;
            line.repost_at = wanted.map(|_| self.now + self.settings.refresh);
        }
        if wanted.is_none() {
            line.refusal = None;
        }
        let retry_at = line.refusal.as_ref().map(|refusal| refusal.retry_at);
        let at = earliest([retry_at, line.repost_at.filter(|_| !can_wait)]);
        self.timers.set(Timer::Line(key.clone()), &mut line.timer, at);
        if wanted.is_none() && line.repost_at.is_none() {
            self.table.drop_line(&key);
        }
        send.then(|| Op::on(key, Action::Stand(wanted)))
    }
}
