//! Packs operations into shared calls, and sends them again when a call fails.
//!
//! Operations on one key run in the order they were pushed. Redirects, resends and script reloads
//! reorder calls, so two calls that name the same key are never in flight together. Renewals are
//! exempt: they are right in any order, and must not wait.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::Id;
use super::timers::earliest;
use crate::Result;
use crate::keys::Key;
use crate::store::{Action, Call, Fault, Op, Reply, Response, Slot, Stage};

/// Keeps Redis's pauses short. One batch may still be larger.
const KEYS_PER_CALL: usize = 1000;
const RESEND_STEP: Duration = Duration::from_millis(10);
const MAX_RESEND_PAUSE: Duration = Duration::from_millis(100);

pub(crate) type SlotOf = Box<dyn Fn(&str) -> Slot + Send>;

/// Who gets an operation's answer.
#[derive(Clone, Copy)]
pub(super) enum Sender {
    Waiter(Id),
    Hold(Id),
    Receipt(u64),
}

pub(super) struct Parcel {
    op: Op,
    tag: Tag,
}

#[derive(Clone, Copy)]
struct Tag {
    sender: Sender,
    slot: Option<Slot>,
    /// By then its sender has stopped waiting for it.
    give_up_at: Instant,
    not_before: Option<Instant>,
    failures: u32,
    may_have_run: bool,
    packing: Packing,
}

#[derive(Clone, Copy, PartialEq)]
enum Packing {
    Shared,
    Alone,
    /// Alone, and without helper keys.
    Bare,
}

/// Only operations of one lane share a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    Locks,
    Renewals,
    Errands,
}

/// A call on its way to the store and back.
pub(crate) struct Flight {
    pub(crate) call: Call,
    pub(super) sent: Instant,
    tags: Vec<Tag>,
    lane: Lane,
    key_count: usize,
}

/// An operation, or the part of one that fell in one slot, and its answer.
pub(crate) struct Outcome {
    pub(crate) op: Op,
    pub(crate) answer: Answer,
}

pub(crate) struct Answer {
    pub(crate) reply: Reply,
    /// An earlier copy of the operation may have run too.
    pub(crate) repeated: bool,
    pub(crate) replicated: bool,
    pub(super) fence: u64,
    pub(super) clock: Option<u64>,
    pub(super) sent: Instant,
}

pub(super) struct Outbox {
    queue: VecDeque<Parcel>,
    /// For each key, the number of the call in flight that names it, and its latest stage there.
    in_flight: HashMap<Key, (usize, Stage)>,
    calls_made: usize,
    slot_of: SlotOf,
    /// Set for good once the server refuses a call across slots.
    by_slot: bool,
    resend_at: Option<Instant>,
}

impl Parcel {
    pub(super) fn new(op: Op, sender: Sender, give_up_at: Instant) -> Self {
        let tag = Tag {
            sender,
            slot: None,
            give_up_at,
            not_before: None,
            failures: 0,
            may_have_run: false,
            packing: Packing::Shared,
        };
        Self { op, tag }
    }

    fn lane(&self) -> Lane {
        match self.op.action.stage() {
            Stage::Release | Stage::Stand | Stage::Acquire => Lane::Locks,
            Stage::Renew => Lane::Renewals,
            Stage::Errand => Lane::Errands,
        }
    }

    /// The keys for which it must keep its turn.
    fn ordered_keys(&self) -> &[Key] {
        if self.lane() == Lane::Renewals { &[] } else { &self.op.keys }
    }

    fn part(&self, keys: Vec<Key>, tag: Tag) -> Self {
        Self { op: Op { keys: keys.into(), action: self.op.action.clone() }, tag }
    }
}

impl Flight {
    fn accepts(&self, parcel: &Parcel) -> bool {
        self.lane == parcel.lane()
            && self
                .tags
                .iter()
                .take(1)
                .chain([&parcel.tag])
                .all(|tag| tag.packing == Packing::Shared)
    }

    fn add(&mut self, Parcel { op, tag }: Parcel) {
        self.call.helpers |= op.action.uses_helpers() && tag.packing != Packing::Bare;
        self.key_count += op.keys.len();
        let position =
            self.call.ops.partition_point(|earlier| earlier.action.stage() <= op.action.stage());
        self.call.ops.insert(position, op);
        self.tags.insert(position, tag);
    }
}

impl Outcome {
    pub(super) fn missing_keys(&self) -> impl Iterator<Item = &Key> {
        let positions =
            if let Reply::Missing(positions) = &self.answer.reply { &positions[..] } else { &[] };
        positions.iter().map(|position| &self.op.keys[*position])
    }
}

impl Outbox {
    pub(super) fn new(slot_of: SlotOf) -> Self {
        let (queue, in_flight) = Default::default();
        Self { queue, in_flight, calls_made: 0, slot_of, by_slot: false, resend_at: None }
    }

    pub(super) fn push(&mut self, parcel: Parcel) {
        if !self.by_slot || parcel.tag.slot.is_some() {
            return self.queue.push_back(parcel);
        }
        let mut slots = BTreeMap::<Slot, Vec<Key>>::new();
        for key in parcel.op.keys.iter() {
            slots.entry((self.slot_of)(key)).or_default().push(key.clone());
        }
        self.queue.extend(
            slots
                .into_iter()
                .map(|(slot, keys)| parcel.part(keys, Tag { slot: Some(slot), ..parcel.tag })),
        );
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.resend_at
    }

