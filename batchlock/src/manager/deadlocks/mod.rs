//! Finds cycles of nested requests that wait for each other, in one locker or across many.
//!
//! A hold is taken to wait for every request inside its body, and a request waits for every hold
//! that is [in its way](LockTable::holders_in_the_way). Other waiters are never part of a cycle,
//! because a nested request soon passes them.
//!
//! A hold is granted before anything inside it begins, so a cycle is closed by its youngest waiter. Each
//! nested waiter therefore searches after a second, and follows only older waiters. Only the youngest of a
//! cycle can find it that way, which makes that one the cycle's only victim.
//!
//! Where a chain of waits leaves the locker, a [`Probe`] follows it to the lockers that hold those keys.
//! Each of them carries the search on through its own tables. They do so at different times, so a probe that
//! comes back may have seen waits that never existed together. A cycle counts only when a probe that was
//! sent after that comes back by the same holds and waiters, which must all have existed in between.

mod search;
mod suspects;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use self::search::Search;
pub(super) use self::search::{Finding, Start, Step};
use self::suspects::Suspects;
use super::lock_table::LockTable;
use super::request::{Ancestors, LockRequest};
use super::waiter::Waiters;
use crate::protocol::{ChainLink, Key, Priority, Probe, RequestId, Seniority};
use crate::support::round_down;

/// When a waiter first searches. By then every older one is slow, so its locker has a row and is listening.
const FIRST_SEARCH: Duration = Duration::from_millis(1100);
/// A probe can be lost, so each search is repeated. It is rare, because it costs the store a call.
const SEARCH_INTERVAL: Duration = Duration::from_secs(20);
/// Searches come due in steps of this length, so that their probes share calls.
const STEP: Duration = Duration::from_millis(250);
/// A search runs under the engine's mutex, where it must not delay a renewal. So each search has a
/// few steps of its own, and all those in one [`STEP`] of time share a larger budget.
const OWN_STEPS: usize = 100;
const SHARED_STEPS: usize = 50_000;
/// The most cycles that a waiter remembers while it waits to see one of them again.
const MOST_SIGHTINGS: usize = 16;
/// The first request of a cycle to give up breaks the cycle. Others that give up within this time,
/// before its keys could be released, are still told of the deadlock.
const AFTERMATH: Duration = Duration::from_millis(100);

pub(super) struct Deadlocks {
    suspects: Suspects,
    locker: Arc<str>,
    epoch: Instant,
    /// When the current budget ends, and how many of its steps are left.
    budget: (Instant, usize),
    /// The waiters that each round of probes has reached under this budget. A probe may come by many ways.
    reached: HashSet<(Seniority, u32, RequestId)>,
}

/// What a search reads.
#[derive(Clone, Copy)]
pub(super) struct WaitGraph<'a> {
    pub(super) table: &'a LockTable,
    pub(super) waiters: &'a Waiters,
    pub(super) now: Instant,
}

/// What a waiter makes of a cycle that one of its probes has found.
pub(super) enum Certainty {
    Certain,
    /// It must send another probe, to see the cycle again.
    SeenOnce,
    /// Such a probe is already on its way.
    Outdated,
}

impl Deadlocks {
    pub(super) fn new(locker: Arc<str>, epoch: Instant) -> Self {
        let (suspects, reached) = Default::default();
        Self { suspects, locker, epoch, budget: (epoch, 0), reached }
    }

    /// Adds a waiter that `began` then as a suspect, if it is nested. It may have been added already.
    pub(super) fn add(
        &mut self,
        id: RequestId,
        ancestors: &Ancestors,
        priority: Priority,
        began: Instant,
    ) {
        if !ancestors.is_empty() && self.suspects.get(id).is_none() {
            self.suspects.add(id, ancestors, priority, self.align(began + FIRST_SEARCH));
        }
    }

    /// Forgets a request that has stopped waiting, whether or not it was a suspect.
    pub(super) fn remove(&mut self, id: RequestId) {
        // This is nearly always so, and is cheaper to check than hashing the id.
        if !self.suspects.is_empty() {
            self.suspects.remove(id);
        }
    }

    /// A guard has ended under the waiters inside it. They must now wait for the keys that they would have
    /// borrowed, which can close a cycle. So they count as new, with the `priority` of this moment.
    pub(super) fn note_ended(
        &mut self,
        body: (RequestId, Option<&Key>),
        priority: impl Fn() -> Priority,
        now: Instant,
    ) {
        if self.suspects.is_empty() {
            return;
        }
        let inside = self.suspects.inside(&(body.0, body.1.cloned())).cloned().unwrap_or_default();
        for id in inside {
            self.suspects.get_mut(id).into_iter().for_each(|it| it.priority = priority());
            self.suspects.set_due(id, self.align(now + FIRST_SEARCH));
        }
    }

    /// Probes may have been lost, so every search is repeated soon.
    pub(super) fn search_soon(&mut self, now: Instant) {
        let at = self.align(now + FIRST_SEARCH);
        self.suspects.due_after(at).into_iter().for_each(|id| self.suspects.set_due(id, at));
    }

