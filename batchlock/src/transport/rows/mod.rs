//! This locker's rows in the store's queues.
//!
//! The locker has one *row* in the queue of each key that it waits for, with the priority of its
//! first waiter. A row lasts for seconds. One small heartbeat for each slot shows that the locker
//! is alive, and also checks whether the keys have become free.
//!
//! **Invariant.** The posted rows converge on the wanted ones. A row that differs is sent at the
//! next poll. One that is old or in doubt is sent after the next heartbeat. One that is neither
//! wanted nor posted is forgotten.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::fragment::{KEYS_PER_CALL, PendingId};
use super::slots::{Partition, Slots};
use crate::protocol::{
    Action, Call, Heartbeat, Key, NEAR_EXPIRY, Op, Priority, REPOST_INTERVAL, RequestedMode,
    SetRow, Slot, Verdict,
};

/// All lockers send their heartbeats on these steps of the store's clock. Most of what a lone small
/// call costs Redis is waking up for it.
const STEP: Duration = Duration::from_millis(100);

/// The first request in a key's local queue that needs the key from the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    pub(crate) priority: Priority,
    pub(crate) wanted: RequestedMode,
    /// Without a row, it could be passed by other lockers' later requests, or wait for long unseen.
    pub(crate) needs_row: bool,
    /// It is behind an attempt that is about to be sent, and needs a row only if that fails.
    pub(crate) is_provisional: bool,
    pub(crate) is_refused: bool,
    /// A request here could be granted while the key exists, so a heartbeat must read the key's
    /// usage.
    pub(crate) wants_usage: bool,
}

pub(crate) struct Rows {
    rows: HashMap<Key, Row>,
    /// The rows that may need sending.
    unsettled: BTreeSet<Key>,
    /// How many rows are posted in each slot.
    posted_in: HashMap<Option<Slot>, usize>,
    /// For each heartbeat in flight, the keys whose rows it keeps alive.
    in_flight_heartbeats: HashMap<Option<Slot>, Vec<Key>>,
    /// For each attempt that still awaits answers, the rows that its refusals have posted.
    pinned: HashMap<PendingId, Vec<Key>>,
    heartbeat_at: Option<Instant>,
    interval: Duration,
}

#[derive(Default)]
struct Row {
    head: Option<Head>,
    /// The row that the store has, as far as this locker knows.
    posted: Option<Posted>,
    /// How many times the row is listed in [`Rows::pinned`]. A pinned row is not withdrawn.
    pins: usize,
    /// The latest priority that an unanswered call may have posted.
    doubt: Option<Priority>,
    /// The row is sent at the next poll, even if it has not changed.
    is_due: bool,
    /// When the key's holder was last known to expire.
    holder_expires: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Posted {
    priority: Priority,
    slot: Option<Slot>,
    repost_at: Instant,
}

impl Row {
    fn wanted(&self) -> Option<Priority> {
        let head = self.head.filter(|head| head.needs_row || self.posted.is_some());
        head.map(|head| head.priority).or(self.posted_priority().filter(|_| self.pins > 0))
    }

    /// Returns whether the head is provisional. From now on it needs no row, but keeps one that it gets.
    fn take_provisional(&mut self) -> bool {
        let head = self.head.as_mut().filter(|head| head.is_provisional);
        head.map(|head| (head.needs_row, head.is_provisional) = (false, false)).is_some()
    }

    fn posted_priority(&self) -> Option<Priority> {
        self.posted.map(|posted| posted.priority)
    }
}

impl Rows {
    pub(crate) fn new(interval: Duration) -> Self {
        let (rows, unsettled, posted_in, in_flight_heartbeats, pinned) = Default::default();
        Self {
            rows,
            unsettled,
            posted_in,
            in_flight_heartbeats,
            pinned,
            heartbeat_at: None,
            interval,
        }
    }

    /// Records who is first in the key's local queue now.
    pub(crate) fn set_head(&mut self, key: &Key, head: Option<Head>) {
        self.unsettle(key).head = head;
    }

