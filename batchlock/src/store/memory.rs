//! The model of Redis and its script, with no I/O and no clock. It backs the memory store and
//! the simulation, and a test holds it to the same replies as the real script.

use std::collections::BTreeMap;
use std::time::Duration;

use super::record::Identity;
use super::{Action, Call, Occupant, Op, Rank, Reply, Response, Slot};
use crate::input::keys::Key;

/// How long a place in a line lasts unless it is refreshed. `lines.lua` has the same figure.
pub(crate) const PLACE_TTL: Duration = Duration::from_millis(1200);

#[derive(Debug)]
pub(crate) struct Memory {
    values: BTreeMap<Key, Value>,
    lines: BTreeMap<Key, Vec<Place>>,
    fences: BTreeMap<Option<Slot>, u64>,
    place_ttl: Duration,
    /// Expired values are swept out when there are this many.
    sweep_at: usize,
}

#[derive(Debug)]
struct Value {
    bytes: Vec<u8>,
    expires: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    rank: Rank,
    locker: String,
    expires: Duration,
}

/// A message for the locker at the head of a free key's line.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wake {
    pub(crate) locker: String,
    pub(crate) key: Key,
    pub(crate) rank: Rank,
}

impl Memory {
    pub(crate) fn new(place_ttl: Duration) -> Self {
        let (values, lines, fences) = Default::default();
        Self { values, lines, fences, place_ttl, sweep_at: 0 }
    }

    /// Runs `call` for the locker `who`, at `now` since 1970.
    pub(crate) fn run(
        &mut self,
        who: &Identity,
        call: &Call,
        now: Duration,
    ) -> (Response, Vec<Wake>) {
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.expires > now);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        let mut step = Step { memory: self, who, call, now, fence: 0, touched: BTreeMap::new() };
        for key in call.ops.iter().filter(|_| call.helpers).flat_map(|op| op.keys.iter()) {
            if step.memory.lines.contains_key(key) {
                step.line(key);
            }
        }
        let replies = call.ops.iter().map(|op| step.apply(op)).collect();
        let clock = Some(now.as_micros() as u64);
        (Response { replies, fence: step.fence, clock, replicated: true }, step.wakes())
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
    call: &'a Call,
    now: Duration,
    fence: u64,
    /// For each line that the call read: the head that needs no wake-up, because it is not new
    /// and its key has not been freed.
    touched: BTreeMap<Key, Option<(Rank, String)>>,
}

impl Step<'_> {
    fn apply(&mut self, Op { keys, action }: &Op) -> Reply {
        match action {
            Action::Acquire { token, ttl, rank, queue, label } => {
                let stamp = self.who.stamp(*token);
                if let Some(index) = self.first_refusal(keys, &stamp, *rank) {
                    if *queue {
                        self.stand(&keys[index], Some(*rank));
                    }
                    let owns_some = keys.iter().any(|key| self.owns(key, &stamp));
                    return Reply::Refused {
                        index,
                        occupant: self.occupant(&keys[index]),
                        owns_some,
                    };
                }
                self.take_fence();
                let record = self.who.record(*token, self.now.as_millis() as u64, label);
                keys.iter().for_each(|key| self.set(key, record.clone(), *ttl));
                Reply::Done
            }
            Action::Release { token } => self.each_owned(keys, &self.who.stamp(*token), Self::free),
            Action::Renew { token, ttl } => {
                self.each_owned(keys, &self.who.stamp(*token), |step, key| {
                    if let Some(value) = step.memory.values.get_mut(key) {
                        value.expires = step.now + *ttl;
                    }
                })
            }
            Action::Stand(rank) => {
                self.stand(&keys[0], *rank);
                Reply::Done
            }
            Action::Inspect => Reply::Found(keys.iter().map(|key| self.occupant(key)).collect()),
            Action::Evict(expected) => match self.occupant(&keys[0]) {
                Some(occupant) if occupant.value == *expected => {
                    self.free(&keys[0]);
                    Reply::Done
                }
                _ => Reply::Missing(vec![0]),
            },
            Action::Mark { value, ttl } => match self.occupant(&keys[0]) {
                occupant @ Some(_) => Reply::Refused { index: 0, occupant, owns_some: false },
                None => {
                    self.set(&keys[0], value.clone().into_bytes(), *ttl);
                    Reply::Done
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
        Some(Occupant { value: Some(value.bytes.clone()), ttl: Some(value.expires - self.now) })
    }

    fn set(&mut self, key: &Key, bytes: Vec<u8>, ttl: Duration) {
        self.memory.values.insert(key.clone(), Value { bytes, expires: self.now + ttl });
    }

    fn free(&mut self, key: &Key) {
        self.memory.values.remove(key);
        if let Some(settled) = self.touched.get_mut(key) {
            *settled = None;
        }
    }

    fn each_owned(&mut self, keys: &[Key], stamp: &str, act: impl Fn(&mut Self, &Key)) -> Reply {
        let mut missing = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            if self.owns(key, stamp) { act(self, key) } else { missing.push(index) }
        }
        if missing.is_empty() { Reply::Done } else { Reply::Missing(missing) }
    }

    fn first_refusal(&self, keys: &[Key], stamp: &str, rank: Rank) -> Option<usize> {
        let me = &self.who.id;
        let is_ahead =
            |place: &Place| place.locker != *me && (place.rank, &place.locker) < (rank, me);
        keys.iter().position(|key| match self.get(key) {
            Some(_) => !self.owns(key, stamp),
            None => self.memory.lines.get(key).is_some_and(|line| line.iter().any(is_ahead)),
        })
    }

    fn take_fence(&mut self) {
        if self.fence == 0 {
            let counter = self.memory.fences.entry(self.call.slot).or_default();
            *counter = (*counter + 1).max(self.now.as_micros() as u64);
            self.fence = *counter;
        }
    }

    /// The key's line, without its expired places.
    fn line(&mut self, key: &Key) -> &mut Vec<Place> {
        let line = self.memory.lines.entry(key.clone()).or_default();
        self.touched.entry(key.clone()).or_insert_with(|| head(line));
        line.retain(|place| place.expires > self.now);
        line
    }

    fn stand(&mut self, key: &Key, rank: Option<Rank>) {
        let (locker, expires) = (self.who.id.clone(), self.now + self.memory.place_ttl);
        let line = self.line(key);
        line.retain(|place| place.locker != locker);
        line.extend(rank.map(|rank| Place { rank, locker, expires }));
        line.sort();
    }

    fn wakes(mut self) -> Vec<Wake> {
        let mut wakes = Vec::new();
        for (key, settled) in std::mem::take(&mut self.touched) {
            match self.memory.lines.get(&key).and_then(|line| head(line)) {
                None => drop(self.memory.lines.remove(&key)),
                Some(head) if Some(&head) == settled.as_ref() || self.get(&key).is_some() => {}
                Some((rank, locker)) => wakes.push(Wake { locker, key, rank }),
            }
        }
        wakes
    }
}

fn head(line: &[Place]) -> Option<(Rank, String)> {
    line.first().map(|place| (place.rank, place.locker.clone()))
}
