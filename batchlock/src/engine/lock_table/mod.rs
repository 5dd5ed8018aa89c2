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
mod claiming;
mod claims;
mod entry;
mod keeping;
mod queue;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

pub(super) use self::claiming::{Asked, Blocker, Dropped, Tokens};
use self::entry::Entry;
use self::keeping::Keeping;
use self::queue::Place;
pub(super) use self::queue::Refusal;
use super::request::{Ancestors, Request, RequestId};
use super::ticket::Ticket;
use super::timers::{Timers, earliest};
use crate::input::keys::{Key, Keys};
use crate::store::{Rank, Usage, Way, Ways};
use crate::{Error, Holder};

#[derive(Default)]
pub(super) struct LockTable {
    entries: HashMap<Key, Entry>,
    keeping: Keeping,
    /// The waiters that are in a queue.
    members: HashMap<RequestId, Member>,
    /// When each refusal lapses.
    retries: Timers<Key>,
    /// When each key's queue alone has kept a nested waiter back for too long.
    idle: Timers<Key>,
    /// Keys whose next waiter may be able to move.
    changed: BTreeSet<Key>,
    /// Waiters that may be able to move.
    ready: BTreeSet<Ticket>,
    /// Keys whose queue may have a new head, or be empty.
    touched: BTreeSet<Key>,
}

struct Member {
    queues: Keys,
    ways: Ways,
    ancestors: Ancestors,
    patience: Option<Duration>,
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
    /// Who left no room for `way` when the store last refused `key`.
    pub(super) fn holder_elsewhere(&self, key: &Key, way: Way) -> Option<Holder> {
        self.entries.get(key)?.refusal().filter(|it| !way.fits(it.usage))?.holder.clone()
    }

    /// That of the first waiter for `key`. A resume is ahead of all, but waits for no holder.
    pub(super) fn first_rank(&self, key: &Key) -> Option<Rank> {
        let mut tickets = self.entries.get(key)?.queue.as_ref()?.tickets();
        tickets.find(|it| **it != Ticket::foremost(it.id)).map(|it| it.rank)
    }

    /// Why the store cannot be asked about `key`.
    pub(super) fn outage(&self, key: &Key) -> Option<Error> {
        self.entries.get(key)?.refusal()?.outage.clone()
    }

    /// Whether those who want `key` this `way` wait for a holder, and not just for attempts.
    pub(super) fn has_met_a_holder(&self, key: &Key, way: Way) -> bool {
        let queue = self.entries.get(key).and_then(|it| it.queue.as_ref());
        queue.is_some_and(|queue| queue.has_met_a_holder(way))
    }

    /// Puts a waiter in the queues of `keys`, and takes it out of any others.
    pub(super) fn enqueue(&mut self, applicant: &Applicant, keys: &Keys) {
        let Applicant { ticket, request, patience, .. } = *applicant;
        if self.members.get(&ticket.id).is_some_and(|member| member.queues == *keys) {
            return;
        }
        self.dequeue(ticket);
        let (ways, ancestors) = (request.ways.clone(), request.lenders().clone());
        for key in keys.iter() {
            let entry = self.entries.entry(key.clone()).or_default();
            let lender = entry.claims.lender(key, &ancestors).map(|lender| lender.request);
            let (usage, queue) = (entry.claims.usage(), entry.queue_mut());
            queue.meet(usage);
            queue.add(Place { ticket, way: ways.of(key), patience }, lender);
            match patience {
                Some(_) => _ = self.changed.insert(key.clone()),
                None => self.touch(key),
            }
        }
        self.members.insert(ticket.id, Member { queues: keys.clone(), ways, ancestors, patience });
    }

    /// Forgets a waiter, whether or not it is in a queue.
    pub(super) fn dequeue(&mut self, ticket: Ticket) {
        self.ready.remove(&ticket);
        let Some(Member { queues, ways, patience, .. }) = self.members.remove(&ticket.id) else {
            return;
        };
        for key in queues.iter() {
            let entry = self.entries.get_mut(key).expect(QUEUED);
            let was_first = entry.queue_mut().remove(Place { ticket, way: ways.of(key), patience });
            // With no attempt to end, they were watching this waiter.
            if was_first && !entry.claims.has_attempts() {
                entry.release_watchers(&mut self.ready);
            }
            self.changed.insert(key.clone());
        }
    }

