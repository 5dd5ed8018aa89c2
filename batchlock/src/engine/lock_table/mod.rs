//! Each key's claims and local queue, and whether it is kept.
//!
//! **Invariant.** The live claims on a key fit together: they have one mode in the store, and those
//! under one lease are readers, or each borrowed from the one before.
//!
//! [`LockTable::blocker`] is the one rule for granting, for every mode. It is the store's rule too:
//! a key goes only to the first in its queue, once it has room for the way that one wants it. A
//! ticket never gets later, so in time each waiter is the oldest.

#[cfg(test)]
mod check;
mod claim_set;
mod claiming;
mod claims;
mod entry;
mod keeping;
mod queue;
mod refusing;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

pub(super) use self::claiming::{Asked, Blocker, Dropped, Lenders, Tokens};
use self::entry::Entry;
use self::keeping::Keeping;
use self::queue::Place;
pub(super) use self::refusing::Refusal;
use super::request::{Ancestors, Request, RequestId};
use super::ticket::Ticket;
use super::timers::{Timers, earliest};
use crate::input::keys::{Key, Keys};
use crate::store::{Rank, Way, Ways};

#[derive(Default)]
pub(super) struct LockTable {
    entries: HashMap<Key, Entry>,
    keeping: Keeping,
    /// The waiters that are in a queue.
    entrants: HashMap<RequestId, Entrant>,
    /// When each refusal lapses.
    retries: Timers<Key>,
    /// When each key's queue alone has kept a nested waiter back for too long.
    idle: Timers<Key>,
    /// Keys whose next waiter may be able to move.
    changed: BTreeSet<Key>,
    /// Keys whose watchers may have an answer.
    alerted: BTreeSet<Key>,
    /// Waiters that may be able to move.
    ready: BTreeSet<Ticket>,
    /// Keys whose queue may have a new head, or be empty.
    touched: BTreeSet<Key>,
}

struct Entrant {
    queues: Keys,
    ways: Ways,
    ancestors: Ancestors,
    patience: Option<Duration>,
    may_wait: bool,
}

/// A waiter, as far as the rule for granting needs to know it.
pub(super) struct Applicant<'a> {
    pub(super) ticket: Ticket,
    pub(super) request: &'a Request,
    /// For a nested request that may yet pass the queue: how long mere waiters may hold it back.
    pub(super) patience: Option<Duration>,
    /// It does not accept the refusal of an attempt that began before this.
    pub(super) needs_refusal_since: Option<Instant>,
}

/// The first of those in a key's queue who must have it from the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Head {
    pub(super) rank: Rank,
    pub(super) way: Way,
    /// Without a row, it could be passed by other lockers' later waiters, or wait long unseen.
    pub(super) needs_row: bool,
    pub(super) is_refused: bool,
    /// Someone here may have the key while it exists, so a beat must see how it is held.
    pub(super) wants_usage: bool,
}

impl LockTable {
    /// That of the first waiter for `key`. A resume is ahead of all, but waits for no holder.
    pub(super) fn first_rank(&self, key: &Key) -> Option<Rank> {
        let mut tickets = self.entries.get(key)?.queue.as_ref()?.tickets();
        tickets.find(|it| **it != Ticket::foremost(it.id)).map(|it| it.rank)
    }

    /// Whether those who want `key` this `way` wait for a holder, and not just for attempts.
    pub(super) fn has_met_a_holder(&self, key: &Key, way: Way) -> bool {
        let queue = self.entries.get(key).and_then(|it| it.queue.as_ref());
        queue.is_some_and(|queue| queue.has_met_a_holder(way))
    }

    /// Puts a waiter in the queues of `keys`, and takes it out of any others.
    pub(super) fn enqueue(&mut self, applicant: &Applicant, keys: &Keys) {
        let Applicant { ticket, request, patience, .. } = *applicant;
        // `==` alone would walk a large batch each time that it is looked at.
        let is_there = |it: &Entrant| Arc::ptr_eq(&it.queues, keys) || it.queues == *keys;
        if self.entrants.get(&ticket.id).is_some_and(is_there) {
            return;
        }
        self.dequeue(ticket);
        let (ways, ancestors) = (request.ways.clone(), request.lenders().clone());
        let may_wait = request.may_wait();
        for key in keys.iter() {
            let entry = self.entries.entry(key.clone()).or_default();
            let lender = entry.claims.lender(key, &ancestors).map(|lender| lender.request);
            let (usage, queue) = (entry.claims.usage(), entry.queue_mut());
            queue.meet(usage);
            queue.add(Place { ticket, way: ways.of(key), patience, may_wait }, lender);
            match patience {
                Some(_) => _ = self.changed.insert(key.clone()),
                None => self.touch(key),
            }
        }
        self.entrants.insert(
            ticket.id,
            Entrant { queues: keys.clone(), ways, ancestors, patience, may_wait },
        );
    }

