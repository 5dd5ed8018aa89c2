//! The store's refusal of a key, which stands for all its waiters until a wake-up or a timer ends it.

use std::time::Instant;

use super::QUEUED;
use super::entry::Entry;
use crate::engine::lock_table::LockTable;
use crate::input::keys::Key;
use crate::store::{Member, Members, Rank, Usage, Way};
use crate::{Error, Holder};

/// The store's latest no. It answers for all who want the key in the same way, so many waiters cost
/// no more than one.
pub(in crate::engine) struct Refusal {
    pub(in crate::engine) rank: Rank,
    pub(in crate::engine) way: Way,
    pub(in crate::engine) holder: Option<Holder>,
    /// At the latest look. If it leaves room, only another locker's row was in the way.
    pub(in crate::engine) usage: Usage,
    pub(in crate::engine) asked_at: Instant,
    /// Only their news counts. On another member, a waiter would be woken by its own rollback.
    pub(in crate::engine) by: Members,
    /// The store said nothing, for this reason, so its last no is taken to stand.
    pub(in crate::engine) outage: Option<Error>,
}

impl Refusal {
    /// No member has refused the key, yet too few have granted it.
    fn is_undecided(&self) -> bool {
        self.by.is_empty()
    }
}

impl LockTable {
    /// Records the store's refusal of a key. It lasts until a wake-up, or `retry_at`.
    pub(in crate::engine) fn refuse(
        &mut self,
        key: &Key,
        refusal: Refusal,
        retry_at: Option<Instant>,
    ) {
        let entry = self.entries.entry(key.clone()).or_default();
        // A wake-up that overtook this refusal was sent after it, so the key may be free already.
        let retry_at =
            if entry.is_woken_by(refusal.by) { Some(refusal.asked_at) } else { retry_at };
        let queue = entry.queue_mut();
        if !refusal.is_undecided() {
            queue.meet(Usage::Exclusive);
        }
        // Readers ask together, and the refusal of the first answers for the rest.
        if queue.refusal.is_some() && queue.first(None).is_some_and(|it| it.0.rank < refusal.rank) {
            return;
        }
        queue.refusal = Some(refusal);
        self.retries.set(key, &mut queue.retry, retry_at);
        self.touched.insert(key.clone());
    }

    /// What a beat has seen of a key, whose refusal may have ended meanwhile.
    pub(in crate::engine) fn update_refusal(
        &mut self,
        key: &Key,
        member: Member,
        usage: Usage,
        retry_at: Option<Instant>,
    ) {
        let Some(queue) = self.entries.get_mut(key).and_then(|it| it.queue.as_mut()) else {
            return;
        };
        let Some(refusal) = queue.refusal.as_mut().filter(|it| it.by.has(member)) else { return };
        if std::mem::replace(&mut refusal.usage, usage) != usage {
            self.changed.insert(key.clone());
        }
        if let Some(at) = retry_at {
            self.retries.hasten(key, &mut queue.retry, at);
        }
    }

    /// Ends a refusal that was asked for before `since`, and returns whether there was one.
    pub(in crate::engine) fn lapse(&mut self, key: &Key, since: Instant) -> bool {
        let refusal = self.entries.get(key).and_then(Entry::refusal);
        let is_old = refusal.is_some_and(|it| it.asked_at < since);
        if is_old {
            self.lift_refusal(key, true);
        }
        is_old
    }

    pub(in crate::engine) fn has_lapsed(&self, key: &Key) -> bool {
        self.entries.get(key).and_then(|it| it.queue.as_ref()).is_some_and(|it| it.has_lapsed)
    }

    /// A member says that `key` may have room. Nobody here may want it any more.
    pub(in crate::engine) fn wake(&mut self, key: &Key, member: Member) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.woken_by.add(member);
        if entry.refusal().is_none_or(|refusal| refusal.by.has(member)) {
            self.lift_refusal(key, false);
        }
    }

    /// Whether a wake-up has come from one of `members` since the key's attempt began.
    pub(in crate::engine) fn is_woken_by(&self, key: &Key, members: Members) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.is_woken_by(members))
    }

    pub(in crate::engine) fn wake_all(&mut self, member: Member, is_meant: impl Fn(&Key) -> bool) {
        let keys = Vec::from_iter(self.entries.keys().filter(|key| is_meant(key)).cloned());
        keys.iter().for_each(|key| self.wake(key, member));
    }

    /// Who left no room for `way` when the store last refused `key`.
    pub(in crate::engine) fn holder_elsewhere(&self, key: &Key, way: Way) -> Option<Holder> {
        self.entries.get(key)?.refusal().filter(|it| !way.fits(it.usage))?.holder.clone()
    }

    pub(in crate::engine) fn is_undecided(&self, key: &Key) -> bool {
        self.entries.get(key).and_then(Entry::refusal).is_some_and(Refusal::is_undecided)
    }

    /// Why the store cannot be asked about `key`.
    pub(in crate::engine) fn outage(&self, key: &Key) -> Option<Error> {
        self.entries.get(key)?.refusal()?.outage.clone()
    }

    pub(super) fn lift_refusal(&mut self, key: &Key, has_lapsed: bool) {
        let entry = self.entries.get_mut(key).expect(QUEUED);
        let is_woken = entry.is_woken_by(entry.refusal().map_or(Members::ALL, |it| it.by));
        if entry.refusal().is_some_and(Refusal::is_undecided) {
            entry.alert_watchers(key, &mut self.alerted);
        }
        if let Some(queue) = &mut entry.queue {
            (queue.refusal, queue.has_lapsed) = (None, has_lapsed && !is_woken);
            self.retries.set(key, &mut queue.retry, None);
            self.changed.insert(key.clone());
        }
    }
}
