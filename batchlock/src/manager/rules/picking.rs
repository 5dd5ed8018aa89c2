//! The rules for a *picker*: a `lock_any` request, which skips the keys that are held.

use super::purpose::{AfterRollback, Purpose};
use super::state::Manager;
use super::waiting::Room;
use crate::manager::lock_table::Blocker;
use crate::manager::request::LockRequest;
use crate::manager::waiter::{LocalWaiter, Phase};
use crate::protocol::keys;
use crate::replication::{EndedAttempt, NewLeases};

impl Manager {
    /// A picker never waits for a holder, but it does wait for this locker's attempts that are in
    /// flight. Another picker's attempt claims every candidate, and will give most of them back.
    pub(super) fn consider_picking(&mut self, mut waiter: Box<LocalWaiter>, room: Room) {
        self.promote_users_of(&waiter.request.keys);
        let (id, applicant, keys) = (waiter.id(), waiter.applicant(self.now), &waiter.request.keys);
        if self.pickers.line_up(id, keys.iter()) {
            return self.wait_behind_pickers(waiter);
        }
        let is_patient = !self.pickers.has_waited_often(id);
        let must_await = |other| is_patient || other < id && self.waiters.is_picking(other);
        let blocker = |key: &_| self.table.blocker(key, &applicant);
        let undecided = keys.iter().find_map(|key| match blocker(key)? {
            Blocker::Attempt(other) if must_await(other) => Some((key, other)),
            _ => None,
        });
        if let Some((key, attempt)) = undecided {
            self.pickers.wait_for(id, key, attempt);
            return self.wait_behind_pickers(waiter);
        }
        waiter.request.keys = keys::filter(keys, |key| blocker(key).is_none());
        self.attempt(waiter, room);
    }

    /// If a granted waiter is a picker, gives up all its candidates but those in its new lease.
    pub(super) fn narrow_to_picked(
        &mut self,
        waiter: &mut LocalWaiter,
        leases: &NewLeases,
        attempt: &EndedAttempt,
    ) {
        if !waiter.request.is_picking() {
            return;
        }
        let picked = leases.first().map(|lease| lease.keys.clone()).unwrap_or_default();
        let (id, LockRequest { keys, options, .. }) = (waiter.id(), &waiter.request);
        self.table.unclaim(id, &keys::filter(keys, |key| picked.binary_search(key).is_err()));
        let purpose =
            Purpose::Rollback { id, label: options.label.clone(), then: AfterRollback::Nothing };
        self.send_releases(purpose, attempt.rollback(&picked), options.lease);
        waiter.request.keys = picked;
    }

    fn wait_behind_pickers(&mut self, mut waiter: Box<LocalWaiter>) {
        self.stop_asking(&mut waiter, false);
        waiter.enter(Phase::BehindPickers);
        self.park(waiter);
    }
}
