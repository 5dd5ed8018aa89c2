//! This locker's rows in the store's queues. It has one for each key that it waits for, with the
//! rank of its first waiter.
//!
//! **Invariant.** What is posted converges on what is wanted: a row that differs, or is due for a
//! refresh, is sent at the next poll, and a row that is neither wanted nor posted is forgotten.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::answer::Answer;
use super::lock_table::Head;
use super::timers::{Timer, Timers};
use crate::input::keys::Key;
use crate::store::{Acquire, Action, Op, Rank, SetRow, Verdict};

/// How often a row is posted again, and so the cost of a lost wake-up.
pub(crate) const REFRESH: Duration = Duration::from_millis(400);

pub(super) struct Queues {
    rows: HashMap<Key, Row>,
    /// The rows that may need sending.
    unsettled: BTreeSet<Key>,
    refreshes: Timers<Key>,
    refresh: Duration,
}

#[derive(Default)]
struct Row {
    head: Option<Head>,
    /// What the store has, as far as we know.
    posted: Option<Rank>,
    /// When to send it even if it has not changed.
    refresh_at: Option<Instant>,
    timer: Timer,
}

impl Row {
    /// A key in use here needs no new row: its release and the next attempt share a call.
    fn wanted(&self) -> Option<Rank> {
        self.head.filter(|head| !head.is_key_claimed || self.posted.is_some()).map(|head| head.rank)
    }
}

impl Queues {
    pub(super) fn new(refresh: Duration) -> Self {
        let (rows, unsettled, refreshes) = Default::default();
        Self { rows, unsettled, refreshes, refresh }
    }

    /// Who is first in the key's local queue now.
    pub(super) fn set_head(&mut self, key: &Key, head: Option<Head>) {
        self.unsettle(key).head = head;
    }

    /// A wake-up shows what the store has. A row that we did not know of is put right.
    pub(super) fn note_wake(&mut self, key: &Key, rank: Rank, now: Instant) {
        let row = self.unsettle(key);
        if row.posted != Some(rank) {
            row.refresh_at = Some(now);
        }
    }

    /// Records what an answered operation did to a row.
    pub(super) fn note(&mut self, Answer { op, verdict, .. }: &Answer, now: Instant) {
        let (index, rank) = match (&op.action, verdict) {
            (Action::SetRow(SetRow { rank }), _) => (0, *rank),
            (
                Action::Acquire(Acquire { rank, enqueue: true, .. }),
                Verdict::Refused { index, .. },
            ) => (*index, Some(*rank)),
            _ => return,
        };
        let refresh_at = rank.map(|_| now + self.refresh);
        let row = self.unsettle(&op.keys[index]);
        (row.posted, row.refresh_at) = (rank, refresh_at);
    }

    pub(super) fn handle_timers(&mut self, now: Instant) {
        while let Some(key) = self.refreshes.due(now) {
            self.refreshes.set(&key, &mut self.rows.get_mut(&key).expect(KNOWN).timer, None);
            self.unsettled.insert(key);
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// The operations that post what is wanted. A lost one costs a refresh.
    pub(super) fn poll_ops(&mut self, now: Instant) -> Vec<Op> {
        let mut ops = Vec::new();
        while let Some(key) = self.unsettled.pop_first() {
            let row = self.rows.get_mut(&key).expect(KNOWN);
            let rank = row.wanted();
            if rank != row.posted || row.refresh_at.is_some_and(|at| at <= now) {
                (row.posted, row.refresh_at) = (rank, rank.map(|_| now + self.refresh));
                ops.push(Op::on(key.clone(), Action::SetRow(SetRow { rank })));
            }
            self.refreshes.set(&key, &mut row.timer, row.refresh_at);
            if row.head.is_none() {
                self.rows.remove(&key);
            }
        }
        ops
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.refreshes.next()
    }

    fn unsettle(&mut self, key: &Key) -> &mut Row {
        self.unsettled.insert(key.clone());
        self.rows.entry(key.clone()).or_default()
    }
}

#[cfg(test)]
impl Queues {
    pub(super) fn check(&self, now: Instant) {
        for (key, row) in self.rows.iter().filter(|(key, _)| !self.unsettled.contains(*key)) {
            assert!(row.head.is_some() && row.posted == row.wanted(), "{key} has a wrong row");
            assert_eq!(row.posted.is_some(), row.refresh_at.is_some_and(|at| now < at));
        }
        self.refreshes.check(self.rows.iter().map(|(key, row)| (key, &row.timer)));
    }
}

const KNOWN: &str = "a row is forgotten only once it is settled and has no timer";
