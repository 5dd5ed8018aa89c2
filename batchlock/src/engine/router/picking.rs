//! A request for any of its keys. It skips each that is blocked, and so never waits for a holder.

use super::Engine;
use super::purpose::Purpose;
use super::waiting::{Room, Then};
use crate::engine::answer::Outcome;
use crate::engine::lock_table::Blocker;
use crate::engine::request::Request;
use crate::engine::waiter::{Attempt, Phase, Waiter};
use crate::input::keys::{self, Keys};

impl Engine {
    /// It does wait for what this locker has yet to decide. Above all, another such request claims
    /// every candidate, and will keep only a few.
    pub(super) fn consider_picking(&mut self, mut waiter: Box<Waiter>, room: Room) {
        let (id, applicant) = (waiter.id(), waiter.applicant(self.now));
        let keys = &waiter.request().keys;
        if self.pickers.line_up(id, keys.iter()) {
            return self.await_turn(waiter);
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
            return self.await_turn(waiter);
        }
        let free = keys::filter(keys, |key| blocker(key).is_none());
        waiter.narrow(free);
        self.attempt(waiter, room);
    }

    fn await_turn(&mut self, mut waiter: Box<Waiter>) {
        self.stop_asking(&mut waiter, false);
        waiter.enter(Phase::AwaitingTurn);
        self.park(waiter);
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