    /// Everything that can go now, in as few calls as the order allows.
    pub(super) fn pack(&mut self, now: Instant) -> Vec<Flight> {
        let mut flights = Vec::<Flight>::new();
        let mut filling = HashMap::<(Lane, Option<Slot>), usize>::default();
        let mut held_back = HashSet::<Key>::default();
        self.resend_at = None;
        for _ in 0..self.queue.len() {
            let Some(parcel) = self.queue.pop_front() else { break };
            let (lane, Tag { slot, give_up_at, not_before, .. }) = (parcel.lane(), parcel.tag);
            if give_up_at <= now && lane != Lane::Renewals {
                continue;
            }
            let pause = not_before.filter(|at| now < *at);
            let turn = self.turn(&parcel, &flights, &held_back);
            if pause.is_some() || turn == Turn::Later {
                self.resend_at = earliest([self.resend_at, pause]);
                held_back.extend(parcel.ordered_keys().iter().cloned());
                self.queue.push_back(parcel);
                continue;
            }
            let has_room = |flight: &Flight| {
                flight.accepts(&parcel) && flight.key_count + parcel.op.keys.len() <= KEYS_PER_CALL
            };
            let index = match (turn, filling.get(&(lane, slot))) {
                (Turn::With(index), _) => index,
                (_, Some(&index)) if has_room(&flights[index]) => index,
                _ => {
                    filling.insert((lane, slot), flights.len());
                    let call = Call { slot, helpers: false, ops: Vec::new() };
                    flights.push(Flight { call, sent: now, tags: Vec::new(), lane, key_count: 0 });
                    flights.len() - 1
                }
            };
            let naming = (self.calls_made + index, parcel.op.action.stage());
            self.in_flight.extend(parcel.ordered_keys().iter().map(|key| (key.clone(), naming)));
            flights[index].add(parcel);
        }
        self.calls_made += flights.len();
        flights
    }

    fn turn(&self, parcel: &Parcel, packing: &[Flight], held_back: &HashSet<Key>) -> Turn {
        let keys = parcel.ordered_keys();
        if keys.iter().any(|key| held_back.contains(key)) {
            return Turn::Later;
        }
        let mut calls = keys.iter().filter_map(|key| self.in_flight.get(key));
        let Some(first @ (call, _)) = calls.next() else { return Turn::Now };
        // Acquires run last in a call, so nothing can follow one there.
        let can_follow =
            |(other, stage): &(usize, Stage)| other == call && *stage != Stage::Acquire;
        match call.checked_sub(self.calls_made) {
            Some(index)
                if calls.chain([first]).all(can_follow) && packing[index].accepts(parcel) =>
            {
                Turn::With(index)
            }
            _ => Turn::Later,
        }
    }

    /// Returns the operations that are over, for better or worse. The rest are queued again.
    pub(super) fn land(
        &mut self,
        flight: Flight,
        result: Result<Response, Fault>,
        now: Instant,
    ) -> Vec<(Sender, Op, Result<Answer>)> {
        let Flight { call, tags, sent, .. } = flight;
        let parcels: Vec<_> =
            call.ops.into_iter().zip(tags).map(|(op, tag)| Parcel { op, tag }).collect();
        for key in parcels.iter().flat_map(Parcel::ordered_keys) {
            self.in_flight.remove(key);
        }
        let Response { replies, fence, clock, replicated } = match result {
            Ok(response) => response,
            Err(fault) => {
                let failed = self.requeue(parcels, &fault, now);
                return failed
                    .into_iter()
                    .map(|Parcel { op, tag }| (tag.sender, op, Err(fault.error())))
                    .collect();
            }
        };
        let answer = |(Parcel { op, tag }, reply)| {
            (
                tag.sender,
                op,
                Ok(Answer { reply, repeated: tag.may_have_run, replicated, fence, clock, sent }),
            )
        };
        parcels.into_iter().zip(replies).map(answer).collect()
    }

    /// Puts a failed call's operations at the front of the queue. Returns those that cannot go again.
    fn requeue(&mut self, parcels: Vec<Parcel>, fault: &Fault, now: Instant) -> Vec<Parcel> {
        let behind = std::mem::take(&mut self.queue);
        let was_shared = parcels.len() > 1;
        let mut failed = Vec::new();
        for mut parcel in parcels {
            let (action, tag) = (&parcel.op.action, &mut parcel.tag);
            // The store looks no different after an eviction that ran and a new foreign holder.
            let is_repeatable =
                !matches!(action, Action::Evict(_)) || matches!(fault, Fault::NotRun(_));
            tag.may_have_run |= !matches!(fault, Fault::NotRun(_) | Fault::CrossSlot);
            match fault {
                Fault::CrossSlot if tag.slot.is_none() => {
                    self.by_slot = true;
                    self.push(parcel);
                }
                Fault::Migrating if action.works_key_by_key() && tag.packing != Packing::Bare => {
                    let tag = Tag { packing: Packing::Bare, ..*tag };
                    self.queue.extend(
                        parcel.op.keys.iter().map(|key| parcel.part(vec![key.clone()], tag)),
                    );
                }
                // One caller's fault must not fail the others.
                Fault::Rejected(_) if was_shared && is_repeatable => {
                    tag.packing = Packing::Alone;
                    self.push(parcel);
                }
                Fault::NotRun(_) | Fault::Unanswered(_) | Fault::Migrating
                    if is_repeatable && !matches!(action, Action::Renew { .. }) =>
                {
                    tag.not_before =
                        Some(now + RESEND_STEP.saturating_mul(tag.failures).min(MAX_RESEND_PAUSE));
                    tag.failures = tag.failures.saturating_add(1);
                    self.push(parcel);
                }
                _ => failed.push(parcel),
            }
        }
        behind.into_iter().for_each(|parcel| self.push(parcel));
        failed
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Now,
    /// Only inside the call being packed at this index, which names some of the same keys.
    With(usize),
    Later,
}
