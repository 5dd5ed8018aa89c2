//! Orders the `lock_any` requests, the *pickers*, that have candidates in common.
//!
//! A picker's attempt claims all its candidates, and ends up with only a few. So the next picker of
//! those candidates waits until that attempt is decided. It waits here rather than in a key's
//! queue. There it would get a row in the store, which would keep other lockers' pickers from a
//! free key.
//!
//! Pickers with a common candidate form a *line*, which is named by that key. Only the first picker
//! of a line is looked at, so the cost for each picker does not grow with the line.
//!
//! **Invariant.** The first picker of each line is ready, waits for an attempt, or waits for room.

use std::collections::BTreeSet;

use foldhash::HashMap;

#[cfg(test)]
use super::waiter::Waiters;
use crate::protocol::{Key, RequestId};

/// On busy keys some attempt is always in flight, so a picker stops waiting after this many
/// attempts.
const MOST_ATTEMPTS_AWAITED: u32 = 8;

#[derive(Default)]
pub(super) struct Pickers {
    /// A line is removed when it becomes empty.
    lines: HashMap<Key, BTreeSet<RequestId>>,
    places: HashMap<RequestId, LinePlace>,
    /// Pairs of an attempt's request and a picker that waits for it.
    awaited: BTreeSet<(RequestId, RequestId)>,
    ready: BTreeSet<RequestId>,
}

struct LinePlace {
    line: Key,
    attempt: Option<RequestId>,
    attempts_awaited: u32,
}

impl Pickers {
    /// Puts a picker in the line of one of its `candidates`, if it is in no line yet and one of
    /// them has a line. Returns whether an older picker is ahead of it.
    pub(super) fn line_up<'a>(
        &mut self,
        picker: RequestId,
        mut candidates: impl Iterator<Item = &'a Key>,
    ) -> bool {
        if self.lines.is_empty() {
            return false;
        }
        let known = self.places.get(&picker).map(|place| &place.line);
        let Some(key) = known.or_else(|| candidates.find(|key| self.lines.contains_key(*key)))
        else {
            return false;
        };
        let key = key.clone();
        self.join(picker, &key);
        self.lines[&key].first() != Some(&picker)
    }

    /// Makes a picker ready once `attempt` is decided. If the picker is in no line, it starts one
    /// for `key`.
    pub(super) fn wait_for(&mut self, picker: RequestId, key: &Key, attempt: RequestId) {
        if let Some(earlier) = self.join(picker, key).attempt.replace(attempt) {
            self.awaited.remove(&(earlier, picker));
        }
        self.awaited.insert((attempt, picker));
    }

    pub(super) fn has_waited_often(&self, picker: RequestId) -> bool {
        self.places.get(&picker).is_some_and(|it| it.attempts_awaited >= MOST_ATTEMPTS_AWAITED)
    }

    /// A request's attempt has been granted or rolled back.
    pub(super) fn note_decided(&mut self, attempt: RequestId) {
        let all = (attempt, RequestId(0))..=(attempt, RequestId(u64::MAX));
        while let Some(&(_, picker)) = self.awaited.range(all.clone()).next() {
            self.awaited.remove(&(attempt, picker));
            self.places.entry(picker).and_modify(|place| place.attempts_awaited += 1);
            self.ready.insert(picker);
        }
    }

    /// Takes a request out of its line, if it is in one.
    pub(super) fn remove(&mut self, picker: RequestId) {
        // This is nearly always so, and is cheaper to check than hashing the id.
        if self.places.is_empty() {
            return;
        }
        let Some(LinePlace { line: key, attempt, .. }) = self.places.remove(&picker) else {
            return;
        };
        if let Some(attempt) = attempt {
            self.awaited.remove(&(attempt, picker));
        }
        self.ready.remove(&picker);
        let line = self.lines.get_mut(&key).expect("a picker is in the line that its place names");
        line.remove(&picker);
        match line.first() {
            Some(next) => self.ready.extend((picker < *next).then_some(*next)),
            None => drop(self.lines.remove(&key)),
        }
    }

    pub(super) fn pop_ready(&mut self) -> Option<RequestId> {
        self.ready.pop_first()
    }

    fn join(&mut self, picker: RequestId, key: &Key) -> &mut LinePlace {
        self.places.entry(picker).or_insert_with(|| {
            self.lines.entry(key.clone()).or_default().insert(picker);
            LinePlace { line: key.clone(), attempt: None, attempts_awaited: 0 }
        })
    }
}

#[cfg(test)]
impl Pickers {
    pub(super) fn check(&self, waiters: &Waiters) {
        assert_eq!(self.places.len(), self.lines.values().map(BTreeSet::len).sum());
        assert!(self.awaited.iter().all(|(attempt, _)| waiters.is_attempting(*attempt)));
        assert!(self.places.keys().all(|picker| waiters.is_picking(*picker)));
        assert!(waiters.behind_pickers().all(|picker| self.places.contains_key(&picker)));
        for first in self.lines.values().map(|line| *line.first().unwrap()) {
            let is_woken_later = self.awaited.iter().any(|(_, picker)| *picker == first);
            assert!(is_woken_later || waiters.is_awaiting_room(first), "{first:?} is stranded");
        }
    }
}
