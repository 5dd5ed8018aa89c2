//! The model of Redis and its scripts, with no I/O and no clock. It backs the memory store and
//! the simulation, and a test holds it to the same replies as the real scripts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::record::Identity;
use super::{Acquire, Admin, Call, Occupant, Op, Rank, Renew, Reply, Route, Slot, Token, Verdict};
use crate::input::keys::Key;

/// How long a row in a queue lasts unless it is refreshed. `queues.lua` has the same figure.
pub(crate) const ROW_TTL: Duration = Duration::from_millis(1200);

#[derive(Debug)]
pub(crate) struct Memory {
    values: BTreeMap<Key, Value>,
    queues: BTreeMap<Key, Vec<Row>>,
    fences: BTreeMap<Option<Slot>, u64>,
    row_ttl: Duration,
    /// Expired values are swept out when there are this many.
    sweep_at: usize,
}

#[derive(Debug)]
struct Value {
    bytes: Arc<[u8]>,
    expires: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    rank: Rank,
    locker: String,
    expires: Duration,
}

/// A message for the locker at the head of a free key's queue.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wake {
    pub(crate) locker: String,
    pub(crate) key: Key,
    pub(crate) rank: Rank,
}

impl Memory {
    pub(crate) fn new(row_ttl: Duration) -> Self {
        let (values, queues, fences) = Default::default();
        Self { values, queues, fences, row_ttl, sweep_at: 0 }
    }

    /// Runs `call` for the locker `who`, at `now` since 1970.
    pub(crate) fn run(
        &mut self,
        who: &Identity,
        call: &Call,
        route: Route,
        now: Duration,
    ) -> (Reply, Vec<Wake>) {
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.expires > now);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        let mut step =
            Step { memory: self, who, slot: route.slot, now, fence: 0, touched: BTreeMap::new() };
        for key in call.keys().filter(|_| route.has_helpers) {
            if step.memory.queues.contains_key(key) {
                step.queue(key);
            }
        }
        let verdicts = step.run(call);
        let clock = Some(now.as_micros() as u64);
        (Reply { verdicts, fence: step.fence, clock, is_replicated: true }, step.wakes())
    }

    pub(crate) fn scan(&self, prefix: &str, limit: usize, now: Duration) -> Vec<Key> {
        let live = self.values.iter().filter(|(_, value)| value.expires > now);
        live.map(|(key, _)| key)
            .filter(|key| key.starts_with(prefix))
            .take(limit)
            .cloned()
            .collect()
    }
}

/// One call in progress.
struct Step<'a> {
    memory: &'a mut Memory,
    who: &'a Identity,
    slot: Option<Slot>,
    now: Duration,
    fence: u64,
    /// For each queue that the call read: the head that needs no wake-up, because it is not new
    /// and its key has not been freed.
    touched: BTreeMap<Key, Option<(Rank, String)>>,
}

