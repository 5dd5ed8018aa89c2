//! The one table: for each key in use in this process, its stack of claims and its line.

use std::collections::BTreeSet;
use std::collections::hash_map;
use std::time::Instant;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Id;
use super::ticket::Ticket;
use crate::Holder;
use crate::input::keys::Key;
use crate::store::Rank;

#[derive(Default)]
pub(super) struct Table {
    entries: HashMap<Key, Entry>,
    /// Keys whose first waiter may be able to move.
    changed: BTreeSet<Key>,
    /// Keys whose line may differ from the store's.
    unposted: BTreeSet<Key>,
}

#[derive(Default)]
pub(super) struct Entry {
    /// The last claim uses the key. Under it lie its lenders, and under those, lost holds.
    pub(super) claims: SmallVec<[Claim; 1]>,
    /// Boxed, because most keys never have one.
    pub(super) line: Option<Box<Line>>,
    /// A wake-up has come since the latest attempt on this key began.
    pub(super) woken: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) request: Id,
    /// The request whose token is on the key: `request` itself, unless it borrows.
    pub(super) owner: Id,
}

#[derive(Default)]
pub(super) struct Line {
    pub(super) waiters: BTreeSet<Ticket>,
    pub(super) refusal: Option<Refusal>,
    /// This locker's place in the store's line, as far as we know.
    pub(super) posted: Option<Rank>,
    pub(super) repost_at: Option<Instant>,
    pub(super) timer: Option<Instant>,
}

/// The store's latest no. It stands for the whole line, so many waiters cost no more than one.
pub(super) struct Refusal {
    pub(super) rank: Rank,
    pub(super) holder: Option<Holder>,
    pub(super) asked_at: Instant,
    pub(super) retry_at: Instant,
}

impl Table {
    pub(super) fn get(&self, key: &Key) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub(super) fn entry(&mut self, key: &Key) -> &mut Entry {
        self.entries.entry(key.clone()).or_default()
    }

    /// The key's line, for a change that the store may need to hear of.
    pub(super) fn line(&mut self, key: &Key) -> &mut Line {
        self.unposted.insert(key.clone());
        self.entry(key).line.get_or_insert_default()
    }

    /// Has the key's line looked at again, if it has one.
    pub(super) fn touch(&mut self, key: &Key) {
        if self.get(key).is_some_and(|entry| entry.line.is_some()) {
            self.changed.insert(key.clone());
        }
    }

    pub(super) fn leave(&mut self, key: &Key, ticket: Ticket) {
        self.line(key).waiters.remove(&ticket);
        self.touch(key);
    }

    /// Drops `request`'s claim. Returns the key's owner if nothing uses its token there any more.
    pub(super) fn unclaim(&mut self, key: &Key, request: Id) -> Option<Id> {
        let hash_map::Entry::Occupied(mut slot) = self.entries.entry(key.clone()) else {
            return None;
        };
        let entry = slot.get_mut();
        let position = entry.claims.iter().rposition(|claim| claim.request == request)?;
        let owner = entry.claims.remove(position).owner;
        let in_use = entry.claims.iter().any(|claim| claim.owner == owner);
        if entry.line.is_some() {
            self.changed.insert(key.clone());
        } else if entry.claims.is_empty() {
            slot.remove();
        }
        (!in_use).then_some(owner)
    }

    pub(super) fn drop_line(&mut self, key: &Key) {
        let entry = self.entry(key);
        entry.line = None;
        if entry.claims.is_empty() {
            self.entries.remove(key);
        }
    }

    /// Acts as if every key had been sent a wake-up.
    pub(super) fn wake_all(&mut self) {
        for (key, entry) in &mut self.entries {
            entry.woken = true;
            if let Some(line) = &mut entry.line {
                line.refusal = None;
                self.changed.insert(key.clone());
            }
        }
    }

    pub(super) fn pop_changed(&mut self) -> Option<Key> {
        let key = self.changed.pop_first()?;
        self.unposted.insert(key.clone());
        Some(key)
    }

    pub(super) fn take_unposted(&mut self) -> BTreeSet<Key> {
        std::mem::take(&mut self.unposted)
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
