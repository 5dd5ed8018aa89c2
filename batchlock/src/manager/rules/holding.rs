//! A request's life from its grant to its release or its loss.

use std::time::Duration;

use super::purpose::{AfterRollback, GuardId, Purpose, Releases};
use super::state::Manager;
use crate::manager::holds::{EndedGuard, HeldKeys, HoldBasis, LostHold, Overdue};
use crate::manager::leases::{LeaseEvent, LeaseLoss};
use crate::manager::lock_table::{DroppedClaims, Tokens};
use crate::manager::output::Output;
use crate::manager::priority;
use crate::manager::request::{Disposal, Ending, LockRequest};
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{Error, Expiry, Key, Keys, Label, MAX_SPAN, RequestId, Result};
use crate::replication::{Failure, Message, NewLeases, OpResult, Receipt, ResendPolicy};

impl Manager {
    /// Turns a waiter into a hold. It uses the `new` leases, those that it has `joined`, and its
    /// lenders'.
    pub(super) fn grant(
        &mut self,
        waiter: Box<LocalWaiter>,
        new: NewLeases,
        joined: Tokens,
        receipt: Receipt,
    ) {
        self.forget_waiter(&waiter);
        let (id, mut request) = (waiter.id(), waiter.request);
        self.spend_rates(id, &mut request);
        self.hold(id, request, (new, joined), receipt);
    }

    /// Begins a hold, and tells its caller.
    pub(super) fn hold(
        &mut self,
        id: RequestId,
        request: LockRequest,
        leases: (NewLeases, Tokens),
        receipt: Receipt,
    ) {
        let (keys, modes) = (request.keys.clone(), request.modes.clone());
        let (executor, mut fences) =
            (self.executor_of_hold(request.caller), self.first_fences(&request, receipt));
        let (safe_until, loss) = self.begin_hold(id, request, leases, &mut fences, receipt);
        self.output(id, Output::Granted { keys: keys.clone(), modes, fences, safe_until });
        if let Some(error) = loss {
            self.lose_hold(id, &error);
        }
        if let Some(executor) = executor {
            self.check_blocked_executor(executor, &keys);
        }
    }

    /// Records a hold whose keys are claimed, and fills in the fences that the store did not give.
    /// Returns how long it is safe, and the error if something that it depends on is already lost.
    pub(super) fn begin_hold(
        &mut self,
        id: RequestId,
        request: LockRequest,
        (new, joined): (NewLeases, Tokens),
        fences: &mut [u64],
        receipt: Receipt,
    ) -> (Option<Expiry>, Option<Error>) {
        let cutoff = request.options.max_hold.map(|max_hold| self.now + max_hold.min(MAX_SPAN));
        let (leases, lenders) = self.table.grant(id, &request, fences);
        new.into_iter().for_each(|lease| self.leases.open(id, lease, &request.options, cutoff));
        let length = request.options.lease;
        joined.into_iter().for_each(|token| self.leases.admit(token, id, length, self.now));
        self.start_keeping(id, &request, receipt);
        let executor = self.executor_of_hold(request.caller);
        self.holds.begin(id, request, HoldBasis { cutoff, leases, lenders, executor }, &self.leases)
    }

    /// Ends a guard. Only the keys that nothing else in this locker is using are given up in the
    /// store.
    pub(super) fn end_guard(&mut self, hold: RequestId, ending: Ending) {
        let guard = GuardId { hold, result: ending.result_id(hold) };
        if let Some(error) = &ending.loss {
            self.lose_hold(hold, error);
        }
        let part = ending.part.as_ref().map(|(key, _)| key);
        let EndedGuard { claimed, loss } = self.holds.end(hold, part);
        self.deadlocks.note_ended(
            (hold, part),
            || priority::of_nested(self.store.time(self.now)),
            self.now,
        );
        match ending.disposal {
            Disposal::Release => self.give_up_keys(guard, claimed, loss),
            Disposal::Detach(token, ttl) => self.detach(guard, claimed, loss, (token, ttl)),
        }
    }

    /// Releases the keys of a guard that has ended, or downgrades those that readers have borrowed.
    pub(super) fn give_up_keys(&mut self, guard: GuardId, held: HeldKeys, error: Option<Error>) {
        let mut releases = self.unclaim(guard.hold, &held.keys);
        if releases.iter().map(|release| release.op.keys.len()).sum::<usize>() < held.keys.len() {
            releases.extend(self.downgrade(&held.keys).into_iter().map(Message::from));
        }
        self.release(guard, held, releases, error);
    }

