//! The rule for granting a key, and the questions that follow from it. Nothing here changes the
//! table.
//!
//! [`LockTable::blocker`] is the one rule, for every mode, and the store applies the same: a key
//! goes to the first waiter in its queue, once the key has room for the mode that this waiter
//! wants. A waiter's place never gets worse, so in time each waiter is the first.

use std::collections::BTreeSet;

use super::claim_set::Claim;
use super::table::{Applicant, LockTable};
use crate::manager::request::{Ancestors, LockRequest, Nesting};
use crate::protocol::{Error, Key, Mode, RequestId, RequestedMode, Usage};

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

    /// Every hold that must end before a request inside `lenders` can have `key` in this mode.
    pub(crate) fn holders_in_the_way(
        &self,
        key: &Key,
        wanted: RequestedMode,
        lenders: &Ancestors,
    ) -> impl Iterator<Item = RequestId> + use<'_> {
        let claims = self.entries.get(key).map(|it| &it.claims);
        let rivals = claims.map(|it| it.granted_rivals(it.lender(key, lenders), wanted));
        rivals.into_iter().flatten().map(|claim| claim.request)
    }

    /// Whether a hold of another locker could keep the request from `key`.
    pub(crate) fn may_be_held_elsewhere(&self, key: &Key, request: &LockRequest) -> bool {
        let usage = self.entries.get(key).map(|entry| entry.claims.usage()).unwrap_or_default();
        let is_read_along =
            (usage, request.modes.of(key)) == (Usage::Shared, RequestedMode::Shared);
        usage != Usage::Exclusive && !is_read_along && self.lender(key, request).is_none()
    }

    pub(crate) fn has_claim(&self, id: RequestId, key: &Key) -> bool {
        self.entries
            .get(key)
            .is_some_and(|entry| entry.claims.find_live(id).is_some_and(|it| it.is_granted))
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
        let (mut leases, mut total) = (BTreeSet::new(), 0);
        let full = rivals.filter(|it| it.is_granted && counts(it.request)).find(|claim| {
            total += if leases.insert(claim.token) { claim.weight.into() } else { 0 };
            !wanted.is_compatible(Usage::of(claim.stored, total))
        });
        full.map(|claim| claim.request)
    }

    /// The error for a request that wants more of a key than its lender has.
    pub(crate) fn misuse(&self, request: &LockRequest) -> Option<Error> {
        request.keys.iter().take_while(|_| !request.lenders().is_empty()).find_map(|key| {
            let (lender, wanted) = (self.lender(key, request)?, request.modes.of(key));
            if wanted.is_rate() {
                Some(Error::clash(key, "here and by an enclosing body"))
            } else if !lender.mode.covers(wanted.mode()) {
                Some(Error::upgrade(key, lender.mode, wanted.mode()))
            } else {
                let is_heavier = lender.stored == Mode::Permit && lender.weight < wanted.weight();
                is_heavier.then(|| Error::outweighs(key, lender.weight, wanted.weight()))
            }
        })
    }

    /// Whether the key's holder or its first waiter has a mode that [clashes](Mode::clashes_with).
    pub(crate) fn clashes(&self, key: &Key, wanted: RequestedMode) -> bool {
        let Some(entry) = self.entries.get(key) else { return false };
        let waiting = || Some(entry.queue.as_ref()?.first(None)?.1.mode());
        let mode = entry.claims.live().next().map(|claim| claim.stored).or_else(waiting);
        mode.is_some_and(|mode| mode.clashes_with(wanted.mode()))
    }

    pub(super) fn lender(&self, key: &Key, request: &LockRequest) -> Option<&Claim> {
        self.entries.get(key)?.claims.lender(key, request.lenders())
    }
}
