//! Starts a waiter's attempt once the store has room for it, and undoes an attempt that fails.

use super::purpose::{AfterRollback, Purpose};
use super::state::Manager;
use super::waiting::Room;
use crate::manager::lock_table::AttemptPlan;
use crate::manager::output::Output;
use crate::manager::request::LockRequest;
use crate::manager::waiter::{LocalWaiter, Phase};
use crate::protocol::{Label, RequestId, Result};
use crate::replication::{Failure, Message, NewLeases, OpResult, Receipt};

impl Manager {
    /// Claims all the waiter's keys, and asks the store for those that the locker does not have.
    pub(super) fn attempt(&mut self, mut waiter: Box<LocalWaiter>, room: Room) {
        // A request may have taken the fast path for a key that this waiter was not queued for.
        if self.promote_users_of(&waiter.request.keys) {
            return self.consider(waiter, room);
        }
        let (id, now) = (waiter.id(), self.now);
        let is_poll = !waiter.deadline.has_passed(now)
            && waiter.queueing.blocked_by().is_some_and(|key| self.table.has_lapsed(key));
        if room != Room::Given
            && !self.store.has_room()
            && self.table.needs_the_store(&waiter.request)
        {
            // Polls go last, or they would leave no room for anything else.
            return self.await_room(waiter, is_poll);
        }
        self.stop_asking(&mut waiter, false);
        self.withdraw_bid(&mut waiter);
        self.pickers.remove(id);
        self.release_unsuitable_keys(&waiter.request);
        let is_too_short = |lease| self.leases.is_too_short_for(lease, waiter.request.ttl(), now);
        let AttemptPlan { keys, shares, leases, joined } =
            self.table.claim(id, &waiter.request, waiter.token, is_too_short);
        leases.iter().for_each(|(token, claims)| self.leases.join(*token, id, *claims));
        if keys.is_empty() {
            return self.grant(waiter, NewLeases::new(), joined, Receipt::default());
        }
        // An attempt normally uses up the waiter's place in a queue. A poll leaves it, so that it
        // writes nothing. And where a key is freed bit by bit, the next waiter could take it in
        // between.
        let stays_queued = is_poll
            || !self.store.changes_atomically()
            || waiter.queueing.all_queues_until().is_some();
        if !stays_queued {
            self.table.dequeue(waiter.order);
        }
        let ((op, sequence), since) =
            (waiter.acquire(keys, shares, now), waiter.outage.patient_since());
        let attempt = self.store.begin_attempt(Purpose::Attempt(id), op, sequence, since, now);
        waiter.enter(Phase::Attempting(attempt, joined));
        self.park(waiter);
    }

    /// Puts a waiter in the backlog. It stays in its queues, and so keeps its place among other
    /// lockers.
    pub(super) fn await_room(&mut self, mut waiter: Box<LocalWaiter>, goes_last: bool) {
        if matches!(waiter.phase(), Phase::Idle | Phase::BehindPickers) {
            let place = waiter.backlog_place(goes_last, self.now);
            self.store.await_room(
                place,
                waiter.request.keys.clone(),
                waiter.outage.patient_since(),
            );
            waiter.enter(Phase::AwaitingRoom(place));
        }
        self.park(waiter);
    }

    /// A waiter has left the backlog, because there is room or because it has timed out.
    pub(super) fn admit(&mut self, id: RequestId, result: Result<()>) {
        let mut waiter = self.waiters.take(id);
        waiter.enter(Phase::Idle);
        match result {
            Ok(()) => self.consider(waiter, Room::Given),
            Err(error) => self.wait_out(waiter, error),
        }
    }

    /// Abandons the waiter's attempt, or takes it out of the backlog.
    pub(super) fn stop_asking(&mut self, waiter: &mut LocalWaiter, has_given_up: bool) {
        match waiter.enter(Phase::Idle) {
            Phase::Attempting(attempt, _) => {
                let releases = self.store.abandon(attempt);
                self.roll_back(waiter, releases, AfterRollback::Nothing);
            }
            Phase::AwaitingRoom(place) => self.store.leave_backlog(place, has_given_up),
            Phase::Idle | Phase::BehindPickers | Phase::Paused(_) | Phase::RollingBack => {}
        }
    }

    /// Drops an attempt's claims, and sends the `releases` for what it took.
    pub(super) fn roll_back(
        &mut self,
        waiter: &mut LocalWaiter,
        releases: Vec<Message>,
        then: AfterRollback,
    ) {
        let (id, LockRequest { keys, modes, options, .. }) = (waiter.id(), &waiter.request);
        // Otherwise two lockers that each kept half of a batch would wait for each other.
        self.stop_keeping(keys);
        let unused = self.unclaim(id, keys);
        self.pickers.note_decided(id);
        // A release may run again, late, so its token must never acquire again.
        if !releases.is_empty() {
            waiter.token = self.leases.new_token(modes.len());
        }
        let purpose = Purpose::Rollback { id, label: options.label.clone(), then };
        self.send_releases(purpose, unused.into_iter().chain(releases), options.lease);
    }

    pub(super) fn finish_rollback(
        &mut self,
        id: RequestId,
        label: Label,
        then: AfterRollback,
        result: OpResult,
    ) {
        if let Err(Failure { error, .. }) = result {
            self.output(id, Output::ReleaseFailed { label, error });
        }
        match then {
            AfterRollback::Nothing => {}
            AfterRollback::Fail(error) => self.output(id, Output::Failed(error)),
            // The request may have ended meanwhile.
            AfterRollback::TryAgain => {
                if let Some(mut waiter) = self.waiters.try_take(id) {
                    waiter.enter(Phase::Idle);
                    self.consider(waiter, Room::Unknown);
                }
            }
        }
    }
}
