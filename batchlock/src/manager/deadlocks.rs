//! Finds cycles of nested requests that wait for each other. Nothing here changes what is granted.
//!
//! A hold is taken to wait for every request inside its body, and a request waits for every hold
//! that is [in its way](LockTable::holders_in_the_way). Other waiters are never part of a cycle,
//! because a nested request soon passes them.
//!
//! **Invariant.** Each *suspect* is a nested waiter, and is listed inside each of its ancestors.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::lock_table::LockTable;
use super::request::{Ancestors, LockRequest};
use super::waiter::Waiters;
use crate::protocol::{Key, Label, RequestId};

/// A search runs under the engine's mutex, where it must not delay a renewal. So each search has a
/// few steps of its own, and all searches share a larger budget for each second.
const OWN_STEPS: usize = 100;
const SHARED_STEPS: usize = 100_000;
/// The first request of a cycle to give up breaks the cycle. Others that give up within this time,
/// before its keys could be released, are still told of the deadlock.
const AFTERMATH: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Deadlocks {
    suspects: HashMap<RequestId, Suspect>,
    bodies: HashMap<BodyId, WaitingBody>,
    /// When the current second of the shared budget began, and how many steps have been used in it.
    spent: Option<(Instant, usize)>,
}

/// Names a body: its hold, and if that was split, the key of its guard.
type BodyId = (RequestId, Option<Key>);

#[derive(Default)]
struct WaitingBody {
    waiters: BTreeSet<RequestId>,
    is_reported: bool,
}

struct Suspect {
    ancestors: Ancestors,
    is_slow: bool,
    /// When another request of the same cycle gave up, and the description of that cycle.
    broken: Option<(Instant, Arc<str>)>,
}

/// One step of a cycle: a waiter wants a key that a body holds. The next step's waiter is inside
/// that body.
#[derive(Clone)]
pub(super) struct Edge {
    pub(super) waiter: RequestId,
    pub(super) label: Label,
    pub(super) key: Key,
    pub(super) body: BodyId,
}

/// What a search reads, and the request from which it starts. That request need not be parked.
pub(super) struct WaitGraph<'a> {
    pub(super) id: RequestId,
    pub(super) request: &'a LockRequest,
    pub(super) table: &'a LockTable,
    pub(super) waiters: &'a Waiters,
    pub(super) now: Instant,
}

impl Deadlocks {
    /// Adds a waiter as a suspect if it is nested. It may have been added already.
    pub(super) fn add(&mut self, id: RequestId, ancestors: &Ancestors) {
        if ancestors.is_empty() || self.suspects.contains_key(&id) {
            return;
        }
        for body in bodies(ancestors) {
            self.bodies.entry(body).or_default().waiters.insert(id);
        }
        let suspect = Suspect { ancestors: ancestors.clone(), is_slow: false, broken: None };
        self.suspects.insert(id, suspect);
    }

    /// Forgets a request that has stopped waiting, whether or not it was a suspect.
    pub(super) fn remove(&mut self, id: RequestId) {
        // This is nearly always so, and is cheaper to check than hashing the id.
        if self.suspects.is_empty() {
            return;
        }
        let Some(suspect) = self.suspects.remove(&id) else { return };
        for body in bodies(&suspect.ancestors) {
            if let Entry::Occupied(mut body) = self.bodies.entry(body)
                && body.get_mut().waiters.remove(&id)
                && body.get().waiters.is_empty()
            {
                body.remove();
            }
        }
    }

    /// A waiter has become slow. Returns the cycle of slow waiters that it closes, unless all the
    /// bodies in that cycle have been reported before. Each body may have thousands of waiters.
    pub(super) fn find_new(&mut self, graph: &WaitGraph) -> Option<Vec<Edge>> {
        self.suspects.get_mut(&graph.id).filter(|it| !it.is_slow)?.is_slow = true;
        let (cycle, mut is_new) = (self.find(graph, |suspect| suspect.is_slow)?, false);
        for edge in &cycle {
            let body = self.bodies.get_mut(&edge.body).expect("a cycle's bodies have waiters");
            is_new |= !std::mem::replace(&mut body.is_reported, true);
        }
        is_new.then_some(cycle)
    }

    /// A request is giving up. Returns the description of the cycle that it is in, or was in a
    /// moment ago.
    pub(super) fn give_up(
        &mut self,
        graph: &WaitGraph,
        describe: impl FnOnce(&[Edge]) -> Arc<str>,
    ) -> Option<Arc<str>> {
        let Some(cycle) = self.find(graph, |_| true) else {
            let (at, text) = self.suspects.get(&graph.id)?.broken.clone()?;
            return (graph.now < at + AFTERMATH).then_some(text);
        };
        let text = describe(&cycle);
        for edge in cycle {
            let broken = Some((graph.now, text.clone()));
            self.suspects.entry(edge.waiter).and_modify(|suspect| suspect.broken = broken);
        }
        Some(text)
    }

