//! Why an operation was sent, and so where its result goes.

use super::Engine;
use super::detaching::Detachment;
use super::verifying::Verification;
use super::waiting::{Room, Then};
use crate::Error;
use crate::engine::answer::Outcome;
use crate::engine::dispatch::Failure;
use crate::engine::leases::RenewalId;
use crate::engine::output::Output;
use crate::engine::request::RequestId;
use crate::engine::waiter::Phase;
use crate::store::{Label, Slot};

pub(super) enum Purpose {
    Attempt(RequestId),
    Rollback {
        id: RequestId,
        label: Label,
        then: Then,
    },
    Release {
        hold: RequestId,
        /// That of the hold, unless it was split.
        id: RequestId,
        label: Label,
        /// What its guard is told, even if the release succeeds.
        error: Option<Error>,
    },
    /// Of kept keys that no request was using.
    KeptRelease(Label),
    Detach(Box<Detachment>),
    Renewal(RenewalId),
    Verification(Verification),
    /// Its lease hears of each answer by itself.
    Retake,
    Beat(Option<Slot>),
    /// Pending only so that closing waits for withdrawals.
    Rows,
    Admin(RequestId),
}

impl Engine {
    pub(super) fn route_result(&mut self, purpose: Purpose, result: Result<Outcome, Failure>) {
        match purpose {
            Purpose::Attempt(id) => self.finish_attempt(id, result),
            Purpose::Rollback { id, label, then } => {
                if let Err(Failure { error, .. }) = result {
                    self.outputs.push_back((id, Output::ReleaseFailed { label, error }));
                }
                match then {
                    Then::Nothing => {}
                    Then::Fail(error) => self.outputs.push_back((id, Output::Failed(error))),
                    // Its request may have ended meanwhile.
                    Then::TryAgain => {
                        if let Some(mut waiter) = self.waiters.try_take(id) {
                            waiter.enter(Phase::Idle);
                            self.consider(waiter, Room::Unknown);
                        }
                    }
                }
            }
            Purpose::Release { hold, id, label, error } => {
                let result = self.finish_release(hold, label, error, result);
                self.outputs.push_back((id, Output::Released(result)));
            }
            Purpose::KeptRelease(label) => {
                let _ = self.finish_release(RequestId::KEEPER, label, None, result);
            }
            Purpose::Detach(detachment) => self.finish_detach(*detachment, result),
            Purpose::Renewal(id) => {
                let is_confirmed =
                    result.is_ok_and(|it| it.answers.iter().all(|it| it.replication.is_ok()));
                if let Some(due) = self.leases.finish_renewal(id, is_confirmed, self.now) {
                    self.tend_lease(due);
                }
            }
            Purpose::Verification(it) => self.finish_verification(it, result),
            // With no beat, nothing makes up for a lost wake-up. So the waiters poll.
            Purpose::Beat(slot) => {
                let answers = result.as_ref().ok().map(|outcome| &outcome.answers[..]);
                for key in self.queues.finish_beat(slot, answers, self.now) {
                    self.table.lapse(&key, self.now);
                }
            }
            Purpose::Rows | Purpose::Retake => {}
            Purpose::Admin(id) => {
                let mut result = result.map(|it| it.answers.into_vec()).map_err(|it| it.error);
                result.iter_mut().flatten().for_each(|answer| self.add_own_waiter(answer));
                self.outputs.push_back((id, Output::AdminDone(result)));
            }
        }
    }
}
