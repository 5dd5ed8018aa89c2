//! The model's data, and how it runs one call. It has no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::queues::{Lifetimes, QueueEdit, Queues, Wake};
use super::restore::Ledger;
use super::value::Value;
use crate::protocol::{
    Admin, Call, Heartbeat, Holder, Identity, Key, Mode, Observation, Op, Priority, Release, Renew,
    Reply, RequestedMode, Route, SetRow, Signal, Slot, Token, Usage, Verdict,
};
use crate::stores::recovery::{Marker, Restoration};

/// The keys, the queues and the other helper keys under one prefix.
#[derive(Clone, Debug)]
pub(crate) struct Memory {
    values: BTreeMap<Key, Value>,
    queues: Queues,
    fences: BTreeMap<Option<Slot>, u64>,
    ledgers: BTreeMap<Option<Slot>, Ledger>,
    pub(super) marker: Option<Marker>,
    /// Every lock was deleted on purpose, including any that was still to be restored.
    was_cleared: bool,
    /// Expired values are removed when the map has grown to this size.
    sweep_at: usize,
}

impl Memory {
    pub(crate) fn new(lifetimes: Lifetimes) -> Self {
        let (values, fences, ledgers, marker, was_cleared) = Default::default();
        Self {
            values,
            queues: Queues::new(lifetimes),
            fences,
            ledgers,
            marker,
            was_cleared,
            sweep_at: 0,
        }
    }

    /// Runs `call` for `locker`, at the time `now` since 1970. Also returns the wake-ups to send.
    pub(crate) fn run(
        &mut self,
        locker: &Identity,
        call: &Call,
        route: Route,
        now: Duration,
    ) -> (Reply, Vec<Wake>) {
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.expires() > now);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        let queues = self.queues.open(&locker.id, route.slot, now);
        let counter = self.fences.entry(route.slot).or_default();
        let mut run = CallRun {
            values: &mut self.values,
            queues,
            counter,
            route,
            locker,
            now,
            fence: 0,
            lowest_fence: 0,
            touched: BTreeMap::new(),
            own_rows: BTreeMap::new(),
            granted_rates: BTreeSet::new(),
            messages: Vec::new(),
        };
        let verdicts = run.run(call);
        let (fence, lowest_fence, mut wakes) = (run.fence, run.lowest_fence, run.queues.save());
        let messages = run.messages;
        let is_exclusive = |key: &Key| {
            self.values
                .get(key)
                .is_some_and(|it| it.mode() == Mode::Exclusive && now < it.expires())
        };
        wakes.retain(|it| !matches!(&it.signal, Signal::Wake(key, _) if is_exclusive(key)));
        wakes.extend(messages);
        let clock = Some(now.as_micros() as u64);
        (Reply { fence, lowest_fence, clock, ..Reply::new(verdicts) }, wakes)
    }

    /// Puts back the keys that may be restored, and returns how many.
    pub(crate) fn restore(
        &mut self,
        locker: &Identity,
        restoration: &Restoration,
        slot: Option<Slot>,
        now: Duration,
    ) -> usize {
        if self.was_cleared {
            return 0;
        }
        let counter = self.fences.entry(slot).or_default();
        let mut ledger = Ledger::open(self.ledgers.remove(&slot), restoration, *counter, now);
        let restore = |lease| ledger.restore((&mut self.values, counter), locker, lease, now);
        let restored = restoration.leases.iter().map(restore).sum();
        self.ledgers.insert(slot, ledger);
        restored
    }

    pub(super) fn highest_fence(&self) -> u64 {
        self.fences.values().copied().max().unwrap_or(0)
    }

    /// Drops a key, as a full server does. Returns whether it was there.
    #[cfg(test)]
    pub(crate) fn drop_key(&mut self, key: &Key) -> bool {
        self.values.remove(key).is_some()
    }

    /// Removes every lock and queue. The fence counters stay: a real server's clock would carry new
    /// fences past them, but a paused test clock would not.
    pub(crate) fn clear(&mut self) {
        self.was_cleared = true;
        self.values.clear();
        self.queues.clear();
    }

    pub(crate) fn scan(&self, prefix: &str, limit: usize, now: Duration) -> Vec<Key> {
        let live = self.values.iter().filter(|(_, value)| value.expires() > now);
        live.map(|(key, _)| key)
            .filter(|key| key.starts_with(prefix))
            .take(limit)
            .cloned()
            .collect()
    }
}

