//! The rules for a *rate*: a permit that returns by itself, a window after its grant.
//!
//! A request waits for a rate, and claims it during an attempt, as it does any permit. But the grant
//! *spends* it, so no hold or lease ever has it. Only an attempt that is rolled back gives it back.

use std::time::Duration;

use super::state::Manager;
use super::waiting::{Move, Room};
use crate::manager::lock_table::Blocker;
use crate::manager::output::Output;
use crate::manager::pools::{PoolEvent, PooledTry};
use crate::manager::request::LockRequest;
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{Error, HolderId, Key, Keys, Portion, RequestId, RequestedMode, keys};
use crate::replication::{Receipt, Refusal};

impl Manager {
    /// Takes the rates out of a request that has just been granted.
    pub(super) fn spend_rates(&mut self, id: RequestId, request: &mut LockRequest) {
        if request.modes.has_rates() {
            let is_rate = |key: &Key| request.modes.of(key).is_rate();
            self.table.spend(id, &keys::filter(&request.keys, is_rate));
            request.keys = keys::filter(&request.keys, |key| !is_rate(key));
        }
    }

    pub(super) fn tend_pool(&mut self, event: PoolEvent) {
        match event {
            PoolEvent::Ask(id, PooledTry { request, started }) => {
                let order = self.priorities.issue(id, &request, self.store.time(self.now));
                let token = self.leases.new_token(request.modes.len());
                self.consider(LocalWaiter::new(request, order, token, started), Room::Unknown);
            }
            PoolEvent::Grant(id, request) => {
                let request = LockRequest { keys: Keys::default(), ..request };
                self.hold(id, request, Default::default(), Receipt::default());
            }
            PoolEvent::Fail(id, error) => self.output(id, Output::Failed(error)),
        }
    }

    /// The rule for a waiter that meets a request of this locker, when only one of them has a rate.
    pub(super) fn if_clashing(&self, waiter: &LocalWaiter, key: &Key) -> Option<Move> {
        let clashes = self.table.clashes(key, waiter.request.modes.of(key));
        clashes.then(|| Move::Fail(Error::clash(key, "by two requests of this locker")))
    }

    /// The same, for a holder in the store. A foreign value has no mode, and is waited for.
    pub(super) fn clash_in(refusal: &Refusal, wanted: RequestedMode) -> Option<Error> {
        let holder = refusal.holder.as_ref().filter(|it| matches!(it.id, HolderId::Lease(_)))?;
        let place = format_args!("here and by {holder}");
        holder.mode.clashes_with(wanted.mode()).then(|| Error::clash(&refusal.key, place))
    }

    /// How long until a rate that blocks a waiter has room. If only an earlier waiter is known to be in the
    /// way, this is how long the rate takes to give the waiter's weight.
    pub(super) fn retry_after(
        &self,
        waiter: &LocalWaiter,
        key: &Key,
        by: Blocker,
    ) -> Option<Duration> {
        let wanted = waiter.request.modes.of(key);
        let RequestedMode::Rate(Portion { limit, weight }, window) = wanted else { return None };
        match self.table.rate_has_room_at(key) {
            Some(at) => Some((at - self.now).max(Duration::from_millis(1))),
            None if by == Blocker::Store && self.table.holder_elsewhere(key, wanted).is_some() => {
                None
            }
            None => Some(window.mul_f64(f64::from(weight) / f64::from(limit))),
        }
    }
}
