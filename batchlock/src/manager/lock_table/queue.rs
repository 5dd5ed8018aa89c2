//! The requests of this locker that wait for one key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::manager::priority::QueueOrder;
use crate::manager::request::Ancestors;
use crate::protocol::{Error, Holder, Priority, RequestId, RequestedMode, Usage};
use crate::replication::Origin;
use crate::support::Timer;

#[derive(Default)]
pub(super) struct Queue {
    places: BTreeMap<QueueOrder, QueuePlace>,
    /// The same waiters, grouped by the hold from which each would borrow the key, if any. Each
    /// group is served in order, independently of the others.
    by_lender: BTreeMap<(Option<RequestId>, QueueOrder), RequestedMode>,
    /// The lenders whose first would-be borrower may now be able to move.
    pub(super) stirred: Vec<RequestId>,
    /// For each [rounded](RequestedMode::rounded) mode, the waiters that may still pass the others, with how long each may be held
    /// back.
    may_pass: BTreeMap<RequestedMode, BTreeSet<(Duration, QueueOrder)>>,
    /// How many of the waiters would wait for a holder.
    willing_to_wait: usize,
    /// The *watchers*: waiters whose error or warning is due, but depends on the result of an
    /// attempt on this key. They are grouped by the mode that they ask the store for, with
    /// borrowers under `None`. No group is empty.
    pub(super) watchers: BTreeMap<Option<RequestedMode>, BTreeSet<QueueOrder>>,
    pub(super) refusal: Option<StandingRefusal>,
    /// The last refusal ended with no wake-up, so the next attempt is only a poll.
    pub(super) has_lapsed: bool,
    /// An attempt has claimed the key since the store was last told who heads the queue.
    pub(super) has_new_attempt: bool,
    /// The youngest waiter that has been slow. While the head is no younger, it has a row, so that
    /// other processes can see it.
    pub(super) shown: Option<QueueOrder>,
    /// The usage of all the holders that its waiters have met, here or elsewhere. A refusal counts
    /// as an exclusive holder.
    met: Usage,
    pub(super) retry: Timer,
    pub(super) idle: Timer,
}

/// What a queue knows about one of its waiters.
pub(super) struct QueuePlace {
    pub(super) wanted: RequestedMode,
    /// The hold from which it would borrow the key. With none, it needs the key from the store.
    pub(super) lender: Option<RequestId>,
    pub(super) ancestors: Ancestors,
    /// How long other waiters alone may hold it back before it passes them, if it may pass.
    pub(super) patience: Option<Duration>,
    /// Whether it waits for a holder, rather than failing at once.
    pub(super) may_wait: bool,
}

/// The store's latest refusal of a key. It answers for every later waiter that wants the same mode,
/// so that many waiters cost no more calls than one.
pub(crate) struct StandingRefusal {
    /// The priority and the mode of the request that was refused.
    pub(crate) priority: Priority,
    pub(crate) wanted: RequestedMode,
    pub(crate) holder: Option<Holder>,
    /// The key's usage when it was last seen. If that leaves room, the cause is another locker's
    /// earlier waiter.
    pub(crate) usage: Usage,
    pub(crate) asked_at: Instant,
    /// If a rate had no room, when it will have.
    pub(crate) room_at: Option<Instant>,
    /// Only news from this origin can end the refusal.
    pub(crate) origin: Origin,
    /// Set if the store did not really refuse, but failed to answer for this reason.
    pub(crate) outage: Option<Error>,
}

impl StandingRefusal {
    /// Whether the store neither granted nor refused the key, so nobody knows who has it.
    pub(super) fn is_undecided(&self) -> bool {
        self.origin == Origin::NONE
    }
}

impl Queue {
    pub(super) fn add(&mut self, order: QueueOrder, place: QueuePlace) {
        self.by_lender.insert((place.lender, order), place.wanted);
        self.willing_to_wait += usize::from(place.may_wait);
        if let Some(patience) = place.patience {
            self.may_pass.entry(place.wanted.rounded()).or_default().insert((patience, order));
        }
        self.places.insert(order, place);
    }