    /// Makes a waiter in `key`'s queue ready once an attempt on that key is decided, or its first
    /// waiter leaves.
    pub(super) fn watch(&mut self, key: &Key, ticket: Ticket) {
        self.entries.get_mut(key).expect(QUEUED).queue_mut().watchers.insert(ticket);
    }

    /// Has the store show that `key` is waited for, while this waiter in its queue or an older one is.
    pub(super) fn show(&mut self, key: &Key, ticket: Ticket) {
        let queue = self.entries.get_mut(key).expect(QUEUED).queue_mut();
        if queue.shown < Some(ticket) {
            queue.shown = Some(ticket);
            self.touch(key);
        }
    }

    /// Records the store's refusal of a key. It lasts until a wake-up, or `retry_at`.
    pub(super) fn refuse(&mut self, key: &Key, refusal: Refusal, retry_at: Option<Instant>) {
        let entry = self.entries.entry(key.clone()).or_default();
        // A wake-up that overtook this refusal was sent after it, so the key may be free already.
        let retry_at = if entry.is_woken { Some(refusal.asked_at) } else { retry_at };
        let queue = entry.queue_mut();
        queue.meet(Usage::Exclusive);
        // Readers ask together, and the refusal of the first answers for the rest.
        if queue.refusal.is_some() && queue.first(None).is_some_and(|it| it.0.rank < refusal.rank) {
            return;
        }
        queue.refusal = Some(refusal);
        self.retries.set(key, &mut queue.retry, retry_at);
        self.touched.insert(key.clone());
    }

    /// What a beat has seen of a key, whose refusal may have ended meanwhile.
    pub(super) fn update_refusal(&mut self, key: &Key, usage: Usage, retry_at: Option<Instant>) {
        let Some(queue) = self.entries.get_mut(key).and_then(|it| it.queue.as_mut()) else {
            return;
        };
        let Some(refusal) = &mut queue.refusal else { return };
        if std::mem::replace(&mut refusal.usage, usage) != usage {
            self.changed.insert(key.clone());
        }
        retry_at.inspect(|at| self.retries.hasten(key, &mut queue.retry, *at));
    }

    /// Ends a refusal that was asked for before `since`, and returns whether there was one.
    pub(super) fn lapse(&mut self, key: &Key, since: Instant) -> bool {
        let refusal = self.entries.get(key).and_then(Entry::refusal);
        refusal
            .is_some_and(|it| it.asked_at < since)
            .then(|| self.lift_refusal(key, true))
            .is_some()
    }

    pub(super) fn has_lapsed(&self, key: &Key) -> bool {
        self.entries.get(key).and_then(|it| it.queue.as_ref()).is_some_and(|it| it.has_lapsed)
    }

    /// The store says that `key` may have room. Nobody here may want it any more.
    pub(super) fn wake(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.is_woken = true;
            self.lift_refusal(key, false);
        }
    }

    /// Whether a wake-up has come since the key's attempt began.
    pub(super) fn is_woken(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.is_woken)
    }

    pub(super) fn wake_all(&mut self, is_meant: impl Fn(&Key) -> bool) {
        let keys = Vec::from_iter(self.entries.keys().filter(|key| is_meant(key)).cloned());
        keys.iter().for_each(|key| self.wake(key));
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

    fn lift_refusal(&mut self, key: &Key, has_lapsed: bool) {
        let entry = self.entries.get_mut(key).expect(QUEUED);
        if let Some(queue) = &mut entry.queue {
            (queue.refusal, queue.has_lapsed) = (None, has_lapsed && !entry.is_woken);
            self.retries.set(key, &mut queue.retry, None);
            self.changed.insert(key.clone());
        }
    }
}

const QUEUED: &str = "a key with a queue has an entry";