    pub(super) fn release(
        &mut self,
        guard: GuardId,
        keys: HeldKeys,
        releases: Releases,
        error: Option<Error>,
    ) {
        self.send_releases(
            Purpose::Release { guard, label: keys.label, error },
            releases,
            keys.lease_length,
        );
    }

    /// Releases are resent for as long as their keys could last, which is one `lease`.
    pub(super) fn send_releases(
        &mut self,
        purpose: Purpose,
        releases: impl IntoIterator<Item = Message>,
        lease: Duration,
    ) {
        self.store.submit(purpose, releases, ResendPolicy::Persist(self.now, lease), self.now);
    }

    /// The result to give a guard whose release has ended. An error that is already `known` comes
    /// first.
    pub(super) fn finish_release(
        &mut self,
        hold: RequestId,
        label: Label,
        known: Option<Error>,
        result: OpResult,
    ) -> Result<()> {
        match (known, result) {
            (None, Ok(outcome)) => {
                outcome.lost_key().map_or(Ok(()), |key| Err(self.note_late_loss(hold, label, key)))
            }
            (Some(error), Ok(_)) => Err(error),
            (known, Err(Failure { error, .. })) => {
                let reported = known.unwrap_or_else(|| error.clone());
                self.output(hold, Output::ReleaseFailed { label, error });
                Err(reported)
            }
        }
    }

    /// The end of a guard has shown that `key` was already gone. If the hold was split, its other
    /// guards are lost too. Returns the error.
    pub(super) fn note_late_loss(&mut self, hold: RequestId, label: Label, key: &Key) -> Error {
        let error = Error::taken_away(key);
        match self.holds.contains(hold) {
            true => self.lose_hold(hold, &error),
            false => self.output(hold, Output::Lost { label, error: error.clone() }),
        }
        error
    }

    /// A hold that passes its `max_hold` is lost at once. A moment later its keys are freed, even
    /// though its guard still exists.
    pub(super) fn enforce_max_hold(&mut self, overdue: Overdue) {
        let stripped = match overdue {
            Overdue::Cutoff(id, error) => return self.lose_hold(id, &error),
            Overdue::Stripped(holds) => holds,
        };
        for (id, HeldKeys { keys, label, lease_length }) in stripped {
            let releases = self.unclaim(id, &keys);
            let purpose = Purpose::Rollback { id, label, then: AfterRollback::Nothing };
            self.send_releases(purpose, releases, lease_length);
        }
    }

    /// Drops a request's claims. Returns the releases for the leased keys that nobody uses any
    /// more.
    pub(super) fn unclaim(&mut self, id: RequestId, keys: &Keys) -> Releases {
        let leave =
            |DroppedClaims { token, count, unused }| self.leases.leave(token, id, count, unused);
        self.table.unclaim(id, keys).into_iter().filter_map(leave).collect()
    }

    pub(super) fn tend_lease(&mut self, event: LeaseEvent) {
        match event {
            LeaseEvent::Loss(loss) => self.lose_lease(loss),
            LeaseEvent::Extension(users) => self.holds.unsettle(users),
            LeaseEvent::Renewal(id, op) => {
                self.store.submit(Purpose::Renewal(id), [op], ResendPolicy::OneTry, self.now)
            }
            LeaseEvent::Restore(message) => self.store.restore(message, self.now),
        }
    }

    /// Loses the holds that use the lease. An attempt that uses it finds out when it ends.
    fn lose_lease(&mut self, LeaseLoss { token, keys, mut users, error }: LeaseLoss) {
        self.stop_keeping(&keys);
        self.table.retire_claims(token, &keys);
        users.retain(|id| self.holds.contains(*id));
        users.into_iter().for_each(|id| self.lose_hold(id, &error));
    }

    pub(super) fn lose_hold(&mut self, id: RequestId, error: &Error) {
        for LostHold { id, keys, label } in self.holds.lose(id, error) {
            self.table.recheck_borrowers(id, &keys);
            self.output(id, Output::Lost { label, error: error.clone() });
        }
    }
}
