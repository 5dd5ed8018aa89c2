//! Works out who is in a deadlock from what the callers know, and holds the engines' reports to
//! that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::MS;
use super::checker::{Id, Request, Requests};
use crate::manager::Goal;
use crate::protocol::{Key, Mode, RequestedMode};

/// Longer than both a rollback and the time for which a broken cycle is still reported.
const RECENTLY: Duration = MS.saturating_mul(120);

/// When each request was first and last seen in a cycle, in its latest spell.
#[derive(Default)]
pub(super) struct Cycles(BTreeMap<Id, (Instant, Option<Instant>)>);

impl Cycles {
    pub(super) fn update(&mut self, requests: &Requests, now: Instant) {
        for id in requests.live.keys().filter(|id| requests.is_nested_waiter(**id)) {
            match (requests.is_in_a_cycle(*id, |_| true), self.0.get_mut(id)) {
                (true, Some((_, None))) | (false, None | Some((_, Some(_)))) => {}
                (true, _) => _ = self.0.insert(*id, (now, None)),
                (false, Some((_, until))) => *until = Some(now),
            }
        }
    }

    pub(super) fn check_busy(&self, id: Id, is_deadlock: bool, now: Instant) {
        let spell = self.0.get(&id);
        let was_in_one = spell.is_some_and(|(_, until)| until.is_none_or(|it| now < it + RECENTLY));
        assert!(was_in_one || !is_deadlock, "{id:?} was in no cycle");
        let is_stuck =
            spell.is_some_and(|(since, until)| until.is_none() && *since + RECENTLY < now);
        assert!(is_deadlock || !is_stuck, "{id:?} was not told of its cycle");
    }
}

impl Requests {
    pub(super) fn check_deadlock_warning(&self, id: Id, now: Instant) {
        let is_slow = |request: &Request| request.started + 1000 * MS <= now;
        assert!(self.is_in_a_cycle(id, is_slow), "{id:?} is in no cycle: {self}");
    }

    pub(super) fn is_nested_waiter(&self, id: Id) -> bool {
        let Request { grant, goal, ancestors, .. } = &self.live[&id];
        grant.is_none() && matches!(goal, Goal::All) && !ancestors.is_empty()
    }

    pub(super) fn is_in_a_cycle(&self, start: Id, counts: impl Fn(&Request) -> bool) -> bool {
        let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
        while let Some(id) = next.pop() {
            let here = self.live.iter().filter(|(other, _)| other.0 == id.0);
            for key in self.live[&id].wants.keys() {
                for (hold, _) in here.clone().filter(|(hold, _)| self.blocks(**hold, id, key)) {
                    let inside =
                        here.clone().filter(|(_, it)| it.is_inside(*hold, key) && counts(it));
                    let waiters = inside.map(|(id, _)| *id).filter(|id| self.is_nested_waiter(*id));
                    next.extend(waiters.filter(|id| seen.insert(*id)));
                }
            }
        }
        seen.contains(&start)
    }

    fn blocks(&self, hold: Id, waiter: Id, key: &Key) -> bool {
        let fence_of = |id| self.live.get(&id)?.grant.as_ref()?.fences.get(key).copied();
        let (theirs, waiter) = (&self.live[&hold], &self.live[&waiter]);
        let Some(fence) = fence_of(hold).filter(|_| !waiter.is_inside(hold, key)) else {
            return false;
        };
        let is_lost = |id: &Id| {
            self.live.get(id).and_then(|it| it.grant.as_ref()).is_some_and(|it| it.is_lost)
        };
        let mut lenders =
            waiter.ancestors.iter().rev().map(|(id, _)| *id).filter(|id| !is_lost(id));
        let lender = lenders.find(|id| waiter.is_inside(*id, key) && fence_of(*id).is_some());
        let stored = self.stored_mode(key, fence).unwrap_or(theirs.wants[key].mode());
        match (lender, waiter.wants[key]) {
            (Some(lender), wanted) => {
                let reads_along = |it: &Request| {
                    (it.wants[key], wanted) == (RequestedMode::Shared, RequestedMode::Shared)
                };
                fence_of(lender) == Some(fence)
                    && !reads_along(theirs)
                    && !reads_along(&self.live[&lender])
            }
            (None, RequestedMode::Shared) => stored != Mode::Shared,
            (None, RequestedMode::Permit(2..)) => stored != Mode::Permit,
            (None, _) => true,
        }
    }
}
