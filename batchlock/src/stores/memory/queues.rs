//! The model of `queues.lua`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    BID_TTL, HEARTBEAT_TTL, Key, Priority, Process, QueueEntry, ROW_TTL, Signal, Slot, Token,
};

/// How long rows, heartbeats and bids last. The simulation can change these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetimes {
    pub(crate) row: Duration,
    /// This is also how long a new row lasts without a heartbeat.
    pub(crate) heartbeat: Duration,
    pub(crate) bid: Duration,
}

impl Lifetimes {
    pub(crate) const REAL: Self = Self { row: ROW_TTL, heartbeat: HEARTBEAT_TTL, bid: BID_TTL };
}

#[derive(Clone, Debug)]
pub(super) struct Queues {
    rows: BTreeMap<Key, Vec<StoredRow>>,
    /// For each slot and locker, when its heartbeat was last set, and by which process.
    heartbeats: BTreeMap<(Option<Slot>, String), (Duration, Process)>,
    /// For each key and locker, its bid and when that was placed.
    bids: BTreeMap<(Key, String), (StoredBid, Duration)>,
    lifetimes: Lifetimes,
}

/// What the store needs in order to grant a refused acquire later.
#[derive(Clone, Debug)]
pub(super) struct StoredBid {
    pub(super) priority: Priority,
    pub(super) token: Token,
    pub(super) ttl: Duration,
    pub(super) record: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct StoredRow {
    priority: Priority,
    locker: String,
    written: Duration,
}

/// A message for one locker: a wake-up, a won bid or a probe.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wake {
    pub(crate) locker: String,
    pub(crate) signal: Signal,
}

/// The changes that one call makes to the queues of its slot.
pub(super) struct QueueEdit<'a> {
    queues: &'a mut Queues,
    me: &'a str,
    slot: Option<Slot>,
    now: Duration,
    /// For each queue that the call has read, the head that it found. That head needs no wake-up,
    /// unless the key is freed, which clears this.
    settled: BTreeMap<Key, Option<(Priority, String)>>,
}

impl Queues {
    pub(super) fn new(lifetimes: Lifetimes) -> Self {
        Self {
            rows: BTreeMap::new(),
            heartbeats: BTreeMap::new(),
            bids: BTreeMap::new(),
            lifetimes,
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.lifetimes);
    }

    pub(super) fn open<'a>(
        &'a mut self,
        me: &'a str,
        slot: Option<Slot>,
        now: Duration,
    ) -> QueueEdit<'a> {
        QueueEdit { queues: self, me, slot, now, settled: BTreeMap::new() }
    }
}

