//! The claims on one key, and which of them is in a newcomer's way.
//!
//! Taken oldest first, the claims under one token are a chain in which each has borrowed from the
//! one before. Any number of readers may follow that chain, and a shared key has only readers. Only
//! a permit key, a rate, or a shared key that was resumed, has live claims under several tokens.

use std::ops::Bound::{Excluded, Unbounded};

#[cfg(test)]
use super::claim_set::ClaimSource;
use super::claim_set::{Claim, ClaimSet};
use super::pace::{MOST_AT_ONCE, Pace};
use crate::manager::request::Ancestors;
#[cfg(test)]
use crate::protocol::Mode;
use crate::protocol::{Key, RequestId, RequestedMode, Token, Usage};

/// The most permits that are looked at to find one that alone leaves a request no room.
const PERMITS_LOOKED_AT: usize = 1000;

#[derive(Default)]
pub(super) struct Claims {
    live: ClaimSet,
    /// The claims whose lease is lost. They block nobody, and remain only until their requests end,
    /// so that the last of them can release whatever is left of the lease.
    retired: Option<Box<ClaimSet>>,
    /// No claim has had a higher weight than this.
    heaviest: u32,
    pub(super) pace: Pace,
}

impl Claims {
    pub(super) fn is_empty(&self) -> bool {
        self.live.is_empty() && self.retired.is_none()
    }

    /// The live claims, oldest first.
    pub(super) fn live(&self) -> impl Iterator<Item = &Claim> {
        self.live.iter()
    }

    /// Whether any live claim is under `token`.
    pub(super) fn uses(&self, token: Token) -> bool {
        self.live.under(token, (Unbounded, Unbounded)).next().is_some()
    }

    pub(super) fn has_attempts(&self) -> bool {
        self.live.attempt_count() > 0
    }

    /// How this locker is known to hold the key. Only one permit is counted, because only the
    /// store knows them all.
    pub(super) fn usage(&self) -> Usage {
        self.leased().map_or(Usage::Free, Claim::usage)
    }

    /// A live claim whose lease already exists in the store, if there is one.
    pub(super) fn leased(&self) -> Option<&Claim> {
        self.live().find(|claim| !claim.is_attempt())
    }

    pub(super) fn get(&self, request: RequestId) -> &Claim {
        self.set_of(request).get(request).expect(CLAIMED)
    }

    /// The claim from which a request would borrow the key: that of its innermost ancestor.
    pub(super) fn lender(&self, key: &Key, ancestors: &Ancestors) -> Option<&Claim> {
        if self.is_empty() {
            return None;
        }
        let mut lenders = ancestors.lending(key).filter_map(|id| self.find_live(id));
        let mut lender = lenders.next()?;
        // Guards can be lent in any order, so this ancestor may itself have lent the key to another
        // ancestor.
        while self.borrower(lender).is_some()
            && let Some(other) = lenders.next()
        {
            lender = std::cmp::max_by_key(lender, other, |claim| claim.request);
        }
        Some(lender)
    }

    /// The claim that keeps a request from getting the key in this mode, from `lender` or else from
    /// the store.
    pub(super) fn rival(&self, lender: Option<RequestId>, wanted: RequestedMode) -> Option<&Claim> {
        if let Some(lender) = lender.and_then(|id| self.find_live(id)) {
            return self
                .borrower(lender)
                .filter(|borrower| !borrower.mode.always_admits(wanted.mode()));
        }
        let first = self.live().next()?;
        if !first.stored.may_admit(wanted.mode()) {
            return Some(first);
        }
        // A lease cannot be joined until it exists, or a stream of readers that are all refused would
        // starve a writer.
        let most_attempts = match wanted.mode().is_joinable() {
            true if self.leased().is_some() => MOST_AT_ONCE.into(),
            true => 1,
            false => self.pace.most_attempts(),
        };
        let is_full = self.live.attempt_count() >= most_attempts;
        self.live.latest_attempt().filter(|_| is_full)
    }

