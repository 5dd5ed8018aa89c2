//! A request for any of its keys. It skips each that is blocked, and so never waits for a holder.

use super::Engine;
use super::purpose::Purpose;
use super::waiting::{Room, Then};
use crate::engine::answer::Outcome;
use crate::engine::lock_table::Blocker;
use crate::engine::request::Request;
use crate::engine::waiter::{Attempt, Waiter};
use crate::input::keys::{self, Keys};

impl Engine {
    /// It does wait for what this locker has yet to decide. Above all, another such request claims
    /// every candidate, and will keep only a few.
    pub(super) fn consider_picking(&mut self, mut waiter: Box<Waiter>, room: Room) {
        let (ticket, applicant) = (waiter.ticket(), waiter.applicant(self.now));
        let is_undecided = |blocker| match blocker {
            Blocker::Waiter(id) => self.waiters.is_picking(id),
            // On busy keys some attempt is always in flight.
            Blocker::Attempt(id) => {
                !waiter.has_moved_often() || id < ticket.id && self.waiters.is_picking(id)
            }
            Blocker::Holder(_) | Blocker::Store => false,
        };
        let (keys, blocker) =
            (&waiter.request().keys, |key: &_| self.table.blocker(key, &applicant));
        // From the back, where candidates are seldom taken, so that such requests form one queue.
        let Some(key) = keys.iter().rfind(|key| blocker(key).is_some_and(is_undecided)).cloned()
        else {
            let free = keys::filter(keys, |key| blocker(key).is_none());
            waiter.narrow(free);
            return self.attempt(waiter, room);
        };
        self.stop_asking(&mut waiter, false);
        waiter.wait_for(&key, self.least_stay, self.now);
        self.park(waiter);
        self.table.watch(&key, ticket);
    }

    /// Gives up all its candidates but the `kept` ones.
    pub(super) fn keep_picked(
        &mut self,
        waiter: &mut Waiter,
        kept: Keys,
        attempt: &Attempt,
        outcome: &Outcome,
    ) {
        let (id, Request { keys, options, .. }) = (waiter.id(), waiter.request());
        self.table.unclaim(id, &keys::filter(keys, |key| kept.binary_search(key).is_err()));
        let purpose = Purpose::Rollback { id, label: options.label.clone(), then: Then::Nothing };
        self.send_releases(purpose, attempt.rollback(outcome, &kept), options.lease);
        waiter.narrow(kept);
    }
}
