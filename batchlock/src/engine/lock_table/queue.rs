//! The requests of this locker that wait for one key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::refusing::Refusal;
use crate::engine::request::RequestId;
use crate::engine::ticket::Ticket;
use crate::engine::timers::Timer;
use crate::store::{Usage, Way};

#[derive(Default)]
pub(super) struct Queue {
    /// Each with the hold that it would borrow the key from. Those with the same one, or with
    /// none, go in order.
    lenders: BTreeMap<Ticket, Option<RequestId>>,
    by_lender: BTreeMap<(Option<RequestId>, Ticket), Way>,
    /// The lenders whose first borrower may be able to move.
    pub(super) stirred: Vec<RequestId>,
    /// The nested waiters that may yet pass the rest, and how long mere waiters may hold each back.
    may_pass: BTreeMap<Way, BTreeSet<(Duration, Ticket)>>,
    /// How many of its waiters would wait for a holder.
    willing_to_wait: usize,
    /// Those whose answer or warning is due, and depends on an attempt on this key. They are grouped
    /// by the way that they ask the store for it, and borrowers have none. No group is empty.
    pub(super) watchers: BTreeMap<Option<Way>, BTreeSet<Ticket>>,
    pub(super) refusal: Option<Refusal>,
    /// The last refusal ran out with no wake-up, so the next attempt is only a poll.
    pub(super) has_lapsed: bool,
    /// The latest waiter that has been slow. A head up to that one has a row, to be seen by.
    pub(super) shown: Option<Ticket>,
    /// The holders that it has met, here or elsewhere. A refusal counts as an exclusive one.
    met: Usage,
    pub(super) retry: Timer,
    pub(super) idle: Timer,
}

/// Where a waiter stands in one key's queue.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) ticket: Ticket,
    pub(super) way: Way,
    pub(super) patience: Option<Duration>,
    pub(super) may_wait: bool,
}

impl Queue {
    pub(super) fn add(
        &mut self,
        Place { ticket, way, patience, may_wait }: Place,
        lender: Option<RequestId>,
    ) {
        self.lenders.insert(ticket, lender);
        self.by_lender.insert((lender, ticket), way);
        self.willing_to_wait += usize::from(may_wait);
        if let Some(patience) = patience {
            self.may_pass.entry(way).or_default().insert((patience, ticket));
        }
    }

    /// Returns whether it was the first of those with its lender.
    pub(super) fn remove(&mut self, Place { ticket, way, patience, may_wait }: Place) -> bool {
        let lender = self.lenders.remove(&ticket).flatten();
        self.by_lender.remove(&(lender, ticket));
        self.stirred.extend(lender);
        self.willing_to_wait -= usize::from(may_wait);
        for group in [Some(way), None] {
            remove_from_group(&mut self.watchers, &group, &ticket);
        }
        if let Some(patience) = patience {
            remove_from_group(&mut self.may_pass, &way, &(patience, ticket));
        }
        self.first(lender).is_none_or(|(next, _)| ticket < next)
    }

    pub(super) fn set_lender(&mut self, ticket: Ticket, lender: Option<RequestId>) {
        let old = self.lenders.insert(ticket, lender).flatten();
        let way = self.by_lender.remove(&(old, ticket));
        self.by_lender.extend(way.map(|way| ((lender, ticket), way)));
        self.stirred.extend(lender);
    }

    pub(super) fn watch(&mut self, ticket: Ticket) {
        let way = self.by_lender.get(&(None, ticket)).copied();
        self.watchers.entry(way).or_default().insert(ticket);
    }

    pub(super) fn may_wait(&self) -> bool {
        self.willing_to_wait > 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lenders.is_empty()
    }

    /// Whoever each would have the key from.
    pub(super) fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.lenders.keys()
    }

    pub(super) fn first(&self, lender: Option<RequestId>) -> Option<(Ticket, Way)> {
        self.with_lender(lender).next()
    }

    pub(super) fn borrowers_from(&self, lender: RequestId) -> impl Iterator<Item = Ticket> {
        self.with_lender(Some(lender)).map(|(ticket, _)| ticket)
    }

    /// For each way, the least patient first.
    pub(super) fn may_pass(&self) -> impl Iterator<Item = (Way, &BTreeSet<(Duration, Ticket)>)> {
        self.may_pass.iter().map(|(way, nested)| (*way, nested))
    }

    pub(super) fn meet(&mut self, usage: Usage) {
        self.met = match (self.met, usage) {
            (one, Usage::Free) | (Usage::Free, one) => one,
            (one, other) if one == other => one,
            _ => Usage::Exclusive,
        };
    }

    pub(super) fn has_met_a_holder(&self, way: Way) -> bool {
        !way.fits(self.met)
    }

    fn with_lender(&self, lender: Option<RequestId>) -> impl Iterator<Item = (Ticket, Way)> {
        let from_lender = self.by_lender.range((lender, Ticket::FIRST)..);
        from_lender.take_while(move |(it, _)| it.0 == lender).map(|(it, way)| (it.1, *way))
    }

    #[cfg(test)]
    pub(super) fn check(&self) -> impl Iterator<Item = (Ticket, Option<RequestId>)> {
        let places = BTreeSet::from_iter(self.lenders.iter().map(|(ticket, it)| (*it, *ticket)));
        assert!(self.by_lender.keys().eq(&places));
        let nested = self.may_pass.values().flatten().map(|(_, ticket)| ticket);
        assert!(
            self.watchers.values().flatten().chain(nested).all(|it| self.lenders.contains_key(it))
        );
        self.lenders.iter().map(|(ticket, lender)| (*ticket, *lender))
    }
}

/// A group that this leaves empty is removed too.
fn remove_from_group<G: Ord, T: Ord>(groups: &mut BTreeMap<G, BTreeSet<T>>, group: &G, item: &T) {
    if groups.get_mut(group).is_some_and(|items| items.remove(item) && items.is_empty()) {
        groups.remove(group);
    }
}