    /// Removes a waiter, and returns whether it was the first of its lender's group.
    pub(super) fn remove(&mut self, order: QueueOrder) -> bool {
        let QueuePlace { wanted, lender, patience, may_wait, .. } =
            self.places.remove(&order).expect(PLACED);
        self.by_lender.remove(&(lender, order));
        self.stirred.extend(lender);
        self.willing_to_wait -= usize::from(may_wait);
        for group in [Some(wanted.rounded()), None] {
            remove_from_group(&mut self.watchers, &group, &order);
        }
        if let Some(patience) = patience {
            remove_from_group(&mut self.may_pass, &wanted.rounded(), &(patience, order));
        }
        self.first(lender).is_none_or(|(next, _)| order < next)
    }

    /// Finds a new lender for each waiter that would have borrowed from `gone`. Returns those
    /// waiters.
    pub(super) fn replace_lender(
        &mut self,
        gone: RequestId,
        find_lender: impl Fn(&Ancestors) -> Option<RequestId>,
    ) -> Vec<QueueOrder> {
        let borrowers = Vec::from_iter(self.borrowers_from(gone));
        for order in &borrowers {
            let place = self.places.get_mut(order).expect(PLACED);
            place.lender = find_lender(&place.ancestors);
            self.by_lender.remove(&(Some(gone), *order));
            self.by_lender.insert((place.lender, *order), place.wanted);
            self.stirred.extend(place.lender);
        }
        borrowers
    }

    pub(super) fn watch(&mut self, order: QueueOrder) {
        let wanted = self.by_lender.get(&(None, order)).map(|wanted| wanted.rounded());
        self.watchers.entry(wanted).or_default().insert(order);
    }

    pub(super) fn may_wait(&self) -> bool {
        self.willing_to_wait > 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Every waiter, in order.
    pub(super) fn orders(&self) -> impl Iterator<Item = &QueueOrder> {
        self.places.keys()
    }

    pub(super) fn first(&self, lender: Option<RequestId>) -> Option<(QueueOrder, RequestedMode)> {
        self.with_lender(lender).next()
    }

    pub(super) fn borrowers_from(&self, lender: RequestId) -> impl Iterator<Item = QueueOrder> {
        self.with_lender(Some(lender)).map(|(order, _)| order)
    }

    /// For each mode, the waiters that may pass, least patient first.
    pub(super) fn may_pass(
        &self,
    ) -> impl Iterator<Item = (RequestedMode, &BTreeSet<(Duration, QueueOrder)>)> {
        self.may_pass.iter().map(|(wanted, nested)| (*wanted, nested))
    }

    pub(super) fn meet(&mut self, usage: Usage) {
        self.met = match (self.met, usage) {
            (one, Usage::Free) | (Usage::Free, one) => one,
            (Usage::Permits(one), Usage::Permits(other)) => Usage::Permits(one.max(other)),
            (one, other) if one == other => one,
            _ => Usage::Exclusive,
        };
    }

    pub(super) fn has_met_a_holder(&self, wanted: RequestedMode) -> bool {
        !wanted.is_compatible(self.met)
    }

    fn with_lender(
        &self,
        lender: Option<RequestId>,
    ) -> impl Iterator<Item = (QueueOrder, RequestedMode)> {
        let from_lender = self.by_lender.range((lender, QueueOrder::MIN)..);
        from_lender.take_while(move |(it, _)| it.0 == lender).map(|(it, wanted)| (it.1, *wanted))
    }

    #[cfg(test)]
    pub(super) fn check(&self) -> impl Iterator<Item = (&QueueOrder, &QueuePlace)> {
        let places = BTreeSet::from_iter(self.places.iter().map(|(order, it)| (it.lender, *order)));
        assert!(self.by_lender.keys().eq(&places));
        let nested = self.may_pass.values().flatten().map(|(_, order)| order);
        assert!(
            self.watchers.values().flatten().chain(nested).all(|it| self.places.contains_key(it))
        );
        self.places.iter()
    }
}

/// Removes an item from its group, and the group too if it is left empty.
fn remove_from_group<G: Ord, T: Ord>(groups: &mut BTreeMap<G, BTreeSet<T>>, group: &G, item: &T) {
    if groups.get_mut(group).is_some_and(|items| items.remove(item) && items.is_empty()) {
        groups.remove(group);
    }
}

const PLACED: &str = "a queued waiter has a place";
