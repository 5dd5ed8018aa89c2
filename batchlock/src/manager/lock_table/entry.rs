//! What the table knows of one key.

use std::collections::BTreeSet;
use std::time::Duration;

use super::claims::Claims;
use super::queue::{Queue, StandingRefusal};
use crate::manager::priority::QueueOrder;
use crate::protocol::{Key, Mode, RequestId, RequestedMode, Usage};
use crate::replication::Origin;
use crate::transport::Head;

#[derive(Default)]
pub(super) struct Entry {
    pub(super) claims: Claims,
    /// Boxed, because most keys never have one.
    pub(super) queue: Option<Box<Queue>>,
    /// Where wake-ups have come from since the current attempts on this key began.
    pub(super) woken_by: Origin,
}

impl Entry {
    /// The first waiter that would get the key from `lender`, or with `None` from the store, if no
    /// claim is in its way.
    pub(super) fn next(&self, lender: Option<RequestId>) -> Option<QueueOrder> {
        let (order, wanted) = self.queue.as_ref()?.first(lender)?;
        self.claims.rival(lender, wanted).is_none().then_some(order)
    }

    /// `is_one_call` says whether the store decides each attempt in one call.
    pub(super) fn head(&self, is_one_call: bool) -> Option<Head> {
        let queue = self.queue.as_ref()?;
        let (order @ QueueOrder { priority, .. }, wanted) = queue.first(None)?;
        // Behind an exclusive holder here no row is needed, because its release and the next
        // attempt share a call. But other lockers can keep entering a key that is not exclusive,
        // and some attempts can fail and leave the key free. If one call decides that, the same
        // call can post the row, and a waiter that comes too late for it has passed nobody yet.
        let rival = self.claims.rival(None, wanted);
        let follows_one_call = rival.is_some_and(|it| {
            is_one_call && !it.is_granted && it.stored == Mode::Exclusive && it.request != order.id
        });
        let could_be_passed = rival.is_none_or(|it| match it.is_granted {
            true => it.stored != Mode::Exclusive,
            false => it.can_fail_on_a_free_key && (queue.has_new_attempt || !follows_one_call),
        });
        let is_shown = Some(order) <= queue.shown;
        // A row for requests that never wait would keep other lockers from a free key.
        let needs_row = queue.may_wait() && (could_be_passed || is_shown);
        let is_provisional = follows_one_call && queue.has_new_attempt && !is_shown;
        let wants_usage = wanted != RequestedMode::Exclusive
            || queue.may_pass().any(|it| it.0 != RequestedMode::Exclusive);
        let is_refused = queue.refusal.is_some();
        Some(Head { priority, wanted, needs_row, is_provisional, is_refused, wants_usage })
    }

    /// The waiters that may pass, and for which the key has room as far as this locker knows. There
    /// is one set for each mode. A rate must be wholly unused, because until then the head of its queue may
    /// simply be waiting for more room. While an attempt is in flight, that is not known.
    pub(super) fn held_back(&self) -> impl Iterator<Item = &BTreeSet<(Duration, QueueOrder)>> {
        let usages = [self.claims.usage(), self.refusal().map(|it| it.usage).unwrap_or_default()];
        let by_mode = self.queue.iter().flat_map(|queue| queue.may_pass());
        let has_room = move |wanted: RequestedMode| {
            !(wanted.is_rate() && self.claims.has_attempts())
                && usages
                    .iter()
                    .all(|it| !matches!(it, Usage::Rate(_)) && wanted.is_compatible(*it))
        };
        by_mode.filter(move |(wanted, _)| has_room(*wanted)).map(|(_, all)| all)
    }

    pub(super) fn is_woken_by(&self, origin: Origin) -> bool {
        self.woken_by.overlaps(origin)
    }

    /// A claim by `gone` is no longer live, so its would-be borrowers need another lender. Returns
    /// them.
    pub(super) fn replace_lender(&mut self, key: &Key, gone: RequestId) -> Vec<QueueOrder> {
        let find_lender = |ancestors: &_| Some(self.claims.lender(key, ancestors)?.request);
        self.queue.as_mut().map(|queue| queue.replace_lender(gone, find_lender)).unwrap_or_default()
    }

    pub(super) fn queue_mut(&mut self) -> &mut Queue {
        self.queue.get_or_insert_default()
    }

    pub(super) fn refusal(&self) -> Option<&StandingRefusal> {
        self.queue.as_ref()?.refusal.as_ref()
    }

    /// Adds `key` to `alerted` if the key has watchers.
    pub(super) fn alert_watchers(&self, key: &Key, alerted: &mut BTreeSet<Key>) {
        if self.queue.as_ref().is_some_and(|queue| !queue.watchers.is_empty()) {
            alerted.insert(key.clone());
        }
    }

    /// Removes and returns the watchers, except those that would only find another attempt in their
    /// way. Thousands of readers may be watching while a few at a time make their attempts.
    pub(super) fn take_watchers(&mut self) -> impl Iterator<Item = QueueOrder> + use<> {
        let mut taken = Vec::new();
        if let Some(queue) = &mut self.queue {
            queue.watchers.retain(|wanted, orders| {
                let rival = wanted.and_then(|wanted| self.claims.rival(None, wanted));
                let is_undecided = rival.is_some_and(|claim| !claim.is_granted);
                if !is_undecided {
                    taken.push(std::mem::take(orders));
                }
                is_undecided
            });
        }
        taken.into_iter().flatten()
    }
}