    /// The shortest cycle through the request and through suspects that `counts` accepts. It starts
    /// at its oldest waiter.
    fn find(&mut self, graph: &WaitGraph, counts: fn(&Suspect) -> bool) -> Option<Vec<Edge>> {
        if self.suspects.is_empty() || !graph.request.is_nested() {
            return None;
        }
        let recent = self.spent.filter(|(since, _)| graph.now < *since + Duration::from_secs(1));
        let (since, spent) = recent.unwrap_or((graph.now, 0));
        let allowed = OWN_STEPS + SHARED_STEPS - spent;
        let mut search = CycleSearch::new(self, graph, allowed);
        let cycle = search.run(counts).break_value().flatten();
        let used = allowed - search.steps_left;
        self.spent = Some((since, spent + used.saturating_sub(OWN_STEPS)));
        let mut cycle = cycle?;
        let oldest = (0..cycle.len()).min_by_key(|position| cycle[*position].waiter)?;
        cycle.rotate_left(oldest);
        Some(cycle)
    }
}

/// A breadth-first search from body to body, which ends at a body that encloses the request.
struct CycleSearch<'a> {
    deadlocks: &'a Deadlocks,
    graph: &'a WaitGraph<'a>,
    goals: HashSet<BodyId>,
    seen: HashSet<BodyId>,
    /// Each edge that has been found, with the position of the edge before it.
    found: Vec<(Edge, Option<usize>)>,
    steps_left: usize,
}

impl<'a> CycleSearch<'a> {
    fn new(deadlocks: &'a Deadlocks, graph: &'a WaitGraph, steps_left: usize) -> Self {
        let goals = bodies(&graph.request.nesting.ancestors).collect();
        Self { deadlocks, graph, goals, seen: HashSet::default(), found: Vec::new(), steps_left }
    }

    /// Breaks with the cycle if there is one, and with `None` if its steps run out.
    fn run(&mut self, counts: fn(&Suspect) -> bool) -> ControlFlow<Option<Vec<Edge>>> {
        let (Deadlocks { suspects, bodies, .. }, graph) = (self.deadlocks, self.graph);
        self.step()?;
        self.follow(graph.id, graph.request, None)?;
        let mut position = 0;
        while let Some((edge, _)) = self.found.get(position) {
            for &waiter in &bodies[&edge.body].waiters {
                self.step()?;
                if counts(&suspects[&waiter]) {
                    self.follow(waiter, graph.waiters.request(waiter), Some(position))?;
                }
            }
            position += 1;
        }
        Continue(())
    }

    /// Adds an edge to each body that is in a waiter's way.
    fn follow(
        &mut self,
        waiter: RequestId,
        request: &LockRequest,
        before: Option<usize>,
    ) -> ControlFlow<Option<Vec<Edge>>> {
        for key in request.keys.iter() {
            self.step()?;
            let edge = |body| Edge {
                waiter,
                label: request.options.label.clone(),
                key: key.clone(),
                body,
            };
            for hold in self.graph.table.holders_in_the_way(key, request) {
                self.step()?;
                for body in [(hold, None), (hold, Some(key.clone()))] {
                    if self.goals.contains(&body) {
                        return Break(Some(self.path_to(edge(body), before)));
                    }
                    if self.deadlocks.bodies.contains_key(&body) && self.seen.insert(body.clone()) {
                        self.found.push((edge(body), before));
                    }
                }
            }
        }
        Continue(())
    }

    fn step(&mut self) -> ControlFlow<Option<Vec<Edge>>> {
        if self.steps_left == 0 {
            return Break(None);
        }
        self.steps_left -= 1;
        Continue(())
    }

    fn path_to(&self, last: Edge, before: Option<usize>) -> Vec<Edge> {
        let positions = std::iter::successors(before, |position| self.found[*position].1);
        let mut path = vec![last];
        path.extend(positions.map(|position| self.found[position].0.clone()));
        path.reverse();
        path
    }
}

fn bodies(ancestors: &Ancestors) -> impl Iterator<Item = BodyId> {
    ancestors.iter().map(|(id, only)| (id, only.cloned()))
}

#[cfg(test)]
impl Deadlocks {
    pub(super) fn check(&self, waiters: &Waiters) {
        let expected = self.suspects.keys().flat_map(|id| {
            bodies(&waiters.request(*id).nesting.ancestors).map(move |body| (body, *id))
        });
        let listed = self.bodies.iter().flat_map(|(body, WaitingBody { waiters, .. })| {
            assert!(!waiters.is_empty());
            waiters.iter().map(move |id| (body.clone(), *id))
        });
        assert_eq!(BTreeSet::from_iter(listed), BTreeSet::from_iter(expected));
    }
}