    /// The granted claims that would each, alone, keep a request from the key. If the request has
    /// room once any one of several permits returns, none of them is listed.
    pub(super) fn granted_rivals(
        &self,
        lender: Option<&Claim>,
        wanted: RequestedMode,
    ) -> impl Iterator<Item = &Claim> + use<'_> {
        let most = match self.live().next().map(|first| first.stored).filter(|_| lender.is_none()) {
            None => 0,
            Some(mode) if wanted.is_compatible(Usage::of(mode, self.heaviest.into())) => 0,
            Some(mode) if mode == wanted.mode() && wanted.portion().is_some() => PERMITS_LOOKED_AT,
            Some(_) => usize::MAX,
        };
        let holders = self.live().take(most).filter(move |it| !wanted.is_compatible(it.usage()));
        let borrowers = lender.filter(|it| !it.mode.is_joinable()).map(|it| self.after(it));
        // Once a reader has borrowed the key, all who come after it read too.
        let is_in_the_way = move |it: &&Claim| !it.mode.always_admits(wanted.mode());
        let borrowers = borrowers.into_iter().flatten().take_while(is_in_the_way);
        holders.chain(borrowers).filter(|claim| claim.is_granted)
    }

    pub(super) fn add(&mut self, claim: Claim) {
        if !self.has_attempts() {
            self.pace.note_first_attempt();
        }
        self.heaviest = self.heaviest.max(claim.weight);
        self.live.insert(claim);
    }

    /// Changes each live claim under `token`, and returns them as they are now.
    pub(super) fn change_all(&mut self, token: Token, change: impl Fn(&mut Claim)) -> Vec<Claim> {
        let requests = self.requests_under(token);
        requests.into_iter().filter_map(|request| self.live.change(request, &change)).collect()
    }

    /// Marks a claim as granted, and returns it. It takes `fence` unless it has inherited a good one.
    pub(super) fn grant(&mut self, request: RequestId, fence: u64) -> Claim {
        let grant = |claim: &mut Claim| {
            claim.is_granted = true;
            if claim.fence == 0 || claim.has_writers_fence && fence != 0 {
                (claim.fence, claim.has_writers_fence) = (fence, false);
            }
        };
        self.pace.note_grant();
        self.set_of_mut(request).change(request, grant).expect(CLAIMED)
    }

    /// The next older claim under the same token.
    pub(super) fn before(&self, request: RequestId) -> Option<&Claim> {
        self.set_of(request)
            .under(self.get(request).token, (Unbounded, Excluded(request)))
            .next_back()
    }

    /// Whether any other claim is under the same token.
    pub(super) fn has_company(&self, request: RequestId) -> bool {
        self.set_of(request).under(self.get(request).token, (Unbounded, Unbounded)).nth(1).is_some()
    }

    /// Removes a request's claim. Also returns whether that was live.
    pub(super) fn remove(&mut self, request: RequestId) -> (Claim, bool) {
        if let Some(claim) = self.live.remove(request) {
            return (claim, true);
        }
        let claim = self.set_of_mut(request).remove(request).expect(CLAIMED);
        self.retired.take_if(|retired| retired.is_empty());
        (claim, false)
    }

    /// Retires the live claims under `token`, and returns their requests.
    pub(super) fn retire(&mut self, token: Token) -> Vec<RequestId> {
        let requests = self.requests_under(token);
        for claim in requests.iter().filter_map(|request| self.live.remove(*request)) {
            self.retired.get_or_insert_default().insert(claim);
        }
        requests
    }

    fn requests_under(&self, token: Token) -> Vec<RequestId> {
        self.live.under(token, (Unbounded, Unbounded)).map(|claim| claim.request).collect()
    }

    /// The set that has the request's claim. A token's claims are all in the same set.
    fn set_of(&self, request: RequestId) -> &ClaimSet {
        self.retired
            .as_deref()
            .filter(|retired| retired.get(request).is_some())
            .unwrap_or(&self.live)
    }

    fn set_of_mut(&mut self, request: RequestId) -> &mut ClaimSet {
        self.retired
            .as_deref_mut()
            .filter(|retired| retired.get(request).is_some())
            .unwrap_or(&mut self.live)
    }

    pub(super) fn find_live(&self, request: RequestId) -> Option<&Claim> {
        self.live.get(request)
    }

    /// The younger claims under the same token.
    fn after(&self, claim: &Claim) -> impl Iterator<Item = &Claim> + use<'_> {
        self.live.under(claim.token, (Excluded(claim.request), Unbounded))
    }

    /// The claim to which `lender` has lent the key. A reader lends to any number at once, so it
    /// has no such claim.
    fn borrower(&self, lender: &Claim) -> Option<&Claim> {
        self.after(lender).next().filter(|_| !lender.mode.is_joinable())
    }

    /// Checks the invariant, and returns every claim.
    #[cfg(test)]
    pub(super) fn check(&self) -> Vec<Claim> {
        for claim in self.live() {
            let (first, before) = (self.live().next().unwrap(), self.before(claim.request));
            assert_eq!(claim.stored, first.stored, "the key has two modes");
            assert!(claim.token == first.token || claim.stored != Mode::Exclusive, "two leases");
            let is_compatible = |before: &Claim| match before.mode {
                Mode::Shared => claim.mode == Mode::Shared,
                _ => before.is_granted && claim.source == ClaimSource::Lender,
            };
            assert!(before.is_none_or(is_compatible), "claims conflict");
        }
        [Some(&self.live), self.retired.as_deref()]
            .into_iter()
            .flatten()
            .flat_map(ClaimSet::check)
            .collect()
    }
}

const CLAIMED: &str = "a request claims each of its keys";
