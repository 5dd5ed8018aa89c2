//! Decides what a waiter does next: make an attempt, wait in a queue, or give up.
//!
//! The lock table says what blocks the waiter. Usually the waiter then waits, or fails if its time
//! is up. Each exception to that is a small rule of its own, and [`Manager::next_move`] lists them.

use super::state::Manager;
use crate::manager::lock_table::Blocker;
use crate::manager::output::Output;
use crate::manager::waiter::{LocalWaiter, MAX_POLL_PAUSE, Phase};
use crate::protocol::{Error, Key};

/// Whether a waiter has just been admitted from a backlog, and so may make an attempt at once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    Given,
    Unknown,
}

/// What a blocked waiter does.
pub(super) enum Move {
    Wait,
    /// It joins the backlog, to find out what the waiter ahead of it will find.
    AwaitRoom,
    /// The refusal that blocked it has been dropped, so it is considered again.
    Reconsider,
    Fail(Error),
}

impl Manager {
    /// Moves a waiter on as far as it can go now.
    pub(super) fn consider(&mut self, mut waiter: Box<LocalWaiter>, room: Room) {
        if waiter.awaits_the_store() {
            return self.park(waiter);
        }
        if waiter.request.is_picking() {
            return self.consider_picking(waiter, room);
        }
        if let Some(error) = self.inherited_loss(&waiter) {
            return self.abort(waiter, Some(error));
        }
        let has_met_a_holder = |key| self.table.has_met_a_holder(key, waiter.request.modes.of(key));
        if waiter.queueing.blocked_by().is_some_and(has_met_a_holder) {
            waiter.outage.note_holder();
        }
        if waiter.must_pass(self.now) {
            self.let_pass(&mut waiter);
        }
        let Some((key, blocker)) = self.first_blocker(&waiter) else {
            return self.attempt(waiter, room);
        };
        match self.next_move(&mut waiter, &key, blocker, room) {
            Move::Wait => self.wait_and_watch(waiter, &key),
            Move::AwaitRoom => self.await_room(waiter, true),
            Move::Reconsider => self.park_for_recheck(waiter),
            Move::Fail(error) => self.abort(waiter, Some(error)),
        }
    }

    fn first_blocker(&self, waiter: &LocalWaiter) -> Option<(Key, Blocker)> {
        let applicant = waiter.applicant(self.now);
        let blocked = |key: &Key| self.table.blocker(key, &applicant).map(|by| (key.clone(), by));
        waiter.queueing.in_checking_order(&waiter.request.keys).find_map(blocked)
    }

    /// The first rule that applies decides.
    fn next_move(
        &mut self,
        waiter: &mut LocalWaiter,
        key: &Key,
        blocker: Blocker,
        room: Room,
    ) -> Move {
        if let Some(failure) = self.if_clashing(waiter, key) {
            return failure;
        }
        // While an attempt is in flight nobody knows who has the key, so there is nothing to
        // report.
        if matches!(blocker, Blocker::Attempt(_)) {
            return Move::Wait;
        }
        Self::if_resuming(waiter, key, blocker)
            .or_else(|| self.if_behind_a_backlog(waiter, blocker, room))
            .or_else(|| self.if_undecided(waiter, key, blocker))
            .or_else(|| self.if_refusal_is_stale(waiter, key))
            .unwrap_or_else(|| self.report_or_give_up(waiter, key, blocker))
    }

    /// A request is not `Busy` merely because the store is overloaded. If its time is up, and the
    /// waiter ahead of it has not been able to ask yet, it waits for room too.
    fn if_behind_a_backlog(
        &self,
        waiter: &LocalWaiter,
        blocker: Blocker,
        room: Room,
    ) -> Option<Move> {
        let Blocker::Waiter(ahead) = blocker else { return None };
        let is_last_chance = waiter.deadline.has_passed(self.now) && room != Room::Given;
        (is_last_chance && self.waiters.is_awaiting_room(ahead)).then_some(Move::AwaitRoom)
    }

    /// While the store has neither granted nor refused the key, nobody knows whether it is busy.
    /// The first waiter keeps asking, and the others wait for that for up to the response timeout.
    fn if_undecided(&self, waiter: &LocalWaiter, key: &Key, blocker: Blocker) -> Option<Move> {
        let is_patient = self.now < waiter.outage.patient_since() + self.store.response_timeout();
        let would_fail =
            waiter.deadline.has_passed(self.now) && !matches!(blocker, Blocker::Holder(_));
        (would_fail && is_patient && self.table.is_undecided(key)).then_some(Move::Wait)
    }

