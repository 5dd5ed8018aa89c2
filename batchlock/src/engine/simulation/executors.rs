//! Blocking calls, and calls that run on top of a body which does not await them.

use super::checker::{Id, Request, Requests};
use super::workload::Occasion;
use super::{Run, Step, World};
use crate::manager::{Caller, Executor, Goal};
use crate::protocol::RequestedMode;

const EXECUTORS: u64 = 2;

/// How a nested request stands to the bodies around it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relation {
    Awaited,
    Unrelated,
    Sealed,
}

impl World {
    pub(super) fn random_caller(&mut self, node: usize, occasion: &Occasion) -> (Caller, Relation) {
        let executor = Executor(self.rng.u64(..EXECUTORS));
        if self.run != Run::Interference || self.requests.is_blocked(node, executor) {
            return (Caller::Free, Relation::Awaited);
        }
        let is_nested = matches!(occasion, Occasion::Inside(..));
        match self.rng.u8(..8) {
            0 => (Caller::Blocks(executor), Relation::Sealed),
            1 if is_nested => (Caller::Free, Relation::Unrelated),
            1 | 2 => (Caller::Awaits(executor), Relation::Awaited),
            _ => (Caller::Runs(executor), Relation::Awaited),
        }
    }

    /// Whether it is the step of a body whose executor is blocked.
    pub(super) fn stands_still(&self, step: &Step) -> bool {
        let (Step::Finish(id, _) | Step::Cancel(id)) = step else { return false };
        let caller = self.requests.live.get(id).map(|request| request.caller);
        matches!(caller, Some(Caller::Runs(executor)) if self.requests.is_blocked(id.0, executor))
    }
}

impl Requests {
    fn is_blocked(&self, node: usize, executor: Executor) -> bool {
        let blocks = |it: &Request| it.caller == Caller::Blocks(executor) && it.grant.is_none();
        self.live.iter().any(|(id, request)| id.0 == node && blocks(request))
    }

    /// Checks a `Busy` error. It must report a deadlock if the request keeps a body that is in its
    /// way from running. It must not if no such body has one of its keys and the request is in no
    /// cycle.
    pub(super) fn check_stall(&self, id: Id, is_deadlock: bool, now: std::time::Instant) {
        let (request, mut is_certain, mut is_possible) = (&self.live[&id], false, false);
        for (other, theirs) in self.live.iter().filter(|(other, _)| other.0 == id.0) {
            let Some(grant) = &theirs.grant else { continue };
            for (key, wanted) in
                request.wants.iter().filter(|(key, _)| grant.fences.contains_key(*key))
            {
                let is_beneath =
                    request.relation != Relation::Awaited && request.is_inside(*other, key);
                let (is_stopped, may_be_stopped) = match (request.caller, theirs.caller) {
                    (Caller::Blocks(ours), Caller::Runs(theirs)) => {
                        (ours == theirs, ours == theirs)
                    }
                    (Caller::Blocks(ours), Caller::Awaits(theirs)) => (false, ours == theirs),
                    _ => (false, false),
                };
                let conflict = [*wanted, theirs.wants[key]].contains(&RequestedMode::Exclusive);
                is_certain |= is_stopped && conflict && theirs.valid_grant(now).is_some();
                is_possible |= may_be_stopped || is_beneath;
            }
        }
        assert!(is_deadlock || !is_certain, "{id:?} stopped its holder, and was not told: {self}");
        // Keys are nested in order, but one whose lender has let it go is asked for out of order.
        let is_true = !is_deadlock || is_possible || self.wait_graph().has_cycle(id, |_| true);
        assert!(is_true, "{id:?} stopped no holder, and is in no cycle: {self}");
    }

    /// A request that no body awaits has been granted.
    pub(super) fn check_nothing_is_borrowed(&self, id: Id, now: std::time::Instant) {
        let request = &self.live[&id];
        if request.relation == Relation::Awaited || !matches!(request.goal, Goal::All) {
            return;
        }
        for (key, wanted) in &request.wants {
            let has_it =
                |it: &&Request| it.valid_grant(now).is_some_and(|it| it.fences.contains_key(key));
            let around =
                request.ancestors.iter().filter(|(other, _)| request.is_inside(*other, key));
            for lender in around.filter_map(|(other, _)| self.live.get(other)).filter(has_it) {
                let are_readers =
                    (*wanted, lender.wants[key]) == (RequestedMode::Shared, RequestedMode::Shared);
                assert!(
                    are_readers && request.relation == Relation::Unrelated,
                    "{id:?} borrowed {key}: {self}"
                );
            }
        }
    }
}
