//! Records the store's refusals. A refusal stands for all the key's waiters, until a wake-up or a
//! timer ends it.

use std::time::Instant;

use super::entry::Entry;
use super::queue::StandingRefusal;
use super::table::{LockTable, QUEUED};
use crate::protocol::{Error, Holder, Key, RequestedMode, Usage};
use crate::replication::Origin;
use crate::transport::Partition;

impl LockTable {
    /// Records the store's refusal of a key. It lasts until a wake-up, or `retry_at`.
    pub(crate) fn refuse(
        &mut self,
        key: &Key,
        refusal: StandingRefusal,
        retry_at: Option<Instant>,
    ) {
        let entry = self.entries.entry(key.clone()).or_default();
        // A wake-up that arrived before this refusal may have been sent after it, so the key may
        // already be free.
        let retry_at =
            if entry.is_woken_by(refusal.origin) { Some(refusal.asked_at) } else { retry_at };
        if !refusal.wanted.has_plenty(refusal.usage) {
            entry.claims.pace.note_refusal();
        }
        let queue = entry.queue_mut();
        if matches!(refusal.usage, Usage::Rate(_)) {
            self.idle.set(key, &mut queue.idle, None);
        }
        if !refusal.is_undecided() {
            queue.meet(Usage::Exclusive);
        }
        // If several waiters asked together, the refusal of the first one stands for them all.
        if queue.refusal.is_some()
            && queue.first(None).is_some_and(|it| it.0.priority < refusal.priority)
        {
            return;
        }
        queue.refusal = Some(refusal);
        self.retries.set(key, &mut queue.retry, retry_at);
        self.touched.insert(key.clone());
    }

    /// Updates a key's refusal with what a heartbeat saw. The refusal may have ended meanwhile.
    pub(crate) fn update_refusal(
        &mut self,
        key: &Key,
        origin: Origin,
        usage: Usage,
        retry_at: Option<Instant>,
    ) {
        let Some(queue) = self.entries.get_mut(key).and_then(|it| it.queue.as_mut()) else {
            return;
        };
        let Some(refusal) = queue.refusal.as_mut().filter(|it| it.origin.overlaps(origin)) else {
            return;
        };
        if std::mem::replace(&mut refusal.usage, usage) != usage {
            self.changed.insert(key.clone());
        }
        if let Some(at) = retry_at {
            self.retries.hasten(key, &mut queue.retry, at);
        }
    }

    /// Ends the key's refusal if its attempt began before `since`. Returns whether it did.
    pub(crate) fn lapse(&mut self, key: &Key, since: Instant) -> bool {
        let refusal = self.entries.get(key).and_then(Entry::refusal);
        let is_old = refusal.is_some_and(|it| it.asked_at < since);
        if is_old {
            self.lift_refusal(key, true);
        }
        is_old
    }

    pub(crate) fn has_lapsed(&self, key: &Key) -> bool {
        self.entries.get(key).and_then(|it| it.queue.as_ref()).is_some_and(|it| it.has_lapsed)
    }

    /// The store says that `key` may have room. Nobody here may want it any more.
    pub(crate) fn wake(&mut self, key: &Key, origin: Origin) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.woken_by.add(origin);
        if entry.refusal().is_none_or(|refusal| refusal.origin.overlaps(origin)) {
            self.lift_refusal(key, false);
        }
    }

    /// Whether a wake-up has come from `origin` since the current attempts on the key began.
    pub(crate) fn is_woken_by(&self, key: &Key, origin: Origin) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.is_woken_by(origin))
    }

    pub(crate) fn wake_all(&mut self, origin: Origin, partition: &Partition) {
        let keys =
            Vec::from_iter(self.entries.keys().filter(|key| partition.contains(key)).cloned());
        keys.iter().for_each(|key| self.wake(key, origin));
    }

    /// The holder that left no room for this mode when the store last refused `key`.
    pub(crate) fn holder_elsewhere(&self, key: &Key, wanted: RequestedMode) -> Option<Holder> {
        self.entries
            .get(key)?
            .refusal()
            .filter(|it| !wanted.is_compatible(it.usage))?
            .holder
            .clone()
    }

    /// When a rate will have room for the request that it last refused.
    pub(crate) fn rate_has_room_at(&self, key: &Key) -> Option<Instant> {
        self.entries.get(key)?.refusal()?.room_at
    }

    pub(crate) fn is_undecided(&self, key: &Key) -> bool {
        self.entries.get(key).and_then(Entry::refusal).is_some_and(StandingRefusal::is_undecided)
    }

    /// Why the store has not answered about `key`, if an outage stands in for its refusal.
    pub(crate) fn outage(&self, key: &Key) -> Option<Error> {
        self.entries.get(key)?.refusal()?.outage.clone()
    }

    pub(super) fn lift_refusal(&mut self, key: &Key, has_lapsed: bool) {
        let entry = self.entries.get_mut(key).expect(QUEUED);
        let is_woken = entry.is_woken_by(entry.refusal().map_or(Origin::ANY, |it| it.origin));
        if entry.refusal().is_some_and(StandingRefusal::is_undecided) {
            entry.alert_watchers(key, &mut self.alerted);
        }
        if let Some(queue) = &mut entry.queue {
            (queue.refusal, queue.has_lapsed) = (None, has_lapsed && !is_woken);
            self.retries.set(key, &mut queue.retry, None);
            self.changed.insert(key.clone());
        }
    }
}