    /// A wake-up shows which row the store has. If that is not the expected one, it is corrected.
    pub(crate) fn note_wake(&mut self, key: &Key, priority: Priority) {
        let row = self.unsettle(key);
        if row.posted_priority() != Some(priority) {
            (row.doubt, row.is_due) = (row.doubt.max(Some(priority)), true);
        }
    }

    /// A wake-up has crossed a change of the row. That change nearly always corrects the row, so a
    /// further one can wait for the next heartbeat.
    pub(crate) fn note_stale_wake(&mut self, key: &Key, priority: Priority, now: Instant) {
        let row = self.rows.entry(key.clone()).or_default();
        row.doubt = row.doubt.max(Some(priority));
        self.heartbeat_at.get_or_insert(now + self.interval);
    }

    /// Posts a row again at the next poll, although a refusal has just set it.
    pub(crate) fn repost(&mut self, key: &Key) {
        self.unsettle(key).is_due = true;
    }

    /// Records what an answered operation did to a row, or saw of its key's holder.
    pub(crate) fn note(&mut self, op: &Op, verdict: &Verdict, slots: &Slots, now: Instant) {
        match (&op.action, verdict) {
            (Action::SetRow(change @ SetRow::Post(_)), _)
            | (Action::SetRow(change), Verdict::Posted) => {
                self.note_posted(&op.keys[0], Some(change.priority()), slots, now);
            }
            (Action::SetRow(_), _) => self.note_posted(&op.keys[0], None, slots, now),
            (_, Verdict::Refused { holder, .. }) => {
                let Some((key, priority)) = posted_row(op, verdict) else { return };
                let ttl = holder.as_ref().and_then(|holder| holder.ttl);
                self.note_posted(key, Some(priority), slots, now);
                self.note_ttl(key, ttl, now);
            }
            (_, Verdict::Observed { observations, .. }) => {
                observations.iter().for_each(|it| self.note_ttl(&op.keys[it.index], it.ttl, now));
            }
            _ => {}
        }
    }

    /// The store has granted the key to this locker's bid, which removed its row.
    pub(crate) fn note_won_bid(&mut self, key: &Key, slots: &Slots, now: Instant) {
        self.note_posted(key, None, slots, now);
    }

    /// Pins the row that one server's refusal has posted, while other servers have yet to answer.
    /// A waiter joins the local queue only when its attempt ends. Without the pin, the row would be
    /// withdrawn until then, and a later waiter could take the key first.
    pub(crate) fn pin_row(&mut self, key: Key, attempt: PendingId) {
        self.unsettle(&key).pins += 1;
        self.pinned.entry(attempt).or_default().push(key);
    }

    pub(crate) fn unpin_rows(&mut self, attempt: PendingId) {
        for key in self.pinned.remove(&attempt).unwrap_or_default() {
            self.unsettle(&key).pins -= 1;
        }
    }

    /// An unanswered call may have changed rows, or may still do so. They are corrected at the next
    /// heartbeat.
    pub(crate) fn note_unanswered(&mut self, call: &Call, now: Instant) {
        let Call::Lock { rows, acquires, .. } = call else { return };
        let changes = rows.iter().map(|op| (&op.keys, op.action.priority()));
        let enqueues = acquires.iter().filter(|op| op.action.enqueues());
        for (keys, priority) in changes.chain(enqueues.map(|op| (&op.keys, op.action.priority))) {
            for key in keys.iter() {
                let row = self.rows.entry(key.clone()).or_default();
                row.doubt = row.doubt.max(Some(priority));
            }
            self.heartbeat_at.get_or_insert(now + self.interval);
        }
    }