    /// Forgets a waiter, whether or not it is in a queue.
    pub(super) fn dequeue(&mut self, ticket: Ticket) {
        self.ready.remove(&ticket);
        let Some(Entrant { queues, ways, patience, may_wait, .. }) =
            self.entrants.remove(&ticket.id)
        else {
            return;
        };
        for key in queues.iter() {
            let entry = self.entries.get_mut(key).expect(QUEUED);
            let place = Place { ticket, way: ways.of(key), patience, may_wait };
            let was_first = entry.queue_mut().remove(place);
            // With no attempt to end, they were watching this waiter.
            if was_first && !entry.claims.has_attempts() {
                entry.alert_watchers(key, &mut self.alerted);
            }
            self.changed.insert(key.clone());
        }
    }

    /// Makes a waiter in `key`'s queue ready once an attempt on that key is decided, or its first
    /// waiter leaves.
    pub(super) fn watch(&mut self, key: &Key, ticket: Ticket) {
        self.entries.get_mut(key).expect(QUEUED).queue_mut().watch(ticket);
    }

    /// Has the store show that `key` is waited for, while this waiter in its queue or an older one is.
    pub(super) fn show(&mut self, key: &Key, ticket: Ticket) {
        let queue = self.entries.get_mut(key).expect(QUEUED).queue_mut();
        if queue.shown < Some(ticket) {
            queue.shown = Some(ticket);
            self.touch(key);
        }
    }

    pub(super) fn recheck(&mut self, ticket: Ticket) {
        self.ready.insert(ticket);
    }

    /// The oldest waiter that may be able to move.
    pub(super) fn pop_ready(&mut self, now: Instant) -> Option<RequestId> {
        while let Some(key) = self.retries.due(now) {
            self.lift_refusal(&key, true);
        }
        while let Some(key) = self.changed.pop_first() {
            let entry = self.entries.get_mut(&key).expect(QUEUED);
            let lenders = std::mem::take(&mut entry.queue_mut().stirred).into_iter().map(Some);
            self.ready.extend(lenders.chain([None]).filter_map(|lender| entry.next(lender)));
            let least_patient = entry.held_back().filter_map(BTreeSet::first).min().copied();
            let queue = entry.queue_mut();
            match least_patient {
                Some((patience, _)) => self.idle.hasten(&key, &mut queue.idle, now + patience),
                None => self.idle.set(&key, &mut queue.idle, None),
            }
            self.touch(&key);
        }
        // Last, so that those who are next in line have begun their attempts.
        while self.ready.is_empty()
            && let Some(key) = self.alerted.pop_first()
        {
            self.ready
                .extend(self.entries.get_mut(&key).into_iter().flat_map(Entry::take_watchers));
        }
        self.ready.pop_first().map(|ticket| ticket.id)
    }

    /// The nested waiters for a key that only its queue has kept from them for too long. Whoever
    /// heads that may be waiting for one of their ancestors, so they must now pass it.
    pub(super) fn pop_held_back(&mut self, now: Instant) -> Option<Vec<RequestId>> {
        let key = self.idle.due(now)?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        self.idle.set(&key, &mut entry.queue_mut().idle, None);
        Some(entry.held_back().flatten().map(|(_, ticket)| ticket.id).collect())
    }

    pub(super) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// A key whose head may have changed. An empty queue lasts until now, so that its refusal also
    /// serves a waiter that has just left it and comes back.
    pub(super) fn pop_touched(&mut self) -> Option<(Key, Option<Head>)> {
        let key = self.touched.pop_first()?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        let head = entry.head().filter(|_| !self.keeping.is_exclusive(&key));
        if let Some(mut empty) = entry.queue.take_if(|queue| queue.is_empty()) {
            self.retries.set(&key, &mut empty.retry, None);
            self.idle.set(&key, &mut empty.idle, None);
            self.changed.remove(&key);
            if entry.claims.is_empty() {
                self.entries.remove(&key);
            }
        }
        Some((key, head))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.retries.next(), self.idle.next(), self.keeping.deadline()])
    }

    /// A kept key can change hands thousands of times here, and the store need not hear of it.
    fn touch(&mut self, key: &Key) {
        if !self.keeping.is_exclusive(key) {
            self.touched.insert(key.clone());
        }
    }
}

const QUEUED: &str = "a key with a queue has an entry";
