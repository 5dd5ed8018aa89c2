//! The rule for granting a key, and the questions that follow from it. Nothing here changes the
//! table.
//!
//! [`LockTable::blocker`] is the one rule, for every mode, and the store applies the same: a key
//! goes to the first waiter in its queue, once the key has room for the mode that this waiter
//! wants. A waiter's place never gets worse, so in time each waiter is the first.

use std::collections::BTreeSet;

use super::claim_set::Claim;
use super::table::{Applicant, LockTable};
use crate::manager::request::{LockRequest, Nesting};
use crate::protocol::{Error, Key, RequestId, RequestedMode, Usage};

/// What keeps a waiter from claiming a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Blocker {
    Holder(RequestId),
    /// This request's attempt is in flight, so the key may yet turn out to have room.
    Attempt(RequestId),
    /// An earlier waiter.
    Waiter(RequestId),
    /// The store has refused the key, and not woken this locker since.
    Store,
}

impl LockTable {
    /// What keeps `applicant` from claiming `key`, if anything does.
    pub(crate) fn blocker(&self, key: &Key, applicant: &Applicant) -> Option<Blocker> {
        let Applicant { order, request, needs_refusal_since, .. } = *applicant;
        let (entry, wanted) = (self.entries.get(key)?, request.modes.of(key));
        let lender = entry.claims.lender(key, request.lenders());
        // A request inside a reader must not queue behind a writer, because that writer waits for
        // the same reader.
        if lender.is_some_and(|lender| lender.mode.is_joinable()) {
            return None;
        }
        let lender = lender.map(|lender| lender.request);
        if let Some(claim) = entry.claims.rival(lender, wanted) {
            let blocker = if claim.is_granted { Blocker::Holder } else { Blocker::Attempt };
            return Some(blocker(claim.request));
        }
        let first = entry.queue.as_ref()?.first(lender);
        if let Some((first, _)) = first.filter(|(first, _)| *first < order) {
            return Some(Blocker::Waiter(first.id));
        }
        let refusal = entry.refusal().filter(|it| lender.is_none() && it.wanted == wanted)?;
        let is_recent = needs_refusal_since.is_none_or(|since| since <= refusal.asked_at);
        (is_recent && refusal.priority <= order.priority).then_some(Blocker::Store)
    }

    /// Every hold that must end before `request` can have `key`.
    pub(crate) fn holders_in_the_way(
        &self,
        key: &Key,
        request: &LockRequest,
    ) -> impl Iterator<Item = RequestId> + use<'_> {
        let (claims, wanted) = (self.entries.get(key).map(|it| &it.claims), request.modes.of(key));
        let rivals = claims.map(|it| it.granted_rivals(it.lender(key, request.lenders()), wanted));
        rivals.into_iter().flatten().map(|claim| claim.request)
    }

    /// Finds a key that the request would have to borrow from a hold that cannot lend it. Returns
    /// the key and that hold.
    pub(crate) fn sealed_key<'a>(&self, request: &'a LockRequest) -> Option<(&'a Key, RequestId)> {
        let Nesting { unrelated, sealed, .. } = &request.nesting;
        let may_be_sealed = !unrelated.is_empty() && request.is_ordinary();
        request.keys.iter().take_while(|_| may_be_sealed).find_map(|key| {
            let (claims, wanted) = (&self.entries.get(key)?.claims, request.modes.of(key));
            // The mode in the store decides. A reader that borrowed from a writer cannot lend,
            // because that writer may go on writing.
            let is_in_the_way = |it: &&Claim| !it.stored.always_admits(wanted.mode());
            let unrelated = || claims.lender(key, unrelated).filter(is_in_the_way);
            Some((key, claims.lender(key, sealed).or_else(unrelated)?.request))
        })
    }

    /// If the holds that `counts` accepts would by themselves leave no room for this mode, returns
    /// one of them.
    pub(crate) fn fills(
        &self,
        key: &Key,
        wanted: RequestedMode,
        counts: impl Fn(RequestId) -> bool,
    ) -> Option<RequestId> {
        let claims = &self.entries.get(key)?.claims;
        let can_join = claims.leased().is_some_and(|it| it.stored.always_admits(wanted.mode()));
        let rivals = claims.live().take_while(|_| !can_join);
        let mut leases = BTreeSet::new();
        let full = rivals.filter(|it| it.is_granted && counts(it.request)).find(|claim| {
            leases.insert(claim.token);
            !wanted.is_compatible(Usage::of(claim.stored, leases.len()))
        });
        full.map(|claim| claim.request)
    }

    /// The error for a request that wants a key in a mode that its lender's mode does not cover.
    pub(crate) fn misuse(&self, request: &LockRequest) -> Option<Error> {
        request.keys.iter().take_while(|_| !request.lenders().is_empty()).find_map(|key| {
            let held = self.lender(key, request)?.mode;
            let wanted = request.modes.of(key).mode();
            (!held.covers(wanted)).then(|| Error::upgrade(key, held, wanted))
        })
    }

    pub(super) fn lender(&self, key: &Key, request: &LockRequest) -> Option<&Claim> {
        self.entries.get(key)?.claims.lender(key, request.lenders())
    }
}