    /// A server may have lost these rows, even if it still has the heartbeat. They are posted again
    /// after the next one.
    pub(crate) fn note_disconnected(&mut self, partition: &Partition, now: Instant) {
        let rows = self.rows.iter_mut().filter(|(key, _)| partition.contains(key));
        rows.flat_map(|(_, row)| &mut row.posted).for_each(|posted| posted.repost_at = now);
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// The operations that make the posted rows match the wanted ones.
    pub(crate) fn poll_ops(&mut self, slots: &Slots, now: Instant) -> Vec<Op> {
        let mut ops = Vec::new();
        while let Some(key) = self.unsettled.pop_first() {
            let row = self.rows.get_mut(&key).expect(KNOWN);
            let (wanted, is_due) = (row.wanted(), std::mem::take(&mut row.is_due));
            let is_provisional = row.take_provisional() && !is_due;
            if let Some(priority) =
                wanted.filter(|_| is_provisional && wanted != row.posted_priority())
            {
                self.set_posted(&key, None, slots, now);
                ops.push(Op::on(key.clone(), Action::SetRow(SetRow::PostUnlessTaken(priority))));
            } else if wanted != row.posted_priority() || is_due {
                let doubt = row.doubt.take_if(|_| is_due);
                let latest = row.posted_priority().max(doubt);
                let is_last = self.set_posted(&key, wanted, slots, now);
                let withdrawal = latest.map(|priority| SetRow::Withdraw { priority, is_last });
                let change = wanted.map(SetRow::Post).or(withdrawal);
                ops.extend(change.map(|change| Op::on(key.clone(), Action::SetRow(change))));
            }
            if let Row { head: None, doubt: None, pins: 0, .. } = self.rows[&key] {
                self.rows.remove(&key);
            }
        }
        ops
    }

    /// If they are due, returns a heartbeat for each slot that has rows and no heartbeat in flight.
    /// Each must come back through [`finish_heartbeat`](Self::finish_heartbeat).
    pub(crate) fn poll_heartbeats(
        &mut self,
        server_time: Duration,
        now: Instant,
    ) -> Vec<(Option<Slot>, Vec<Op>)> {
        if self.heartbeat_at.take_if(|at| *at <= now).is_none() {
            return Vec::new();
        }
        let past_step = Duration::from_nanos((server_time.as_nanos() % STEP.as_nanos()) as u64);
        self.heartbeat_at = (!self.posted_in.is_empty()).then(|| now + self.interval - past_step);
        let mut slots = BTreeMap::<_, Questions>::new();
        for (key, row) in &mut self.rows {
            if row.doubt.is_some() {
                row.is_due = true;
                self.unsettled.insert(key.clone());
            }
            if let Some(posted) =
                row.posted.filter(|it| !self.in_flight_heartbeats.contains_key(&it.slot))
            {
                slots.entry(posted.slot).or_default().add(key, row, now);
            }
        }
        let start = |(slot, questions): (_, Questions)| {
            let (rows, ops) = questions.finish();
            self.in_flight_heartbeats.insert(slot, rows);
            (slot, ops)
        };
        slots.into_iter().map(start).collect()
    }

    /// Ends a slot's heartbeat. `was_alive` is `None` if it failed, and the slot's keys are then
    /// returned.
    ///
    /// Rows are posted again if they are old, or if the store may have dropped them. After a
    /// failure, that waits for a heartbeat that succeeds.
    pub(crate) fn finish_heartbeat(
        &mut self,
        slot: Option<Slot>,
        was_alive: Option<bool>,
        now: Instant,
    ) -> Vec<Key> {
        let keys =
            self.in_flight_heartbeats.remove(&slot).expect("a heartbeat has exactly one result");

        for key in &keys {
            let Some(Row { posted: Some(posted), is_due, .. }) = self.rows.get_mut(key) else {
                continue;
            };
            if was_alive != Some(true) {
                posted.repost_at = now;
            }
            if was_alive.is_some() && posted.repost_at <= now {
                *is_due = true;
                self.unsettled.insert(key.clone());
            }
        }
        if was_alive.is_some() { Vec::new() } else { keys }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.heartbeat_at
    }

    /// Records a row that the store has. The store does not rewrite a row that was already right,
    /// so its age is unchanged.
    fn note_posted(&mut self, key: &Key, priority: Option<Priority>, slots: &Slots, now: Instant) {
        let (posted, slot) = (self.unsettle(key).posted, slots.slot(key));
        if posted.map(|it| (it.priority, it.slot)) != priority.map(|priority| (priority, slot)) {
            self.set_posted(key, priority, slots, now);
        }
    }

    fn note_ttl(&mut self, key: &Key, ttl: Option<Duration>, now: Instant) {
        if let Some(row) = self.rows.get_mut(key) {
            row.holder_expires = ttl.and_then(|ttl| now.checked_add(ttl));
        }
    }

    /// Records the key's row as posted or withdrawn. Returns whether its slot is left with no row.
    fn set_posted(
        &mut self,
        key: &Key,
        priority: Option<Priority>,
        slots: &Slots,
        now: Instant,
    ) -> bool {
        let slot = slots.slot(key);
        let new =
            priority.map(|priority| Posted { priority, slot, repost_at: now + REPOST_INTERVAL });
        if new.is_some() {
            *self.posted_in.entry(slot).or_default() += 1;
            self.heartbeat_at.get_or_insert(now + self.interval);
        }
        if let Some(old) = std::mem::replace(&mut self.rows.get_mut(key).expect(KNOWN).posted, new)
        {
            let count = self.posted_in.get_mut(&old.slot).expect("a posted row is counted");
            *count -= 1;
            if *count == 0 {
                self.posted_in.remove(&old.slot);
            }
        }
        !self.posted_in.contains_key(&slot)
    }

    fn unsettle(&mut self, key: &Key) -> &mut Row {
        self.unsettled.insert(key.clone());
        self.rows.entry(key.clone()).or_default()
    }
}

/// The key in whose queue a refused acquire has posted a row, and that row's priority.
pub(crate) fn posted_row<'a>(op: &'a Op, verdict: &Verdict) -> Option<(&'a Key, Priority)> {
    match (&op.action, verdict) {
        (Action::Acquire(acquire), Verdict::Refused { index, has_row: true, .. }) => {
            Some((&op.keys[*index], acquire.priority))
        }
        _ => None,
    }
}

/// What one slot's heartbeat asks about. Only the keys that the store has refused are worth a look.
#[derive(Default)]
struct Questions {
    rows: Vec<Key>,
    /// The keys whose usage and TTL are needed: their holder may be about to expire, or they may
    /// have room while they exist.
    timed: Vec<(Key, RequestedMode)>,
    untimed: Vec<Key>,
}

impl Questions {
    fn add(&mut self, key: &Key, row: &mut Row, now: Instant) {
        self.rows.push(key.clone());
        let Some(head) = row.head.filter(|head| head.is_refused) else { return };
        match row.holder_expires.take_if(|at| *at <= now + NEAR_EXPIRY).is_some()
            || head.wants_usage
        {
            true => self.timed.push((key.clone(), head.wanted)),
            false => self.untimed.push(key.clone()),
        }
    }

