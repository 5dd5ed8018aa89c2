//! Follows chains of waits within one locker, breadth first.

use std::ops::ControlFlow;
use std::ops::ControlFlow::{Break, Continue};

use foldhash::{HashMap, HashSet};

use super::suspects::{BodyId, Suspects, bodies};
use crate::manager::lock_table::LockTable;
use crate::manager::request::{Ancestors, LockRequest};
use crate::manager::waiter::Waiters;
use crate::protocol::{Key, RequestId, RequestedMode, WantedKeys};

/// One step of a chain of waits: `hold` has `key`, and inside its body `waiter` waits.
#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) key: Key,
    pub(crate) hold: RequestId,
    pub(crate) waiter: RequestId,
}

pub(crate) enum Finding {
    /// The chain ends at the origin.
    Cycle(Vec<Step>),
    /// The chains that may go on in other lockers, each with the keys that its last waiter wants there.
    Exits(Vec<(Vec<Step>, WantedKeys)>),
}

/// Where a search begins.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// At the origin, which need not be parked.
    Origin(&'a LockRequest),
    /// At the keys that another locker's waiter wants.
    Wants(&'a [(Key, RequestedMode)]),
}

pub(super) struct Search<'a> {
    suspects: &'a Suspects,
    table: &'a LockTable,
    waiters: &'a Waiters,
    /// The waiter that the chain must come back to, if it is this locker's, and the bodies around it.
    origin: Option<RequestId>,
    goals: HashSet<BodyId>,
    /// Says whether to follow a waiter. It is asked about each one once.
    follows: &'a mut dyn FnMut(RequestId) -> bool,
    seen_bodies: HashSet<BodyId>,
    seen_waiters: HashSet<RequestId>,
    /// Each step that has been found, with the position of the step before it.
    found: Vec<(Step, Option<usize>)>,
    /// For each key that another locker may hold, the first step whose waiter wants it in that mode.
    exits: HashMap<(Key, RequestedMode), Option<usize>>,
    pub(super) steps_left: usize,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        (suspects, table, waiters): (&'a Suspects, &'a LockTable, &'a Waiters),
        origin: Option<(RequestId, &Ancestors)>,
        follows: &'a mut dyn FnMut(RequestId) -> bool,
        steps_left: usize,
    ) -> Self {
        let goals = origin.into_iter().flat_map(|(_, ancestors)| bodies(ancestors)).collect();
        let (origin, (seen_bodies, seen_waiters, found, exits)) =
            (origin.map(|it| it.0), Default::default());
        Self {
            suspects,
            table,
            waiters,
            origin,
            goals,
            follows,
            seen_bodies,
            seen_waiters,
            found,
            exits,
            steps_left,
        }
    }

    /// If its steps run out, it returns the exits that it has found by then.
    pub(super) fn run(&mut self, start: Start) -> Finding {
        if let Break(Some(cycle)) = self.explore(start) {
            return Finding::Cycle(cycle);
        }
        let mut exits = Vec::from_iter(self.exits.drain().map(|(want, last)| (last, want)));
        exits.sort_unstable();
        let mut chains = Vec::new();
        for wants in exits.chunk_by(|a, b| a.0 == b.0) {
            let chain = self.chain_to(wants[0].0);
            let Some(left) = self.steps_left.checked_sub(chain.len()) else { break };
            self.steps_left = left;
            chains.push((chain, wants.iter().map(|(_, want)| want.clone()).collect()));
        }
        Finding::Exits(chains)
    }

    /// Breaks with the cycle if there is one, and with `None` if the steps run out.
    fn explore(&mut self, start: Start) -> ControlFlow<Option<Vec<Step>>> {
        match start {
            Start::Origin(request) => self.follow(request, None)?,
            Start::Wants(wants) => {
                for (key, wanted) in wants {
                    self.visit_holders(key, *wanted, &Ancestors::default(), None)?;
                }
            }
        }
        let mut position = 0;
        while let Some((step, _)) = self.found.get(position) {
            self.follow(self.waiters.request(step.waiter), Some(position))?;
            position += 1;
        }
        Continue(())
    }

    /// A batch needs all its keys, so every one counts, and not only the one that it is queued for.
    fn follow(
        &mut self,
        request: &LockRequest,
        last: Option<usize>,
    ) -> ControlFlow<Option<Vec<Step>>> {
        for key in request.keys.iter() {
            let wanted = request.modes.of(key);
            self.visit_holders(key, wanted, request.lenders(), last)?;
            if !wanted.is_rate() && self.table.may_be_held_elsewhere(key, request) {
                self.exits.entry((key.clone(), wanted)).or_insert(last);
            }
        }
        Continue(())
    }

    fn visit_holders(
        &mut self,
        key: &Key,
        wanted: RequestedMode,
        lenders: &Ancestors,
        last: Option<usize>,
    ) -> ControlFlow<Option<Vec<Step>>> {
        self.count_step()?;
        for hold in self.table.holders_in_the_way(key, wanted, lenders) {
            self.count_step()?;
            let step = |waiter| Step { key: key.clone(), hold, waiter };
            for body in [(hold, None), (hold, Some(key.clone()))] {
                if let Some(origin) = self.origin.filter(|_| self.goals.contains(&body)) {
                    return Break(Some([self.chain_to(last), vec![step(origin)]].concat()));
                }
                let Some(inside) =
                    self.suspects.inside(&body).filter(|_| self.seen_bodies.insert(body))
                else {
                    continue;
                };
                for &waiter in inside {
                    self.count_step()?;
                    if self.seen_waiters.insert(waiter) && (self.follows)(waiter) {
                        self.found.push((step(waiter), last));
                    }
                }
            }
        }
        Continue(())
    }

    fn count_step(&mut self) -> ControlFlow<Option<Vec<Step>>> {
        if self.steps_left == 0 {
            return Break(None);
        }
        self.steps_left -= 1;
        Continue(())
    }

    fn chain_to(&self, last: Option<usize>) -> Vec<Step> {
        let positions = std::iter::successors(last, |position| self.found[*position].1);
        let mut chain = Vec::from_iter(positions.map(|position| self.found[position].0.clone()));
        chain.reverse();
        chain
    }
}
