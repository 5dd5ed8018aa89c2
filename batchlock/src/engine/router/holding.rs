//! A request's way from its grant to its release or its loss.

use std::time::Duration;

use smallvec::SmallVec;

use super::Engine;
use super::detaching::Detachment;
use super::purpose::Purpose;
use super::waiting::Then;
use crate::engine::answer::{self, Answer, Outcome};
use crate::engine::dispatch::{Failure, Patience};
use crate::engine::holds::{Basis, Claimed, Ended, Lost};
use crate::engine::leases::{Due, Loss, Taken};
use crate::engine::lock_table::Dropped;
use crate::engine::output::Output;
use crate::engine::request::{Ending, RequestId};
use crate::engine::waiter::Waiter;
use crate::input::keys::Keys;
use crate::input::limits::MAX_SPAN;
use crate::store::{Label, Op, Token};
use crate::{Error, Result};

pub(super) type Releases = SmallVec<[Op; 1]>;

impl Engine {
    /// Turns a waiter into a hold. Apart from what it borrows, its leases are `taken` or `joined`.
    pub(super) fn grant(
        &mut self,
        waiter: Box<Waiter>,
        taken: impl IntoIterator<Item = Taken>,
        joined: impl IntoIterator<Item = Token>,
        answers: &[Answer],
    ) {
        self.forget_waiter(&waiter);
        let (id, request) = (waiter.id(), waiter.into_request());
        let cutoff = request.options.max_hold.map(|max_hold| self.now + max_hold.min(MAX_SPAN));
        let keeps = !request.options.keep.is_zero() && !self.is_closing;
        let fence = if keeps { |it: &Answer| it.lowest_fence } else { |it: &Answer| it.fence };
        let (keys, length) = (request.keys.clone(), request.options.lease);
        let mut fences = answer::fences(&keys, answers, fence);
        let (leases, lenders) = self.table.grant(id, &request, &mut fences);
        taken.into_iter().for_each(|taken| self.leases.open(id, taken, &request.options, cutoff));
        joined.into_iter().for_each(|token| self.leases.admit(token, id, length, self.now));
        if keeps {
            self.start_keeping(id, &request, answers);
        }
        let executor = self.executor_of_hold(request.caller);
        let basis = Basis { cutoff, leases, lenders, executor };
        let (safe_until, loss) = self.holds.begin(id, request, basis, &self.leases);
        self.outputs.push_back((id, Output::Granted { keys: keys.clone(), fences, safe_until }));
        if let Some(error) = loss {
            self.lose_hold(id, &error);
        }
        if let Some(executor) = executor {
            self.check_blocked_executor(executor, &keys);
        }
    }

    /// Frees or detaches the keys of a guard that nothing else in this process is using.
    pub(super) fn end_guard(&mut self, hold: RequestId, ending: Ending) {
        let (id, Ending { loss, part, detach }) = (ending.result_id(hold), ending);
        if let Some(error) = loss {
            self.lose_hold(hold, &error);
        }
        let part = part.map(|(key, _)| key);
        let Ended { claimed, loss } = self.holds.end(hold, part.as_ref());
        let error = loss.or_else(|| detach.and_then(|_| self.why_not_detach(hold, &claimed.keys)));
        if detach.is_some() {
            self.stop_keeping(&claimed.keys);
        }
        let releases = self.unclaim(hold, &claimed.keys);
        match detach.filter(|_| error.is_none()) {
            Some((token, ttl)) => {
                self.detach(Detachment { hold, id, claimed, releases, token }, ttl)
            }
            None => self.release(hold, id, claimed, releases, error),
        }
    }

    pub(super) fn release(
        &mut self,
        hold: RequestId,
        id: RequestId,
        Claimed { label, lease_length, .. }: Claimed,
        releases: Releases,
        error: Option<Error>,
    ) {
        self.send_releases(Purpose::Release { hold, id, label, error }, releases, lease_length);
    }

    /// They are resent for as long as their keys could last.
    pub(super) fn send_releases(
        &mut self,
        purpose: Purpose,
        releases: impl IntoIterator<Item = Op>,
        lease: Duration,
    ) {
        self.dispatch.submit(purpose, releases, Patience::Persist(self.now, lease), self.now);
    }

    /// What a guard is told of its release.
    pub(super) fn finish_release(
        &mut self,
        hold: RequestId,
        label: Label,
        known: Option<Error>,
        result: Result<Outcome, Failure>,
    ) -> Result<()> {
        match (known, result) {
            (None, Ok(outcome)) => answer::check_release(&outcome.answers, self.dispatch.quorum())
                .inspect_err(|error| self.note_late_loss(hold, label, error)),
            (Some(error), Ok(_)) => Err(error),
            (known, Err(Failure { error, .. })) => {
                let reported = known.unwrap_or_else(|| error.clone());
                self.outputs.push_back((hold, Output::ReleaseFailed { label, error }));
                Err(reported)
            }
        }
    }

    /// The end of a guard has shown that a key was gone. The other guards of its hold are lost too.
    pub(super) fn note_late_loss(&mut self, hold: RequestId, label: Label, error: &Error) {
        match self.holds.contains(hold) {
            true => self.lose_hold(hold, error),
            false => self.outputs.push_back((hold, Output::Lost { label, error: error.clone() })),
        }
    }

    /// Frees keys that a hold has had past a `max_hold`, though its guard lives on.
    pub(super) fn strip(&mut self, id: RequestId, Claimed { keys, label, lease_length }: Claimed) {
        let releases = self.unclaim(id, &keys);
        let purpose = Purpose::Rollback { id, label, then: Then::Nothing };
        self.send_releases(purpose, releases, lease_length);
    }

    /// Drops a request's claims, and returns releases for the leased keys that it leaves unused.
    pub(super) fn unclaim(&mut self, id: RequestId, keys: &Keys) -> Releases {
        let leave = |Dropped { token, count, unused }| self.leases.leave(token, id, count, unused);
        self.table.unclaim(id, keys).into_iter().filter_map(leave).collect()
    }

    pub(super) fn tend_lease(&mut self, due: Due) {
        let now = self.now;
        match due {
            Due::Loss(loss) => self.lose_lease(loss),
            Due::Extension(users) => self.holds.unsettle(users),
            Due::Renewal(id, op) => {
                self.dispatch.submit(Purpose::Renewal(id), [op], Patience::OneTry, now);
            }
            Due::Retake(op) => {
                self.dispatch.submit(Purpose::Retake, [op], Patience::Since(now), now)
            }
        }
    }

    /// A lease's users that are not holds are attempts, which find out when they end, or its keeper.
    fn lose_lease(&mut self, Loss { token, keys, mut users, error }: Loss) {
        self.stop_keeping(&keys);
        self.table.mark_lost(token, &keys);
        users.retain(|id| self.holds.contains(*id));
        users.into_iter().for_each(|id| self.lose_hold(id, &error));
    }

    pub(super) fn lose_hold(&mut self, id: RequestId, error: &Error) {
        for Lost { id, keys, label } in self.holds.lose(id, error) {
            self.table.recheck_borrowers(id, &keys);
            self.outputs.push_back((id, Output::Lost { label, error: error.clone() }));
        }
    }
}
