//! Breaks [deadlocks](crate::manager::deadlocks): runs the searches, passes probes on, and fails the victim.

use std::sync::Arc;

use super::purpose::Purpose;
use super::state::Manager;
use crate::manager::deadlocks::{Certainty, Finding, Start, Step, WaitGraph};
use crate::manager::lock_table::Blocker;
use crate::manager::obstacle::{self, Obstacle};
use crate::manager::output::{Output, Report};
use crate::manager::request::LockRequest;
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{
    Action, Admin, ChainLink, Key, KeyMap, Keys, Op, Priority, Probe, RequestId, RequestedMode,
    SendProbe, WantedKeys,
};
use crate::replication::OpResult;

/// Before a probe goes further than this, the queues of its origin's held keys are read. The chain can
/// only be a cycle if an older waiter wants one of those. Otherwise a long chain that is no cycle would cost
/// a call for each pair of its waiters.
const UNCHECKED_HOPS: u32 = 3;
/// If the origin holds more keys than this, its probes go on unchecked.
const MOST_HELD: usize = 8;

impl Manager {
    /// Watches a queued waiter. Once it is slow, it is shown to other processes.
    pub(super) fn watch_for_deadlock(&mut self, waiter: &LocalWaiter) {
        let (id, began) = (waiter.id(), waiter.deadline.started());
        self.deadlocks.add(id, waiter.request.lenders(), waiter.first_priority(), began);
        if let Some(key) = waiter.queueing.blocked_by().filter(|_| waiter.is_slow(self.now)) {
            self.table.show(key, waiter.order);
        }
    }

    /// Starts a round of a nested waiter's search. One that `confirms` a cycle needs no check on its way.
    pub(super) fn search_for_deadlock(&mut self, id: RequestId, confirms: bool) {
        let ((origin, round), request) = (self.deadlocks.next_round(id), self.waiters.request(id));
        let held =
            Vec::from_iter(self.holds.keys_of(request.lenders()).take(MOST_HELD + 1).cloned());
        let held = if confirms || held.len() > MOST_HELD { Keys::default() } else { held.into() };
        let probe = Probe { origin, round, hops: 0, held, path: Vec::new() };
        let graph = WaitGraph { table: &self.table, waiters: &self.waiters, now: self.now };
        let finding = self.deadlocks.search(graph, &probe, Start::Origin(request));
        self.act_on(finding, probe);
    }

    /// Another locker's probe has come, whose last waiter `wants` keys that this locker holds.
    pub(super) fn take_probe(&mut self, probe: Arc<Probe>, wants: &[(Key, RequestedMode)]) {
        let graph = WaitGraph { table: &self.table, waiters: &self.waiters, now: self.now };
        let finding = self.deadlocks.search(graph, &probe, Start::Wants(wants));
        self.act_on(
            finding,
            Probe { hops: probe.hops.saturating_add(1), ..Arc::unwrap_or_clone(probe) },
        );
    }

    /// The queues of a probe's held keys have been read. The `probes` go on if a waiter there is no younger
    /// than the probe's origin, which has this `priority`.
    pub(super) fn finish_probe_check(
        &mut self,
        priority: Priority,
        probes: Vec<Op>,
        result: OpResult,
    ) {
        let survey =
            |outcome| self.store.survey(outcome, |key| self.table.first_priority(key), self.now);
        if result.map(survey).is_ok_and(|it| it.queue().iter().any(|row| row.priority <= priority))
        {
            self.store.send_probes(probes, self.now);
        }
    }

    /// The description of the cycle that a waiter is giving up in, or was in a moment ago.
    pub(super) fn cycle_at_give_up(&mut self, waiter: &LocalWaiter) -> Option<Arc<str>> {
        let (id, now) = (waiter.id(), self.now);
        let graph = WaitGraph { table: &self.table, waiters: &self.waiters, now };
        let Some(cycle) = self.deadlocks.cycle_through(graph, id, &waiter.request) else {
            return self.deadlocks.aftermath(id, now);
        };
        let request = |it| if it == id { &waiter.request } else { self.waiters.request(it) };
        let links = Vec::from_iter(cycle.iter().map(|step| self.link(step, request(step.waiter))));
        let text = obstacle::describe_cycle(&links);
        self.deadlocks.note_broken(&cycle, &text, now);
        Some(text)
    }

    fn act_on(&mut self, finding: Finding, probe: Probe) {
        match finding {
            Finding::Cycle(chain) => {
                let (id, cycle) = (probe.origin.id, self.extend(&probe.path, &chain));
                match probe.hops {
                    0 => self.fail_victim(id, &cycle),
                    _ => match self.deadlocks.note_sighting(id, probe.round, &cycle) {
                        Certainty::Certain => self.fail_victim(id, &cycle),
                        Certainty::SeenOnce => self.search_for_deadlock(id, true),
                        Certainty::Outdated => {}
                    },
                }
            }
            Finding::Exits(exits) => self.pass_on(&probe, exits),
        }
    }

    fn pass_on(&mut self, probe: &Probe, exits: Vec<(Vec<Step>, WantedKeys)>) {
        let op = |(chain, wants): (Vec<Step>, WantedKeys)| {
            let (origin, held) = (probe.origin.clone(), probe.held.clone());
            let probe =
                Probe { origin, held, path: self.extend(&probe.path, &chain), ..*probe }.into();
            let keys = wants.iter().map(|(key, _)| key.clone()).collect();
            Op { keys, action: Action::Probe(SendProbe { probe, modes: KeyMap::new(wants) }) }
        };
        let probes = Vec::from_iter(exits.into_iter().map(op));
        if probes.is_empty() || probe.hops != UNCHECKED_HOPS || probe.held.is_empty() {
            return self.store.send_probes(probes, self.now);
        }
        let reads =
            probe.held.iter().map(|key| Op::on(key.clone(), Action::Admin(Admin::ReadQueue)));
        self.store.submit_admin(
            Purpose::ProbeCheck(probe.origin.priority, probes),
            reads.collect(),
            self.now,
        );
    }

    /// The victim waits for the first link's key, and is the last link's waiter.
    fn fail_victim(&mut self, id: RequestId, cycle: &[ChainLink]) {
        let (waiter, first) = (self.waiters.take(id), &cycle[0]);
        let is_held_here = first.locker == *self.deadlocks.locker()
            && self.table.has_claim(first.hold, &first.key);
        let by = if is_held_here { Blocker::Holder(first.hold) } else { Blocker::Store };
        let obstacle = Obstacle {
            cycle: Some(obstacle::describe_cycle(cycle)),
            ..self.obstacle(&waiter, &first.key, by)
        };
        self.output(
            id,
            Output::Blocked { obstacle: obstacle.clone().into(), report: Report::Deadlock },
        );
        self.abort(waiter, Some(obstacle.into_error()));
    }

    /// A probe's `path`, followed by a `chain` of this locker's.
    fn extend(&self, path: &[ChainLink], chain: &[Step]) -> Vec<ChainLink> {
        let links = chain.iter().map(|step| self.link(step, self.waiters.request(step.waiter)));
        path.iter().cloned().chain(links).collect()
    }

    fn link(&self, Step { key, hold, waiter }: &Step, waiting: &LockRequest) -> ChainLink {
        ChainLink {
            locker: self.deadlocks.locker().clone(),
            process: self.store.identity().process.clone(),
            key: key.clone(),
            hold: *hold,
            hold_label: self.holds.label(*hold).to_string(),
            waiter: *waiter,
            waiter_label: waiting.options.label.to_string(),
        }
    }
}