    /// Returns the keys of all the slot's rows, and the operations. An operation always has a key,
    /// which shows its slot.
    fn finish(self) -> (Vec<Key>, Vec<Op>) {
        let (mut keys, modes): (Vec<_>, Vec<_>) = self.timed.into_iter().unzip();
        let mut modes = modes.chunks(KEYS_PER_CALL);
        keys.extend(self.untimed);
        let keys = if keys.is_empty() { &self.rows[..1] } else { &keys };
        let op = |keys: &[Key]| {
            let heartbeat =
                Heartbeat { timed: modes.next().unwrap_or_default().into(), near: NEAR_EXPIRY };
            Op { keys: keys.into(), action: Action::Heartbeat(heartbeat) }
        };
        let ops = keys.chunks(KEYS_PER_CALL).map(op).collect();
        (self.rows, ops)
    }
}

#[cfg(test)]
impl Rows {
    /// Returns the attempts that have pinned rows.
    pub(crate) fn check(&self) -> Vec<PendingId> {
        for (key, row) in self.rows.iter().filter(|(key, _)| !self.unsettled.contains(*key)) {
            let is_needed = row.head.is_some() || row.doubt.is_some() || row.pins > 0;
            assert!(is_needed, "{key} is not forgotten");
            assert!(row.posted_priority() == row.wanted() && !row.is_due, "{key} has a wrong row");
            assert!(self.heartbeat_at.is_some() || row.posted.is_none() && row.doubt.is_none());
        }
        let posted = self.rows.values().filter(|row| row.posted.is_some());
        assert_eq!(self.posted_in.values().sum::<usize>(), posted.count());
        self.pinned.keys().copied().collect()
    }
}

const KNOWN: &str = "a row is forgotten only once it is settled";
