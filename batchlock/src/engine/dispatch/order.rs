//! Keeps the operations on each key in the order that they came.
//!
//! Redirects, resends and script reloads reorder calls, so two calls that name the same key are
//! never in flight together. A part waits only for the last one before it on each of its keys, and
//! is looked at again only when one of those moves.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::part::{Part, TurnId};
use crate::input::keys::{Key, Keys};

#[derive(Default)]
pub(super) struct Order {
    latest: HashMap<Key, TurnId>,
    /// For each key, the latest turn that changes this locker's row in its queue.
    latest_row: HashMap<Key, TurnId>,
    turns: HashMap<TurnId, Turn>,
    issued: u64,
}

#[derive(Default)]
struct Turn {
    keys: Keys,
    /// How many unfinished parts share it: one, unless that was split on its way.
    parts: usize,
    /// How many unfinished turns it waits for.
    waits: usize,
    /// The number of a call, and how many of those turns are in it.
    waits_in_call: (usize, usize),
    followers: SmallVec<[TurnId; 2]>,
    held_back: Vec<Part>,
}

impl Order {
    /// A turn after all that name any of the part's keys so far.
    pub(super) fn enter(&mut self, part: &Part) -> TurnId {
        self.issued += 1;
        let (id, keys, mut waits) = (TurnId(self.issued), &part.op.keys, 0);
        if part.is_row() {
            self.latest_row.insert(keys[0].clone(), id);
        }
        for earlier in keys.iter().filter_map(|key| self.latest.insert(key.clone(), id)) {
            let followers = &mut self.turns.get_mut(&earlier).expect(UNFINISHED).followers;
            if followers.last() != Some(&id) {
                followers.push(id);
                waits += 1;
            }
        }
        self.turns.insert(id, Turn { keys: keys.clone(), parts: 1, waits, ..Turn::default() });
        id
    }

    /// Whether it changes a row that a later part will change again.
    pub(super) fn is_superseded(&self, part: &Part) -> bool {
        part.is_row() && self.latest_row.get(&part.op.keys[0]) != part.tag.turn.as_ref()
    }

    /// Keeps a part until its turn, or gives it back if that is now.
    pub(super) fn hold_back(&mut self, part: Part) -> Option<Part> {
        match part.tag.turn.map(|id| self.turn(id)).filter(|turn| turn.waits > 0) {
            Some(turn) => turn.held_back.push(part),
            None => return Some(part),
        }
        None
    }

    /// One of the turn's parts has become `count`.
    pub(super) fn split(&mut self, id: TurnId, count: usize) {
        self.turn(id).parts += count - 1;
    }

    /// This turn's part has joined the call `number`. Gives up each part that now waits for nothing
    /// outside that call, and `fits` behind each of those that it waits for. Their arguments use up
    /// the `room` that the call has left.
    pub(super) fn take_followers(
        &mut self,
        id: TurnId,
        number: usize,
        room: &mut usize,
        fits: impl Fn(&Part, &Self) -> bool,
    ) -> Vec<Part> {
        let (Turn { parts, followers, .. }, mut taken) = (self.turn(id), Vec::new());
        for follower in if *parts == 1 { followers.clone() } else { SmallVec::new() } {
            let Turn { held_back, parts, .. } = &self.turns[&follower];
            let size: usize = held_back.iter().map(Part::argument_count).sum();
            if *parts != 1 || size > *room || !held_back.iter().all(|part| fits(part, self)) {
                continue;
            }
            let Turn { waits, waits_in_call, held_back, .. } = self.turn(follower);
            let so_far = if waits_in_call.0 == number { waits_in_call.1 } else { 0 };
            *waits_in_call = (number, so_far + 1);
            if so_far + 1 == *waits {
                taken.append(held_back);
                *room -= size;
            }
        }
        taken
    }

    /// One of the turn's parts is done with. Gives up the parts whose turn it is now.
    pub(super) fn finish(&mut self, id: TurnId) -> Vec<Part> {
        let Entry::Occupied(mut turn) = self.turns.entry(id) else { panic!("{UNFINISHED}") };
        turn.get_mut().parts -= 1;
        let (mut next, 0) = (Vec::new(), turn.get().parts) else { return Vec::new() };
        let Turn { keys, followers, .. } = turn.remove();
        if let Some(key) = keys.first().filter(|key| self.latest_row.get(*key) == Some(&id)) {
            self.latest_row.remove(key);
        }
        for key in keys.iter() {
            if let Some((key, later)) = self.latest.remove_entry(key).filter(|it| it.1 != id) {
                self.latest.insert(key, later);
            }
        }
        for follower in followers {
            // One that shared its call may have finished just before it.
            let Some(turn) = self.turns.get_mut(&follower) else { continue };
            turn.waits -= 1;
            if turn.waits == 0 {
                next.append(&mut turn.held_back);
            }
        }
        next
    }

    fn turn(&mut self, id: TurnId) -> &mut Turn {
        self.turns.get_mut(&id).expect(UNFINISHED)
    }
}

#[cfg(test)]
impl Order {
    /// Checks that each wait will end, and returns the parts that are held back.
    pub(super) fn check(&self) -> impl Iterator<Item = &Part> {
        let mut waits = HashMap::<TurnId, usize>::default();
        let followers = self.turns.values().flat_map(|turn| &turn.followers);
        followers.for_each(|id| *waits.entry(*id).or_default() += 1);
        for (id, turn) in &self.turns {
            assert_eq!(turn.waits, waits.get(id).copied().unwrap_or(0));
            assert!(turn.waits > 0 || turn.held_back.is_empty());
        }
        let mut latest = self.latest.iter().chain(&self.latest_row);
        assert!(latest.all(|(key, id)| self.turns[id].keys.contains(key)));
        self.turns.values().flat_map(|turn| &turn.held_back)
    }
}

const UNFINISHED: &str = "a turn lasts until its last part is finished";
