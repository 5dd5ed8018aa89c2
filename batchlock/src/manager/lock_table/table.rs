//! The table's state, its queues, and how it finds the waiters that may be able to move.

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
    /// When each refusal *lapses*: it ends with no wake-up, and the store is polled.
    pub(super) retries: Timers<Key>,
    /// For each key that has room, when its queue will have held back an impatient waiter for too
    /// long.
    pub(super) idle: Timers<Key>,
    /// Keys whose next waiter may be able to move.
    pub(super) changed: BTreeSet<Key>,
    /// Keys whose watchers may now have something to report.
    pub(super) alerted: BTreeSet<Key>,
    /// Waiters that may be able to move.
    pub(super) ready: BTreeSet<QueueOrder>,
    /// Keys whose queue may have a new head, or be empty.
    pub(super) touched: BTreeSet<Key>,
    /// The permit keys for which a request that would wait has begun an attempt since calls were last sent.
    pub(super) unsent_waiters: Vec<Key>,
}

/// What the rule for granting needs to know about a waiter.
pub(crate) struct Applicant<'a> {
    pub(crate) order: QueueOrder,
    pub(crate) request: &'a LockRequest,
    /// How long other waiters alone may hold it back before it passes them, if it may pass.
    pub(crate) patience: Option<Duration>,
    /// A refusal of an attempt that began before this time does not block it.
    pub(crate) needs_refusal_since: Option<Instant>,
}

impl LockTable {
    /// The priority of the first waiter for `key`. A request that goes before all others waits for
    /// no holder, so it is left out.
    pub(crate) fn first_priority(&self, key: &Key) -> Option<Priority> {
        let mut orders = self.entries.get(key)?.queue.as_ref()?.orders();
        orders.find(|it| it.priority != Priority::FIRST).map(|it| it.priority)
    }

    /// Whether the waiters that want `key` in this mode have had to wait for a holder, and not just
    /// for attempts.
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

    /// Whether any request uses `key` or waits for it, or the locker keeps it.
    pub(crate) fn knows(&self, key: &Key) -> bool {
        self.entries.contains_key(key) || self.kept.by_key.contains_key(key)
    }

    #[cfg(test)]
    pub(crate) fn is_claimed(&self, key: &Key) -> bool {
        self.entries.get(key).is_some_and(|entry| !entry.claims.is_empty())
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
            // If no attempt is in flight, the key's watchers were waiting for this waiter to move.
            if was_first && !entry.claims.has_attempts() {
                entry.alert_watchers(key, &mut self.alerted);
            }
            self.changed.insert(key.clone());
        }
    }

    /// Makes a waiter in `key`'s queue ready when an attempt on that key is decided, or when the
    /// first waiter leaves.
    pub(crate) fn watch(&mut self, key: &Key, order: QueueOrder) {
        self.entries.get_mut(key).expect(QUEUED).queue_mut().watch(order);
    }

    /// Makes the key's queue visible in the store for as long as this waiter, or an older one, is
    /// at its head.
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
        // Watchers come last, so that the waiters who are next in line have already begun their
        // attempts.
        while self.ready.is_empty()
            && let Some(key) = self.alerted.pop_first()
        {
            self.ready
                .extend(self.entries.get_mut(&key).into_iter().flat_map(Entry::take_watchers));
        }
        self.ready.pop_first().map(|order| order.id)
    }

    /// The waiters that may pass, and that only other waiters have held back for too long. The head
    /// of the queue may be waiting for a key that they hold, so they must now pass it.
    pub(crate) fn pop_held_back(&mut self, now: Instant) -> Option<Vec<RequestId>> {
        let key = self.idle.due(now)?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        self.idle.set(&key, &mut entry.queue_mut().idle, None);
        Some(entry.held_back().flatten().map(|(_, order)| order.id).collect())
    }

    pub(crate) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// The next key whose head may have changed. An empty queue is removed only now, so that its
    /// refusal still serves a waiter that leaves and comes straight back.
    pub(crate) fn pop_touched(&mut self, is_one_call: bool) -> Option<(Key, Option<Head>)> {
        let key = self.touched.pop_first()?;
        let entry = self.entries.get_mut(&key).expect(QUEUED);
        let head = entry.head(is_one_call).filter(|_| !self.kept.is_exclusive(&key));
        entry.queue.iter_mut().for_each(|queue| queue.has_new_attempt = false);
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

    /// Notes that the key's head may have changed. A key that this locker keeps exclusively needs
    /// no row, however often it changes hands.
    pub(super) fn touch(&mut self, key: &Key) {
        if !self.kept.is_exclusive(key) {
            self.touched.insert(key.clone());
        }
    }
}

pub(super) const QUEUED: &str = "a key with a queue has an entry";