    /// A waiter whose search is due.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<RequestId> {
        let (_, id) = self.suspects.next_due().filter(|(at, _)| *at <= now)?;
        self.suspects.set_due(id, self.align(now + SEARCH_INTERVAL));
        Some(id)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.suspects.next_due().map(|(at, _)| at)
    }

    pub(super) fn locker(&self) -> &Arc<str> {
        &self.locker
    }

    /// Starts a suspect's next round of probes. Returns its seniority, and the number of the round.
    pub(super) fn next_round(&mut self, id: RequestId) -> (Seniority, u32) {
        let suspect = self.suspects.get_mut(id).expect("only a suspect searches");
        suspect.rounds += 1;
        (
            Seniority { priority: suspect.priority, locker: self.locker.clone(), id },
            suspect.rounds - 1,
        )
    }

    /// Carries a probe's search on in this locker. It finds nothing if its origin has stopped waiting here.
    pub(super) fn search(&mut self, graph: WaitGraph, probe: &Probe, start: Start) -> Finding {
        let steps = self.allowance(graph.now);
        let (Self { suspects, locker, reached, .. }, Probe { origin, round, path, .. }) =
            (&mut *self, probe);
        let here = match suspects.get(origin.id) {
            _ if origin.locker != *locker => None,
            Some(suspect) => Some((origin.id, &suspect.ancestors)),
            None => return Finding::Exits(Vec::new()),
        };
        let on_path =
            HashSet::from_iter(path.iter().filter(|it| it.locker == *locker).map(|it| it.waiter));
        let mut follows = |id| {
            let priority = suspects.get(id).expect("it is inside a body").priority;
            (priority, &*locker, id) < (origin.priority, &origin.locker, origin.id)
                && !on_path.contains(&id)
                && reached.insert((origin.clone(), *round, id))
        };
        let mut search =
            Search::new((suspects, graph.table, graph.waiters), here, &mut follows, steps);
        let (finding, steps_left) = (search.run(start), search.steps_left);
        self.budget.1 = self.budget.1.min(steps_left);
        finding
    }

    /// Records a `cycle` that a suspect's probe of this `round` has found across lockers.
    pub(super) fn note_sighting(
        &mut self,
        id: RequestId,
        round: u32,
        cycle: &[ChainLink],
    ) -> Certainty {
        let suspect = self.suspects.get_mut(id).expect("the search has just found it");
        match suspect.sightings.iter().find(|(seen, _)| seen == cycle) {
            Some((_, rounds_by_then)) if *rounds_by_then <= round => return Certainty::Certain,
            Some(_) => {}
            None => {
                suspect
                    .sightings
                    .drain(..suspect.sightings.len().saturating_sub(MOST_SIGHTINGS - 1));
                suspect.sightings.push((cycle.to_vec(), suspect.rounds));
            }
        }
        if round.checked_add(1) == Some(suspect.rounds) {
            Certainty::SeenOnce
        } else {
            Certainty::Outdated
        }
    }

    /// A request is giving up before any search has failed it. Returns the cycle that it is in, within this
    /// locker.
    pub(super) fn cycle_through(
        &mut self,
        graph: WaitGraph,
        id: RequestId,
        request: &LockRequest,
    ) -> Option<Vec<Step>> {
        if self.suspects.is_empty() || !request.is_nested() {
            return None;
        }
        let (steps, mut follows) = (self.allowance(graph.now), |_| true);
        let (tables, origin) =
            ((&self.suspects, graph.table, graph.waiters), (id, &request.nesting.ancestors));
        let mut search = Search::new(tables, Some(origin), &mut follows, steps);
        let (finding, steps_left) = (search.run(Start::Origin(request)), search.steps_left);
        self.budget.1 = self.budget.1.min(steps_left);
        if let Finding::Cycle(cycle) = finding { Some(cycle) } else { None }
    }

    /// A request has given up in this cycle, which `text` describes.
    pub(super) fn note_broken(&mut self, cycle: &[Step], text: &Arc<str>, now: Instant) {
        for step in cycle {
            self.suspects
                .get_mut(step.waiter)
                .into_iter()
                .for_each(|it| it.broken = Some((now, text.clone())));
        }
    }

    /// The description of a cycle that the request was in until another gave up a moment ago.
    pub(super) fn aftermath(&self, id: RequestId, now: Instant) -> Option<Arc<str>> {
        let (at, text) = self.suspects.get(id)?.broken.clone()?;
        (now < at + AFTERMATH).then_some(text)
    }

    /// How many steps the next search may take.
    fn allowance(&mut self, now: Instant) -> usize {
        if self.budget.0 <= now {
            self.budget = (self.align(now), SHARED_STEPS);
            self.reached.clear();
        }
        OWN_STEPS + self.budget.1
    }

    /// The first whole number of steps after `at`.
    fn align(&self, at: Instant) -> Instant {
        round_down(at, self.epoch, STEP) + STEP
    }

    #[cfg(test)]
    pub(super) fn check(&self, waiters: &Waiters) {
        self.suspects.check(|id| &waiters.request(id).nesting.ancestors);
    }
}
