//! Packs operations into shared calls, and sends them again when a call fails.
//!
//! Operations on one key run in the order they were pushed. Redirects, resends and script reloads
//! reorder calls, so two calls that name the same key are never in flight together. Renewals are
//! exempt: they are right in any order, and must not wait.

mod landing;
mod parcel;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use foldhash::{HashMap, HashSet};

pub(crate) use self::landing::Outcome;
pub(crate) use self::parcel::Flight;
use self::parcel::{Lane, Tag};
pub(super) use self::parcel::{Parcel, Sender};
use super::timers::earliest;
use crate::input::keys::Key;
use crate::store::{Call, Slot, Stage};

/// Keeps Redis's pauses short. One batch may still be larger.
const KEYS_PER_CALL: usize = 1000;

pub(crate) type SlotOf = Box<dyn Fn(&str) -> Slot + Send>;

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
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Now,
    /// Only inside the call being packed at this index, which names some of the same keys.
    With(usize),
    Later,
}