/// One call in progress.
pub(super) struct CallRun<'a> {
    pub(super) values: &'a mut BTreeMap<Key, Value>,
    pub(super) queues: QueueEdit<'a>,
    pub(super) counter: &'a mut u64,
    pub(super) route: Route,
    pub(super) locker: &'a Identity,
    pub(super) now: Duration,
    pub(super) fence: u64,
    pub(super) lowest_fence: u64,
    /// The latest thing that the call has done to each key.
    pub(super) touched: BTreeMap<Key, Touch>,
    /// For each key, the priority of the row that a refusal has posted.
    pub(super) own_rows: BTreeMap<Key, Priority>,
    pub(super) granted_rates: BTreeSet<Key>,
    /// The won bids and the probes to publish.
    pub(super) messages: Vec<Wake>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Touch {
    /// An exclusive lease has released it.
    Freed,
    /// It was taken exclusively, or a refusal has posted a row for it.
    Decided,
}

impl CallRun<'_> {
    fn run(&mut self, call: &Call) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        match call {
            Call::Lock { releases, rows, acquires } => {
                verdicts.extend(releases.iter().map(|op| self.release(&op.keys, &op.action)));
                for Op { keys, action } in rows {
                    self.set_row(&keys[0], *action);
                    verdicts.push(Verdict::Done);
                }
                verdicts.extend(acquires.iter().map(|op| self.acquire(&op.keys, &op.action)));
                self.merge_rates();
                for (Op { keys, action }, verdict) in
                    rows.iter().zip(&mut verdicts[releases.len()..])
                {
                    if let SetRow::PostUnlessTaken(priority) = *action
                        && self.touched.get(&keys[0]) != Some(&Touch::Decided)
                    {
                        self.queues.post(&keys[0], priority, true);
                        *verdict = Verdict::Posted;
                    }
                }
            }
            Call::Renew(ops) => {
                verdicts.extend(ops.iter().map(|op| self.renew(&op.keys, &op.action)))
            }
            Call::Heartbeat(ops) => {
                let was_alive = self.queues.heartbeat(&self.locker.process);
                for Op { keys, action } in ops {
                    let observations =
                        (0..keys.len()).filter_map(|it| self.look_at(keys, it, action));
                    verdicts.push(Verdict::Observed {
                        was_alive,
                        observations: observations.collect(),
                    });
                }
            }
            Call::Probe(ops) => {
                verdicts.extend(ops.iter().map(|op| self.probe(&op.keys, &op.action)))
            }
            Call::Admin(ops) => {
                verdicts.extend(ops.iter().map(|op| self.admin(&op.keys, &op.action)))
            }
        }
        verdicts
    }

    fn set_row(&mut self, key: &Key, change: SetRow) {
        match change {
            SetRow::Post(priority) => self.queues.post(key, priority, true),
            SetRow::PostUnlessTaken(priority) => self.queues.withdraw(key, priority),
            SetRow::Withdraw { priority, is_last } => {
                self.queues.withdraw(key, priority);
                if is_last {
                    self.queues.remove_heartbeat();
                }
            }
        }
    }

    fn look_at(
        &mut self,
        keys: &[Key],
        index: usize,
        heartbeat: &Heartbeat,
    ) -> Option<Observation> {
        let (key, timed) = (&keys[index], heartbeat.timed.get(index));
        let wanted = timed.copied().unwrap_or(RequestedMode::Exclusive);
        let usage = self.usage(key, wanted);
        if usage != Usage::Free && timed.is_none() {
            return None;
        }
        let in_the_way = self.get(key).filter(|_| !wanted.is_compatible(usage));
        let ttl = in_the_way.map(|value| value.next_change(wanted, self.now) - self.now);
        let is_near = ttl.is_none_or(|ttl| ttl <= heartbeat.near);
        let is_next = is_near && !self.queues.has_someone_ahead(key, None);
        Some(Observation { index, usage, ttl, is_next })
    }

    fn release(&mut self, keys: &[Key], Release { token, mode, .. }: &Release) -> Verdict {
        let verdict = self.each_owned(keys, *token, |run, key, owner| {
            if run.values.get_mut(key).is_some_and(|value| !value.remove_share(owner)) {
                run.values.remove(key);
            }
            run.touched.extend((*mode == Mode::Exclusive).then(|| (key.clone(), Touch::Freed)));
            run.note_freed(key);
        });
        if let (Verdict::Missing(missed), Mode::Exclusive, true) =
            (&verdict, mode, self.route.has_helpers)
        {
            missed.iter().for_each(|position| self.queues.withdraw_bid(&keys[*position]));
        }
        verdict
    }

    fn renew(&mut self, keys: &[Key], Renew { token, ttl, fence, .. }: &Renew) -> Verdict {
        *self.counter = (*self.counter).max(*fence);
        self.each_owned(keys, *token, |run, key, owner| {
            run.values
                .entry(key.clone())
                .and_modify(|it| it.extend(owner, run.now + *ttl, run.now));
        })
    }

    fn admin(&mut self, keys: &[Key], admin: &Admin) -> Verdict {
        let (key, now) = (&keys[0], self.now);
        match admin {
            Admin::Inspect => {
                let holders = |key| self.get(key).map_or_else(Vec::new, |it| it.holders(key, now));

                Verdict::Found(keys.iter().map(holders).collect())
            }
            Admin::ReadQueue => Verdict::Queued(self.queues.others(key)),
            Admin::Free(holders) => {
                if !self.values.get_mut(key).is_some_and(|value| value.remove_holders(holders, now))
                {
                    return Verdict::Missing(vec![0]);
                }
                self.note_freed(key);
                Verdict::Done
            }
            Admin::TrySet { value, ttl } => match self.one_holder(key, RequestedMode::Exclusive) {
                None => {
                    self.values
                        .insert(key.clone(), Value::plain(value.as_bytes().into(), now + *ttl));
                    Verdict::Done
                }
                holder => {
                    let usage = self.usage(key, RequestedMode::Exclusive);
                    Verdict::Refused {
                        index: 0,
                        holder,
                        usage,
                        owns_some: false,
                        is_first: false,
                        has_row: false,
                        has_bid: false,
                    }
                }
            },
        }
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Value> {
        self.values.get(key).filter(|value| value.expires() > self.now)
    }

    pub(super) fn usage(&self, key: &Key, wanted: RequestedMode) -> Usage {
        self.values.get(key).map_or(Usage::Free, |value| value.usage(wanted, self.now))
    }

    pub(super) fn one_holder(&self, key: &Key, wanted: RequestedMode) -> Option<Box<Holder>> {
        self.get(key).map(|value| value.one_holder(key, wanted, self.now).into())
    }

    pub(super) fn owns(&self, key: &Key, owner: &str) -> bool {
        self.values.get(key).is_some_and(|value| value.has(owner, self.now))
    }

    pub(super) fn note_freed(&mut self, key: &Key) {
        if self.route.has_helpers {
            self.queues.note_freed(key);
        }
    }

    fn each_owned(
        &mut self,
        keys: &[Key],
        token: Token,
        act: impl Fn(&mut Self, &Key, &str),
    ) -> Verdict {
        let (owner, mut missing) = (self.locker.owner(token), Vec::new());
        for (index, key) in keys.iter().enumerate() {
            if self.owns(key, &owner) { act(self, key, &owner) } else { missing.push(index) }
        }
        Verdict::missing(missing)
    }
}
