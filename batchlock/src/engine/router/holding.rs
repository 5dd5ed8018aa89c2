//! A request's way from its grant to its release or its loss.

use std::collections::BTreeSet;

use super::Engine;
use super::Purpose;
use super::waiting::Then;
use crate::Error;
use crate::engine::answer::{self, Answer};
use crate::engine::dispatch::Patience;
use crate::engine::holds::{Basis, Claimed, Ended, Lost};
use crate::engine::leases::{Loss, Taken};
use crate::engine::output::Output;
use crate::engine::request::RequestId;
use crate::engine::waiter::Waiter;
use crate::input::keys::Keys;
use crate::input::limits::MAX_SPAN;
use crate::store::{Op, Token};

impl Engine {
    /// Turns a waiter into a hold. It has `taken` no lease of its own if it only borrows.
    pub(super) fn grant(&mut self, waiter: Box<Waiter>, taken: Option<Taken>, answers: &[Answer]) {
        self.table.dequeue(waiter.ticket());
        let (id, token, request) = (waiter.id(), waiter.token(), waiter.into_request());
        let cutoff = request.options.max_hold.map(|max_hold| self.now + max_hold.min(MAX_SPAN));
        let (keys, mut fences) = (request.keys.clone(), answer::fences(&request.keys, answers));
        let (leases, lenders) = self.table.grant(id, &keys, token, &mut fences);
        if let Some(taken) = taken {
            self.leases.open(id, taken, &request.options, cutoff);
        }
        let basis = Basis { cutoff, leases, lenders };
        let (safe_until, loss) = self.holds.begin(id, request, basis, &self.leases);
        self.outputs.push_back((id, Output::Granted { keys, fences, safe_until }));
        loss.inspect(|error| self.lose_hold(id, error));
    }

    /// Ends a hold, and frees the keys that nothing else in this process is using.
    pub(super) fn release(&mut self, id: RequestId) {
        let Ended { claimed: Claimed { keys, label, lease_length }, loss, borrowers } =
            self.holds.end(id);
        let releases = self.unclaim(id, &keys, None);
        self.extend_holds(borrowers);
        let patience = Patience::Persist(self.now, lease_length);
        self.dispatch.submit(Purpose::Release { id, label, loss }, releases, patience, self.now);
    }

    /// Frees the keys of a hold that has outstayed its `max_hold`, though its guard lives on.
    pub(super) fn strip(&mut self, id: RequestId, Claimed { keys, label, lease_length }: Claimed) {
        let releases = self.unclaim(id, &keys, None);
        let purpose = Purpose::Rollback { id, label, then: Then::Nothing };
        self.dispatch.submit(
            purpose,
            releases,
            Patience::Persist(self.now, lease_length),
            self.now,
        );
    }

    /// Drops a request's claims, and returns releases for the leased keys that it leaves unused.
    /// The token of an attempt that was not granted has no lease.
    pub(super) fn unclaim(
        &mut self,
        id: RequestId,
        keys: &Keys,
        ungranted: Option<Token>,
    ) -> Vec<Op> {
        let claims = self.table.unclaim(id, keys).into_iter();
        let leased = claims.filter(|(token, _)| Some(*token) != ungranted);
        leased.filter_map(|(token, unused)| self.leases.leave(token, id, unused)).collect()
    }

    pub(super) fn lose_lease(&mut self, Loss { token, keys, users, error }: Loss) {
        self.table.mark_lost(token, &keys);
        self.holds_among(users).into_iter().for_each(|id| self.lose_hold(id, &error));
    }

    pub(super) fn lose_hold(&mut self, id: RequestId, error: &Error) {
        for Lost { id, keys, label } in self.holds.lose(id, error) {
            self.table.recheck_borrowers(id, &keys);
            self.outputs.push_back((id, Output::Lost { label, error: error.clone() }));
        }
    }

    pub(super) fn extend_holds(&mut self, holds: BTreeSet<RequestId>) {
        for (id, safe_until) in self.holds.extend(holds, &self.leases) {
            self.outputs.push_back((id, Output::Extended { safe_until }));
        }
    }

    /// A lease's other users are attempts that would borrow from it.
    pub(super) fn holds_among(&self, users: Vec<RequestId>) -> BTreeSet<RequestId> {
        users.into_iter().filter(|id| self.holds.contains(*id)).collect()
    }
}
