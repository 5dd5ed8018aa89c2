//! Says what a request waits for. Nothing here changes what is granted.

use std::sync::Arc;

use super::Engine;
use crate::engine::answer::Answer;
use crate::engine::deadlocks::{Link, Scene};
use crate::engine::holds::Holds;
use crate::engine::lock_table::Blocker;
use crate::engine::obstacle::{self, Obstacle};
use crate::engine::output::{Output, Report};
use crate::engine::request::{Request, RequestId};
use crate::engine::waiter::Waiter;
use crate::input::keys::Key;
use crate::store::{Verdict, Waiting};
use crate::{Error, Holder};

impl Engine {
    pub(super) fn report_refusal(
        &mut self,
        waiter: &mut Waiter,
        key: &Key,
        by: Blocker,
        is_new: bool,
    ) {
        for report in waiter.note_refusal(is_new, self.now) {
            let obstacle = self.obstacle(waiter, key, by).into();
            self.outputs.push_back((waiter.id(), Output::Blocked { obstacle, report }));
        }
    }

    /// A waiter is in a queue. Once it is slow, other processes can see it there, and a cycle that
    /// it closes is reported.
    pub(super) fn watch_waiter(&mut self, waiter: &Waiter) {
        let (id, request, now) = (waiter.id(), waiter.request(), self.now);
        self.deadlocks.add(id, request.lenders());
        let Some(key) = waiter.blocked_by().filter(|_| waiter.is_slow(now)) else { return };
        self.table.show(key, waiter.ticket());
        let scene = Scene { id, request, table: &self.table, waiters: &self.waiters, now };
        if let Some(cycle) = self.deadlocks.find_new(&scene) {
            let Link { key, body, .. } =
                cycle.iter().find(|it| it.waiter == id).expect("it is in it");
            let obstacle = self.obstacle(waiter, key, Blocker::Holder(body.0));
            let obstacle =
                Obstacle { cycle: Some(describe(&cycle, &self.holds)), ..obstacle }.into();
            self.outputs.push_back((id, Output::Blocked { obstacle, report: Report::Deadlock }));
        }
    }

    /// The error for a waiter whose wait has ended.
    pub(super) fn busy(&mut self, waiter: &Waiter, key: &Key, by: Blocker) -> Error {
        let (id, request, now) = (waiter.id(), waiter.request(), self.now);
        let scene = Scene { id, request, table: &self.table, waiters: &self.waiters, now };
        let cycle = self.deadlocks.give_up(&scene, |cycle| describe(cycle, &self.holds));
        Obstacle { cycle, ..self.obstacle(waiter, key, by) }.into_error()
    }

    /// The error for a request that needs a key from a body which it blocks, and which lends nothing.
    pub(super) fn reentry(&self, request: &Request) -> Option<Error> {
        let (key, hold) = self.table.sealed_key(request)?;
        let more = "; that body is on this same thread and does not await this call, and blocking code \
                    does not re-enter: await the call, leave the key to the outer one, or try again \
                    after that has returned";
        Some(Error::busy(key, self.holder_here(hold, key), more, true))
    }

    /// Completes a queue that the store has read. This locker's first waiter may have no row there.
    pub(super) fn add_own_waiter(&self, Answer { op, verdict, .. }: &mut Answer) {
        let Verdict::Queued(all) = verdict else { return };
        let time = self.tickets.server_time(self.now);
        // Ranks are on the clock that is furthest ahead, which need not be that of the key's server.
        for other in all.iter_mut().filter(|_| self.tickets.has_heard_a_clock()) {
            other.waited = other.waited.max(Waiting::new(other.rank, time, None).waited);
        }
        if let Some(rank) = self.table.first_rank(&op.keys[0]) {
            let own = Waiting::new(rank, time, Some(self.leases.process().to_owned()));
            all.insert(all.partition_point(|other| other.rank < rank), own);
        }
    }

    /// Its holder is one that leaves `waiter` no room on `key`, as far as this locker knows.
    fn obstacle(&self, waiter: &Waiter, key: &Key, by: Blocker) -> Obstacle {
        let holder = match by {
            Blocker::Holder(id) => self.holder_here(id, key),
            _ => self.table.holder_elsewhere(key, waiter.way(key)),
        };
        let is_held_here = matches!(by, Blocker::Holder(_))
            || holder.as_ref().is_some_and(|holder| self.leases.is_ours(holder));
        let holding = obstacle::name_some(self.holds.keys_of(&waiter.request().nesting.ancestors));
        Obstacle { key: key.clone(), holder, is_held_here, holding, cycle: None }
    }

    pub(super) fn holder_here(&self, hold: RequestId, key: &Key) -> Option<Holder> {
        self.leases.holder(self.table.lease_of(hold, key), key, self.now)
    }
}

fn describe(cycle: &[Link], holds: &Holds) -> Arc<str> {
    let name = |label: &str| match label {
        "" => "a request with no label".to_owned(),
        label => format!("{label:?}"),
    };
    let befores = cycle.last().into_iter().chain(cycle);
    let steps = befores.zip(cycle).map(|(before, Link { label, key, .. })| {
        let (holder, held) = (name(holds.label(before.body.0)), &before.key);
        format!("{holder} holds key {held:?}, and inside it {} waits for key {key:?}", name(label))
    });
    Vec::from_iter(steps).join("; ").into()
}