    /// A refusal can stand for hours while the key changes hands. An error or a warning must name
    /// the current holder, so the store is asked again first.
    fn if_refusal_is_stale(&mut self, waiter: &LocalWaiter, key: &Key) -> Option<Move> {
        let fresh_since = waiter.report_due_since(self.now)?.checked_sub(MAX_POLL_PAUSE)?;
        self.table.lapse(key, fresh_since).then_some(Move::Reconsider)
    }

    /// The usual rule: the waiter reports what blocks it, and fails if its time is up.
    fn report_or_give_up(&mut self, waiter: &mut LocalWaiter, key: &Key, blocker: Blocker) -> Move {
        let (is_overdue, is_held_here) =
            (waiter.deadline.has_passed(self.now), matches!(blocker, Blocker::Holder(_)));
        if is_held_here {
            waiter.outage.note_holder();
        }
        let is_new = is_overdue || waiter.queueing.blocked_by() != Some(key);
        self.report_blocked(waiter, key, blocker, is_new);
        if !is_overdue {
            return Move::Wait;
        }
        let outage = self.table.outage(key).filter(|_| !is_held_here);
        Move::Fail(outage.unwrap_or_else(|| self.busy(waiter, key, blocker)))
    }

    /// Waits for `key`. A waiter whose error or warning is due also watches the attempts on that
    /// key, because their result is what it has to report.
    fn wait_and_watch(&mut self, mut waiter: Box<LocalWaiter>, key: &Key) {
        self.stop_asking(&mut waiter, false);
        let (order, must_watch) = (waiter.order, waiter.report_due_since(self.now).is_some());
        self.wait_for(waiter, key);
        if must_watch {
            self.table.watch(key, order);
        }
    }

    /// Parks a waiter in the queue of `key`, which blocks it, or in all its queues. It stays in all
    /// of them for as long as it has already waited.
    pub(super) fn wait_for(&mut self, mut waiter: Box<LocalWaiter>, key: &Key) {
        let stay = (self.now - waiter.deadline.started()).max(self.least_stay);
        let was_in_all_queues = waiter.queueing.all_queues_until().is_some();
        let keys = waiter.queueing.note_blocked(key, &waiter.request.keys, self.now + stay);
        if !was_in_all_queues {
            self.promote_users_of(&keys);
        }
        waiter.outage.forget_untrusted();
        self.table.enqueue(&waiter.applicant(self.now), &keys);
        self.park(waiter);
    }

    pub(super) fn handle_waiter_timer(&mut self, mut waiter: Box<LocalWaiter>) {
        if matches!(waiter.phase(), Phase::Paused(_)) {
            waiter.enter(Phase::Idle);
        }
        if waiter.bid.as_ref().is_some_and(|(_, until)| *until <= self.now) {
            self.withdraw_bid(&mut waiter);
        }
        if waiter.queueing.step_back_if_due(self.now) {
            self.table.dequeue(waiter.order);
        }
        self.park_for_recheck(waiter);
    }

    /// Ends a waiter without its keys. There is no error if its caller has gone.
    pub(super) fn abort(&mut self, mut waiter: Box<LocalWaiter>, error: Option<Error>) {
        self.stop_asking(&mut waiter, error.is_none());
        self.withdraw_bid(&mut waiter);
        self.forget_waiter(&waiter);
        if let Some(error) = error {
            self.output(waiter.id(), Output::Failed(error));
        }
    }

    /// Removes every trace of a request that has stopped waiting.
    pub(super) fn forget_waiter(&mut self, waiter: &LocalWaiter) {
        self.table.dequeue(waiter.order);
        self.deadlocks.remove(waiter.id());
        self.pickers.remove(waiter.id());
        self.pickers.note_decided(waiter.id());
        self.end_blocking(&waiter.request);
    }

    /// Puts a waiter away until a result, a timer or the lock table brings it up again.
    pub(super) fn park(&mut self, waiter: Box<LocalWaiter>) {
        if self.table.is_queued(waiter.id()) {
            self.watch_for_deadlock(&waiter);
        }
        self.waiters.park(waiter, self.now);
    }

    /// Parks a waiter, and has it considered again in its proper order.
    pub(super) fn park_for_recheck(&mut self, waiter: Box<LocalWaiter>) {
        self.table.recheck(waiter.order);
        self.park(waiter);
    }
}