impl QueueEdit<'_> {
    /// Whether another locker is ahead of `priority` in the key's queue. With `None`, whether one
    /// is ahead of the caller's row.
    pub(super) fn has_someone_ahead(&mut self, key: &Key, priority: Option<Priority>) -> bool {
        if !self.queues.rows.contains_key(key) {
            return false;
        }
        self.queue(key);
        let Some(head) = self.head(key) else { return false };
        let Some(priority) = priority else { return head.1 != self.me };
        let mut rows = self.queues.rows[key].iter();
        let first = rows.find(|row| row.locker != self.me && self.is_alive(row));
        first.is_some_and(|row| (row.priority, &*row.locker) < (priority, self.me))
    }

    pub(super) fn others(&self, key: &Key) -> Vec<QueueEntry> {
        let waiting = |StoredRow { priority, locker, .. }: &StoredRow| {
            let process = self.last_heartbeat(locker).map(|(_, process)| process.clone());
            QueueEntry::new(*priority, self.now, process)
        };
        let rows = self.queues.rows.get(key).into_iter().flatten();
        rows.filter(|row| row.locker != self.me && self.is_alive(row)).map(waiting).collect()
    }

    /// Sets the caller's row. A live row with the same priority is left alone, unless it must be
    /// `fresh`.
    pub(super) fn post(&mut self, key: &Key, priority: Priority, fresh: bool) {
        let row = StoredRow { priority, locker: self.me.to_owned(), written: self.now };
        let lifetime = self.queues.lifetimes.row;
        let is_right =
            |old: &StoredRow| old.priority == priority && row.written < old.written + lifetime;
        let queue = self.queue(key);
        if fresh || !queue.iter().any(|old| old.locker == row.locker && is_right(old)) {
            queue.retain(|old| old.locker != row.locker);
            queue.insert(queue.partition_point(|old| *old < row), row);
        }
    }

    pub(super) fn withdraw(&mut self, key: &Key, priority: Priority) {
        let me = self.me;
        self.queue(key).retain(|row| row.locker != me || priority < row.priority);
    }

    pub(super) fn place_bid(&mut self, key: &Key, bid: StoredBid) {
        let (now, lifetime) = (self.now, self.queues.lifetimes.bid);
        self.queues.bids.retain(|_, (_, placed)| now < *placed + lifetime);
        self.queues.bids.insert((key.clone(), self.me.to_owned()), (bid, now));
    }

    pub(super) fn withdraw_bid(&mut self, key: &Key) {
        self.queues.bids.remove(&(key.clone(), self.me.to_owned()));
    }

    /// If the head of the key's queue has an open bid, removes that bid and its row. Returns the
    /// locker and the bid.
    pub(super) fn take_first_bid(&mut self, key: &Key) -> Option<(String, StoredBid)> {
        let (priority, locker) = self.head(key)?;
        let id = (key.clone(), locker);
        let (bid, placed) = self.queues.bids.get(&id)?;
        if bid.priority != priority || *placed + self.queues.lifetimes.bid <= self.now {
            return None;
        }
        self.queue(key).remove(0);
        self.queues.bids.remove_entry(&id).map(|((_, locker), (bid, _))| (locker, bid))
    }

    pub(super) fn note_freed(&mut self, key: &Key) {
        if self.queues.rows.contains_key(key) {
            self.settled.insert(key.clone(), None);
        }
    }

    /// Sets the caller's heartbeat, and returns whether the previous one was still alive.
    pub(super) fn heartbeat(&mut self, process: &Process) -> bool {
        let was_alive = self.has_heartbeat(self.me);
        let heartbeat = (self.now, process.to_owned());
        self.queues.heartbeats.insert((self.slot, self.me.to_owned()), heartbeat);
        was_alive
    }

    pub(super) fn remove_heartbeat(&mut self) {
        self.queues.heartbeats.remove(&(self.slot, self.me.to_owned()));
    }

    /// Returns a wake-up for each head that is new, or whose key was freed. The key may have been
    /// taken again since.
    pub(super) fn save(mut self) -> Vec<Wake> {
        let mut wakes = Vec::new();
        for (key, settled) in std::mem::take(&mut self.settled) {
            match self.head(&key) {
                None => drop(self.queues.rows.remove(&key)),
                Some(head) if Some(&head) == settled.as_ref() => {}
                Some((priority, locker)) => {
                    wakes.push(Wake { locker, signal: Signal::Wake(key, priority) })
                }
            }
        }
        wakes
    }

    /// Opens the key's queue, and records its head as it was found.
    fn queue(&mut self, key: &Key) -> &mut Vec<StoredRow> {
        let queue = self.queues.rows.entry(key.clone()).or_default();
        self.settled.entry(key.clone()).or_insert_with(|| first_of(queue));
        queue
    }

    /// The first live row of the key's queue. Dead rows in front of it are dropped.
    fn head(&mut self, key: &Key) -> Option<(Priority, String)> {
        let dead = self.queues.rows.get(key)?.iter().take_while(|row| !self.is_alive(row)).count();
        let queue = self.queues.rows.get_mut(key)?;
        queue.drain(..dead);
        first_of(queue)
    }

    fn is_alive(&self, StoredRow { locker, written, .. }: &StoredRow) -> bool {
        let Lifetimes { row, heartbeat, .. } = self.queues.lifetimes;
        let is_vouched_for = || locker == self.me || self.has_heartbeat(locker);
        self.now < *written + row && (self.now < *written + heartbeat || is_vouched_for())
    }

    fn has_heartbeat(&self, locker: &str) -> bool {
        let lifetime = self.queues.lifetimes.heartbeat;
        self.last_heartbeat(locker).is_some_and(|(set, _)| self.now < *set + lifetime)
    }

    fn last_heartbeat(&self, locker: &str) -> Option<&(Duration, Process)> {
        self.queues.heartbeats.get(&(self.slot, locker.to_owned()))
    }
}

fn first_of(queue: &[StoredRow]) -> Option<(Priority, String)> {
    queue.first().map(|row| (row.priority, row.locker.clone()))
}
