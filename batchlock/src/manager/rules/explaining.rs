//! Tells a caller what its request is waiting for. Nothing here changes what is granted.

use std::sync::Arc;

use super::state::Manager;
use crate::manager::deadlocks::{Edge, WaitGraph};
use crate::manager::holds::Holds;
use crate::manager::lock_table::Blocker;
use crate::manager::obstacle::{self, Obstacle};
use crate::manager::output::{Output, Report};
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{Error, Holder, Key, RequestId};

impl Manager {
    pub(super) fn report_blocked(
        &mut self,
        waiter: &mut LocalWaiter,
        key: &Key,
        by: Blocker,
        is_new: bool,
    ) {
        self.promote_ancestors(&waiter.request);
        for report in waiter.reports.note_blocked(is_new, self.now) {
            let obstacle = self.obstacle(waiter, key, by).into();
            self.outputs.push_back((waiter.id(), Output::Blocked { obstacle, report }));
        }
    }

    /// Watches a queued waiter. Once it is slow, it is shown to other processes, and any cycle that
    /// it closes is reported.
    pub(super) fn watch_for_deadlock(&mut self, waiter: &LocalWaiter) {
        let (id, request, now) = (waiter.id(), &waiter.request, self.now);
        self.deadlocks.add(id, request.lenders());
        let Some(key) = waiter.queueing.blocked_by().filter(|_| waiter.is_slow(now)) else {
            return;
        };
        self.table.show(key, waiter.order);
        let graph = WaitGraph { id, request, table: &self.table, waiters: &self.waiters, now };
        if let Some(cycle) = self.deadlocks.find_new(&graph) {
            let Edge { key, body, .. } =
                cycle.iter().find(|it| it.waiter == id).expect("it is in it");
            let obstacle = self.obstacle(waiter, key, Blocker::Holder(body.0));
            let obstacle =
                Obstacle { cycle: Some(describe(&cycle, &self.holds)), ..obstacle }.into();
            self.outputs.push_back((id, Output::Blocked { obstacle, report: Report::Deadlock }));
        }
    }

    /// The error for a waiter whose wait has ended.
    pub(super) fn busy(&mut self, waiter: &LocalWaiter, key: &Key, by: Blocker) -> Error {
        let (id, request, now) = (waiter.id(), &waiter.request, self.now);
        let graph = WaitGraph { id, request, table: &self.table, waiters: &self.waiters, now };
        let cycle = self.deadlocks.give_up(&graph, |cycle| describe(cycle, &self.holds));
        Obstacle { cycle, ..self.obstacle(waiter, key, by) }.into_error()
    }

    /// Describes what blocks `waiter` on `key`, as far as this locker knows.
    fn obstacle(&self, waiter: &LocalWaiter, key: &Key, by: Blocker) -> Obstacle {
        let holder = match by {
            Blocker::Holder(id) => self.holder_here(id, key),
            _ => self.table.holder_elsewhere(key, waiter.request.modes.of(key)),
        };
        let is_held_here = matches!(by, Blocker::Holder(_))
            || holder.as_ref().is_some_and(|holder| self.is_own_lease(holder));
        let holding = obstacle::name_some(self.holds.keys_of(&waiter.request.nesting.ancestors));
        Obstacle { key: key.clone(), holder, is_held_here, holding, cycle: None }
    }

    pub(super) fn holder_here(&self, hold: RequestId, key: &Key) -> Option<Holder> {
        let lease = self.leases.summary(self.table.lease_of(hold, key), key, self.now);
        Some(self.store.own_holder(key, lease))
    }

    fn is_own_lease(&self, holder: &Holder) -> bool {
        holder.id.token_of(self.store.identity()).is_some_and(|token| self.leases.contains(token))
    }
}

fn describe(cycle: &[Edge], holds: &Holds) -> Arc<str> {
    let name = |label: &str| match label {
        "" => "a request with no label".to_owned(),
        label => format!("{label:?}"),
    };
    let befores = cycle.last().into_iter().chain(cycle);
    let steps = befores.zip(cycle).map(|(before, Edge { label, key, .. })| {
        let (holder, held) = (name(holds.label(before.body.0)), &before.key);
        format!("{holder} holds key {held:?}, and inside it {} waits for key {key:?}", name(label))
    });
    Vec::from_iter(steps).join("; ").into()
}
