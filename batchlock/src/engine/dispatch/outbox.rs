//! Packs parts into shared calls.
//!
//! Operations on one key run in the order they were pushed. Redirects, resends and script reloads
//! reorder calls, so two calls that name the same key are never in flight together.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::part::{Part, PendingId, SentCall, Tag};
use super::resend::{self, Resend};
use crate::engine::timers::earliest;
use crate::input::keys::Key;
use crate::store::{Action, CallKind, Fault, Slot, slot_of};

/// Keeps Redis's pauses short. One batch may still be larger.
pub(super) const KEYS_PER_CALL: usize = 1000;
/// Callers wait for these, and while Redis runs one, those answered by the last can go on.
pub(super) const KEYS_PER_LOCK_CALL: usize = 320;

pub(super) struct Outbox {
    unsent: VecDeque<Part>,
    in_flight: HashMap<Key, InFlight>,
    calls_made: usize,
    /// It has a part in each key's slot.
    prefix: String,
    /// Set for good once the server refuses a call across slots.
    is_by_slot: bool,
    resend_at: Option<Instant>,
    /// Whether packing might send something that it did not last time.
    has_changed: bool,
}

/// The latest operation on a key.
#[derive(Clone, Copy)]
struct InFlight {
    /// The number of its call.
    call: usize,
    /// Acquires run last in a call, so nothing can follow one there.
    is_acquire: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Now,
    /// Only inside the call being packed at this index, which names some of the same keys.
    With(usize),
    Later,
}

impl Outbox {
    pub(super) fn new(prefix: String) -> Self {
        Self {
            unsent: VecDeque::new(),
            in_flight: HashMap::default(),
            calls_made: 0,
            prefix,
            is_by_slot: false,
            resend_at: None,
            has_changed: false,
        }
    }

    pub(super) fn push(&mut self, part: Part) {
        self.has_changed = true;
        if !self.is_by_slot || part.tag.slot.is_some() {
            return self.unsent.push_back(part);
        }
        let mut slots = BTreeMap::<Slot, Vec<Key>>::new();
        for key in part.op.keys.iter() {
            slots.entry(slot_of(&self.prefix, key)).or_default().push(key.clone());
        }
        let in_slot = |(slot, keys)| part.with_keys(keys, Tag { slot: Some(slot), ..part.tag });
        self.unsent.extend(slots.into_iter().map(in_slot));
    }

    pub(super) fn pack(&mut self, now: Instant) -> Vec<SentCall> {
        let mut calls = Vec::<SentCall>::new();
        let mut filling = HashMap::<(CallKind, Option<Slot>), usize>::default();
        let mut held_back = HashSet::<Key>::default();
        (self.resend_at, self.has_changed) = (None, false);
        for _ in 0..self.unsent.len() {
            let Some(part) = self.unsent.pop_front() else { break };
            let (kind, Tag { slot, resend_until, not_before, .. }) = (part.kind(), part.tag);
            if resend_until.is_some_and(|until| until <= now) {
                continue;
            }
            let pause = not_before.filter(|at| now < *at);
            let turn = self.turn(&part, &calls, &held_back);
            if pause.is_some() || turn == Turn::Later {
                self.resend_at = earliest([self.resend_at, pause]);
                held_back.extend(part.ordered_keys().iter().cloned());
                self.unsent.push_back(part);
                continue;
            }
            let most_keys = if kind == CallKind::Lock { KEYS_PER_LOCK_CALL } else { KEYS_PER_CALL };
            let has_room = |call: &SentCall| {
                call.accepts(&part) && call.key_count() + part.op.keys.len() <= most_keys
            };
            let index = match (turn, filling.get(&(kind, slot))) {
                (Turn::With(index), _) => index,
                (_, Some(&index)) if has_room(&calls[index]) => index,
                _ => {
                    filling.insert((kind, slot), calls.len());
                    calls.push(SentCall::new(kind, slot, now));
                    calls.len() - 1
                }
            };
            let is_acquire = matches!(part.op.action, Action::Acquire(_));
            let latest = InFlight { call: self.calls_made + index, is_acquire };
            self.in_flight.extend(part.ordered_keys().iter().map(|key| (key.clone(), latest)));
            calls[index].add(part);
        }
        self.calls_made += calls.len();
        calls
    }

    /// Takes back a call that is no longer in flight.
    pub(super) fn finish(&mut self, sent: SentCall) -> impl Iterator<Item = Part> + use<> {
        if sent.call().kind() != CallKind::Renew {
            sent.call().keys().for_each(|key| _ = self.in_flight.remove(key));
        }
        self.recheck();
        sent.into_parts()
    }

    /// Puts a failed call's parts ahead of all others. Returns whose parts cannot go again.
    pub(super) fn requeue(
        &mut self,
        sent: SentCall,
        fault: &Fault,
        now: Instant,
    ) -> Vec<PendingId> {
        let parts: Vec<_> = self.finish(sent).collect();
        let (was_shared, mut failed) = (parts.len() > 1, Vec::new());
        let behind = std::mem::take(&mut self.unsent);
        for mut part in parts {
            match resend::plan(&mut part, fault, was_shared, now) {
                Resend::Whole => self.push(part),
                Resend::BySlot => {
                    self.is_by_slot = true;
                    self.push(part);
                }
                Resend::KeyByKey => {
                    let alone = |key: &Key| part.with_keys(vec![key.clone()], part.tag);
                    part.op.keys.iter().for_each(|key| self.push(alone(key)));
                }
                Resend::Never => failed.push(part.tag.pending),
            }
        }
        behind.into_iter().for_each(|part| self.push(part));
        failed
    }

    pub(super) fn recheck(&mut self) {
        self.has_changed |= !self.unsent.is_empty();
    }

    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub(super) fn handle_timers(&mut self, now: Instant) {
        self.has_changed |= self.resend_at.take_if(|at| *at <= now).is_some();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.resend_at
    }

    fn turn(&self, part: &Part, packing: &[SentCall], held_back: &HashSet<Key>) -> Turn {
        let keys = part.ordered_keys();
        if keys.iter().any(|key| held_back.contains(key)) {
            return Turn::Later;
        }
        let mut earlier = keys.iter().filter_map(|key| self.in_flight.get(key));
        let Some(first) = earlier.next() else { return Turn::Now };
        let can_follow = |other: &InFlight| other.call == first.call && !other.is_acquire;
        match first.call.checked_sub(self.calls_made) {
            Some(index)
                if earlier.chain([first]).all(can_follow) && packing[index].accepts(part) =>
            {
                Turn::With(index)
            }
            _ => Turn::Later,
        }
    }

    /// Nothing is left unsent without something that will bring it up again.
    #[cfg(test)]
    pub(super) fn check(&self) {
        let will_move = self.has_changed || self.resend_at.is_some() || !self.in_flight.is_empty();
        assert!(self.unsent.is_empty() || will_move);
    }
}
