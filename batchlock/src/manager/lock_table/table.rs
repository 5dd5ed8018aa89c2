//! Each key's claims and local queue, and whether it is kept.
//!
//! **Invariant.** The live claims on a key fit together: they have one mode in the store, and those
//! under one lease are readers, or each borrowed from the one before.
//!
//! [`LockTable::blocker`] is the one rule for granting, for every mode. It is the store's rule too:
//! a key goes only to the first in its queue, once it has room for the way that one wants it. A
//! ticket never gets later, so in time each waiter is the oldest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::entry::Entry;
use super::kept_keys::KeptKeys;
use super::queue::QueuePlace;
use crate::manager::priority::QueueOrder;
use crate::manager::request::LockRequest;
use crate::protocol::{Key, Keys, Priority, RequestId, RequestedMode};
use crate::support::{Timers, earliest};
use crate::transport::Head;

#[derive(Default)]
pub(crate) struct LockTable {
    pub(super) entries: HashMap<Key, Entry>,
    pub(super) kept: KeptKeys,
    /// The keys in whose queues each waiter is. Nothing outside the table records that.
    pub(super) queued: HashMap<RequestId, Keys>,
    /// When each refusal lapses.
    pub(super) retries: Timers<Key>,
    /// When each key's queue alone has kept a nested waiter back for too long.
    pub(super) idle: Timers<Key>,
    /// Keys whose next waiter may be able to move.
    pub(super) changed: BTreeSet<Key>,
    /// Keys whose watchers may have an answer.
    pub(super) alerted: BTreeSet<Key>,
    /// Waiters that may be able to move.
    pub(super) ready: BTreeSet<QueueOrder>,
    /// Keys whose queue may have a new head, or be empty.
    pub(super) touched: BTreeSet<Key>,
}

/// A waiter, as far as the rule for granting needs to know it.
pub(crate) struct Applicant<'a> {
    pub(crate) order: QueueOrder,
    pub(crate) request: &'a LockRequest,
    /// For a nested request that may yet pass the queue: how long mere waiters may hold it back.
    pub(crate) patience: Option<Duration>,
    /// It does not accept the refusal of an attempt that began before this.
    pub(crate) needs_refusal_since: Option<Instant>,
}

impl LockTable {
    /// That of the first waiter for `key`. A resume is ahead of all, but waits for no holder.
    pub(crate) fn first_priority(&self, key: &Key) -> Option<Priority> {
        let mut orders = self.entries.get(key)?.queue.as_ref()?.orders();
        orders.find(|it| it.priority != Priority::FIRST).map(|it| it.priority)
    }

    /// Whether those who want `key` this `wanted` wait for a holder, and not just for attempts.
    pub(crate) fn has_met_a_holder(&self, key: &Key, wanted: RequestedMode) -> bool {
        let queue = self.entries.get(key).and_then(|it| it.queue.as_ref());
        queue.is_some_and(|queue| queue.has_met_a_holder(wanted))
    }

    /// Puts a waiter in the queues of `keys`, and takes it out of any others.
    pub(crate) fn enqueue(&mut self, applicant: &Applicant, keys: &Keys) {
        let Applicant { order, request, patience, .. } = *applicant;
        // `==` alone would walk through a large batch each time.
        if self.queued.get(&order.id).is_some_and(|old| Arc::ptr_eq(old, keys) || old == keys) {
            return;
        }
        self.dequeue(order);
        let (ancestors, may_wait) = (request.lenders(), !request.wait().is_zero());
        for key in keys.iter() {
            let entry = self.entries.entry(key.clone()).or_default();
            let lender = entry.claims.lender(key, ancestors).map(|lender| lender.request);
            let (usage, queue) = (entry.claims.usage(), entry.queue_mut());
            let (wanted, ancestors) = (request.modes.of(key), ancestors.clone());
            queue.meet(usage);
            queue.add(order, QueuePlace { wanted, lender, ancestors, patience, may_wait });
            match patience {
                Some(_) => _ = self.changed.insert(key.clone()),
                None => self.touch(key),
            }
        }
        self.queued.insert(order.id, keys.clone());
    }

    /// Moves a waiter from its `old` order to that of `applicant`, in the same queues.
    pub(crate) fn reorder(&mut self, old: QueueOrder, applicant: &Applicant) {
        let keys = self.queued.get(&old.id).cloned();
        self.dequeue(old);
        keys.iter().for_each(|keys| self.enqueue(applicant, keys));
    }

    pub(crate) fn is_queued(&self, id: RequestId) -> bool {
        self.queued.contains_key(&id)
    }

    /// Forgets a waiter, whether or not it is in a queue.
    pub(crate) fn dequeue(&mut self, order: QueueOrder) {
        self.ready.remove(&order);
        let Some(keys) = self.queued.remove(&order.id) else { return };
        for key in keys.iter() {
            let entry = self.entries.get_mut(key).expect(QUEUED);

            let was_first = entry.queue_mut().remove(order);
            // With no attempt to end, they were watching this waiter.
            if was_first && !entry.claims.has_attempts() {
                entry.alert_watchers(key, &mut self.alerted);
            }
            self.changed.insert(key.clone());
        }
    }

    /// Makes a waiter in `key`'s queue ready once an attempt on that key is decided, or its first
    /// waiter leaves.
    pub(crate) fn watch(&mut self, key: &Key, order: QueueOrder) {
        self.entries.get_mut(key).expect(QUEUED).queue_mut().watch(order);
    }

    /// Has the store show that `key` is waited for, while this waiter in its queue or an older one is.
    pub(crate) fn show(&mut self, key: &Key, order: QueueOrder) {
        let queue = self.entries.get_mut(key).expect(QUEUED).queue_mut();
        if queue.shown < Some(order) {
            queue.shown = Some(order);
            self.touch(key);
        }
    }

    pub(crate) fn recheck(&mut self, order: QueueOrder) {
        self.ready.insert(order);
    }

    /// The oldest waiter that may be able to move.
    pub(crate) fn pop_ready(&mut self, now: Instant) -> Option<RequestId> {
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
        self.ready.pop_first().map(|order| order.id)
    }

    /// The nested waiters for a key that only its queue has kept from them for too long. Whoever
    /// heads that may be waiting for one of their ancestors, so they must now pass it.
    pub(crate) fn pop_held_back(&mut self, now: Instant) -> Option<Vec<RequestId>> {
        let key = self.idle.due(now)?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        self.idle.set(&key, &mut entry.queue_mut().idle, None);
        Some(entry.held_back().flatten().map(|(_, order)| order.id).collect())
    }

    pub(crate) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// A key whose head may have changed. An empty queue lasts until now, so that its refusal also
    /// serves a waiter that has just left it and comes back.
    pub(crate) fn pop_touched(&mut self) -> Option<(Key, Option<Head>)> {
        let key = self.touched.pop_first()?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        let head = entry.head().filter(|_| !self.kept.is_exclusive(&key));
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

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.retries.next(), self.idle.next(), self.kept.deadline()])
    }

    /// A kept key can change hands thousands of times here, and the store need not hear of it.
    pub(super) fn touch(&mut self, key: &Key) {
        if !self.kept.is_exclusive(key) {
            self.touched.insert(key.clone());
        }
    }
}

pub(super) const QUEUED: &str = "a key with a queue has an entry";
