//! Works out who is in a deadlock from what the callers know, and holds the engines to that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::MS;
use super::checker::{Id, Request, Requests};
use crate::manager::Goal;
use crate::protocol::{Key, Mode, RequestedMode, Usage};

/// Longer than both a rollback and the time for which a broken cycle is still reported.
const RECENTLY: Duration = MS.saturating_mul(120);
/// Longer than the difference between the nodes' clocks.
const CLOCK_ERROR: Duration = MS.saturating_mul(25);
/// How long a cycle may last. The network is fast, so this holds across nodes too.
const TIME_TO_BREAK: Duration = MS.saturating_mul(2000);

#[derive(Default)]
pub(super) struct Cycles {
    /// When each request was first and last seen in a cycle within its own node, in its latest spell.
    local: BTreeMap<Id, (Instant, Option<Instant>)>,
    /// When each request was last seen to be the youngest in a cycle.
    youngest: BTreeMap<Id, Instant>,
}

impl Cycles {
    pub(super) fn update(&mut self, requests: &Requests, now: Instant) {
        let graph = requests.wait_graph();
        for id in graph.0.keys() {
            match (graph.has_cycle(*id, |other| other.0 == id.0), self.local.get_mut(id)) {
                (true, Some((_, None))) | (false, None | Some((_, Some(_)))) => {}
                (true, _) => _ = self.local.insert(*id, (now, None)),
                (false, Some((_, until))) => *until = Some(now),
            }
            let since = |id| requests.live[&id].nested_since;
            if graph.has_cycle(*id, |other| since(other) <= since(*id) + CLOCK_ERROR) {
                self.youngest.insert(*id, now);
            }
            let is_old = |id| since(id) + TIME_TO_BREAK < now;
            assert!(
                !is_old(*id) || !graph.has_cycle(*id, is_old),
                "{id:?} is still in a cycle: {requests}"
            );
        }
    }

    /// A wait has ended by itself. It must be told of a cycle in its own node.
    pub(super) fn check_give_up(&self, id: Id, is_deadlock: bool, now: Instant) {
        let spell = self.local.get(&id);
        let was_in_one = spell.is_some_and(|(_, until)| until.is_none_or(|it| now < it + RECENTLY));
        assert!(was_in_one || !is_deadlock, "{id:?} was in no cycle");
        let is_stuck =
            spell.is_some_and(|(since, until)| until.is_none() && *since + RECENTLY < now);
        assert!(is_deadlock || !is_stuck, "{id:?} was not told of its cycle");
    }

    /// A search has failed this request. Its cycle may have ended while its probe was on the way, but not
    /// by losing another victim, unless that one had a cycle of its own.
    pub(super) fn check_victim(&mut self, id: Id, requests: &Requests, now: Instant) {
        self.update(requests, now);
        let was_youngest = self.youngest.get(&id).is_some_and(|at| now < *at + 10 * MS);
        assert!(was_youngest, "{id:?} was not the youngest in a cycle: {requests}");
        let graph = requests.wait_graph();
        let depends_on =
            |one, other| graph.has_cycle(one, |_| true) && !graph.has_cycle(one, |it| it != other);
        self.youngest.retain(|other, _| !(depends_on(id, *other) && depends_on(*other, id)));
    }
}

/// For each nested waiter, the nested waiters inside the holds that are in its way.
pub(super) struct WaitGraph(BTreeMap<Id, Vec<Id>>);

impl WaitGraph {
    /// Whether `start` is in a cycle whose other waiters all count.
    pub(super) fn has_cycle(&self, start: Id, counts: impl Fn(Id) -> bool) -> bool {
        let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(id) = next.pop() {
            let waiters = self.0.get(&id).into_iter().flatten().copied();
            next.extend(waiters.filter(|id| (*id == start || counts(*id)) && seen.insert(*id)));
        }
        seen.contains(&start)
    }
}

impl Requests {
    pub(super) fn wait_graph(&self) -> WaitGraph {
        let is_nested_waiter = |(_, it): &(&Id, &Request)| {
            it.grant.is_none() && matches!(it.goal, Goal::All) && !it.ancestors.is_empty()
        };
        let waiters = Vec::from_iter(self.live.iter().filter(is_nested_waiter));
        let waits_for = |id: Id, request: &Request, other: &Request| {
            let blocks = |hold, key| other.is_inside(hold, key) && self.blocks(hold, id, key);
            request
                .wants
                .keys()
                .any(|key| other.ancestors.iter().any(|(hold, _)| blocks(*hold, key)))
        };
        let edges = |(id, request): &(&Id, &Request)| {
            let others = waiters.iter().filter(|(_, other)| waits_for(**id, request, other));
            (**id, others.map(|(other, _)| **other).collect())
        };
        WaitGraph(waiters.iter().map(edges).collect())
    }

    fn blocks(&self, hold: Id, waiter: Id, key: &Key) -> bool {
        let fence_of = |id| self.live.get(&id)?.grant.as_ref()?.fences.get(key).copied();
        let waiter = &self.live[&waiter];
        let Some(fence) = fence_of(hold).filter(|_| !waiter.is_inside(hold, key)) else {
            return false;
        };
        let theirs = &self.live[&hold];
        let is_lost = |id: &Id| {
            self.live.get(id).and_then(|it| it.grant.as_ref()).is_some_and(|it| it.is_lost)
        };
        let mut lenders =
            waiter.ancestors.iter().rev().map(|(id, _)| *id).filter(|id| !is_lost(id));
        let lender = lenders.find(|id| waiter.is_inside(*id, key) && fence_of(*id).is_some());
        let stored = self.stored_mode(key, fence).unwrap_or(theirs.wants[key].mode());
        let Some(lender) = lender else {
            let weight = if stored == Mode::Permit { self.permit_of(hold, key).1 } else { 1 };
            return !waiter.wants[key].is_compatible(Usage::of(stored, weight.into()));
        };
        let reads_along =
            |it: &Request| [it.wants[key], waiter.wants[key]] == [RequestedMode::Shared; 2];
        let is_same_lease =
            (lender.0, self.permit_of(lender, key).0) == (hold.0, self.permit_of(hold, key).0);
        is_same_lease && !reads_along(theirs) && !reads_along(&self.live[&lender])
    }
}
