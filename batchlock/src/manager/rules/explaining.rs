//! Tells a caller what its request is waiting for. Nothing here changes what is granted.

use super::state::Manager;
use crate::manager::lock_table::Blocker;
use crate::manager::obstacle::{self, Obstacle};
use crate::manager::output::Output;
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

    /// The error for a waiter whose wait has ended.
    pub(super) fn busy(&mut self, waiter: &LocalWaiter, key: &Key, by: Blocker) -> Error {
        let cycle = self.cycle_at_give_up(waiter);
        Obstacle { cycle, ..self.obstacle(waiter, key, by) }.into_error()
    }

    /// Describes what blocks `waiter` on `key`, as far as this locker knows.
    pub(super) fn obstacle(&self, waiter: &LocalWaiter, key: &Key, by: Blocker) -> Obstacle {
        let holder = match by {
            Blocker::Holder(id) => self.holder_here(id, key),
            _ => self.table.holder_elsewhere(key, waiter.request.modes.of(key)),
        };
        let is_held_here = matches!(by, Blocker::Holder(_))
            || holder.as_ref().is_some_and(|holder| self.is_own_lease(holder));
        let holding = obstacle::name_some(self.holds.keys_of(&waiter.request.nesting.ancestors));
        let (wanted, retry_after) =
            (waiter.request.modes.of(key), self.retry_after(waiter, key, by));
        Obstacle {
            key: key.clone(),
            wanted,
            holder,
            is_held_here,
            holding,
            retry_after,
            cycle: None,
        }
    }

    pub(super) fn holder_here(&self, hold: RequestId, key: &Key) -> Option<Holder> {
        let lease = self.leases.summary(self.table.lease_of(hold, key), key, self.now);
        Some(self.store.own_holder(key, lease))
    }

    fn is_own_lease(&self, holder: &Holder) -> bool {
        holder.id.token_of(self.store.identity()).is_some_and(|token| self.leases.contains(token))
    }
}