impl Step<'_> {
    fn run(&mut self, call: &Call) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        match call {
            Call::Lock { releases, rows, acquires } => {
                for Op { keys, action } in releases {
                    verdicts.push(self.each_owned(keys, action.token, Self::free));
                }
                for Op { keys, action } in rows {
                    self.set_row(&keys[0], action.rank);
                    verdicts.push(Verdict::Done);
                }
                verdicts.extend(acquires.iter().map(|op| self.acquire(&op.keys, &op.action)));
            }
            Call::Renew(ops) => {
                verdicts.extend(ops.iter().map(|op| self.renew(&op.keys, &op.action)))
            }
            Call::Admin(ops) => {
                verdicts.extend(ops.iter().map(|op| self.admin(&op.keys, &op.action)))
            }
        }
        verdicts
    }

    fn acquire(&mut self, keys: &[Key], acquire: &Acquire) -> Verdict {
        let Acquire { token, ttl, label, rank, enqueue } = acquire;
        let stamp = self.who.stamp(*token);
        if let Some(index) = self.first_refusal(keys, &stamp, *rank) {
            if *enqueue {
                self.set_row(&keys[index], Some(*rank));
            }
            let owns_some = keys.iter().any(|key| self.owns(key, &stamp));
            return Verdict::Refused { index, occupant: self.occupant(&keys[index]), owns_some };
        }
        self.take_fence();
        let record: Arc<[u8]> = self.who.record(*token, self.now.as_millis() as u64, label).into();
        keys.iter().for_each(|key| self.set(key, record.clone(), *ttl));
        Verdict::Done
    }

    fn renew(&mut self, keys: &[Key], Renew { token, ttl }: &Renew) -> Verdict {
        self.each_owned(keys, *token, |step, key| {
            step.memory.values.entry(key.clone()).and_modify(|it| it.expires = step.now + *ttl);
        })
    }

    fn admin(&mut self, keys: &[Key], admin: &Admin) -> Verdict {
        match admin {
            Admin::Inspect => Verdict::Found(keys.iter().map(|key| self.occupant(key)).collect()),
            Admin::Evict(expected) => match self.occupant(&keys[0]) {
                Some(occupant) if occupant.value == *expected => {
                    self.free(&keys[0]);
                    Verdict::Done
                }
                _ => Verdict::Missing(vec![0]),
            },
            Admin::Mark { value, ttl } => match self.occupant(&keys[0]) {
                occupant @ Some(_) => Verdict::Refused { index: 0, occupant, owns_some: false },
                None => {
                    self.set(&keys[0], value.as_bytes().into(), *ttl);
                    Verdict::Done
                }
            },
        }
    }

    fn get(&self, key: &Key) -> Option<&Value> {
        self.memory.values.get(key).filter(|value| value.expires > self.now)
    }

    fn owns(&self, key: &Key, stamp: &str) -> bool {
        self.get(key).is_some_and(|value| value.bytes.starts_with(stamp.as_bytes()))
    }

    fn occupant(&self, key: &Key) -> Option<Occupant> {
        let value = self.get(key)?;
        Some(Occupant { value: Some(value.bytes.to_vec()), ttl: Some(value.expires - self.now) })
    }

    fn set(&mut self, key: &Key, bytes: Arc<[u8]>, ttl: Duration) {
        self.memory.values.insert(key.clone(), Value { bytes, expires: self.now + ttl });
    }

    fn free(&mut self, key: &Key) {
        self.memory.values.remove(key);
        if let Some(settled) = self.touched.get_mut(key) {
            *settled = None;
        }
    }

    fn each_owned(&mut self, keys: &[Key], token: Token, act: impl Fn(&mut Self, &Key)) -> Verdict {
        let (stamp, mut missing) = (self.who.stamp(token), Vec::new());
        for (index, key) in keys.iter().enumerate() {
            if self.owns(key, &stamp) { act(self, key) } else { missing.push(index) }
        }
        Verdict::missing(missing)
    }

    fn first_refusal(&self, keys: &[Key], stamp: &str, rank: Rank) -> Option<usize> {
        let me = &self.who.id;
        let is_ahead = |row: &Row| row.locker != *me && (row.rank, &row.locker) < (rank, me);
        keys.iter().position(|key| match self.get(key) {
            Some(_) => !self.owns(key, stamp),
            None => self.memory.queues.get(key).is_some_and(|queue| queue.iter().any(is_ahead)),
        })
    }

    fn take_fence(&mut self) {
        if self.fence == 0 {
            let counter = self.memory.fences.entry(self.slot).or_default();
            *counter = (*counter + 1).max(self.now.as_micros() as u64);
            self.fence = *counter;
        }
    }

    /// The key's queue, without its expired rows.
    fn queue(&mut self, key: &Key) -> &mut Vec<Row> {
        let queue = self.memory.queues.entry(key.clone()).or_default();
        self.touched.entry(key.clone()).or_insert_with(|| head(queue));
        queue.retain(|row| row.expires > self.now);
        queue
    }

    fn set_row(&mut self, key: &Key, rank: Option<Rank>) {
        let (locker, expires) = (self.who.id.clone(), self.now + self.memory.row_ttl);
        let queue = self.queue(key);
        queue.retain(|row| row.locker != locker);
        queue.extend(rank.map(|rank| Row { rank, locker, expires }));
        queue.sort();
    }

    fn wakes(mut self) -> Vec<Wake> {
        let mut wakes = Vec::new();
        for (key, settled) in std::mem::take(&mut self.touched) {
            match self.memory.queues.get(&key).and_then(|queue| head(queue)) {
                None => drop(self.memory.queues.remove(&key)),
                Some(head) if Some(&head) == settled.as_ref() || self.get(&key).is_some() => {}
                Some((rank, locker)) => wakes.push(Wake { locker, key, rank }),
            }
        }
        wakes
    }
}

fn head(queue: &[Row]) -> Option<(Rank, String)> {
    queue.first().map(|row| (row.rank, row.locker.clone()))
}
