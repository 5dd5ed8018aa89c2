//! The claims on one key, and which of them is in a newcomer's way.
//!
//! The claims under one token, oldest first, are a chain in which each borrowed from the one before,
//! and then any number of shared ones. A shared key has only those. Only a permit key has live claims
//! under several tokens.

use std::ops::Bound::{Excluded, Unbounded};

use super::claim_set::{Claim, ClaimSet};
use crate::Mode;
use crate::engine::request::{Ancestors, RequestId};
use crate::input::keys::Key;
use crate::store::{Token, Usage, Way};

/// How many readers may be asking to join at once. All may be refused, again at each wake-up.
const JOINS_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Claims(ClaimSet);

impl Claims {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The claims that are not lost, oldest first.
    pub(super) fn live(&self) -> impl Iterator<Item = &Claim> {
        self.0.live()
    }

    pub(super) fn has_attempts(&self) -> bool {
        self.0.attempt_count() > 0
    }

    /// How this locker is known to hold the key. Only the store counts permits.
    pub(super) fn usage(&self) -> Usage {
        self.leased().map_or(Usage::Free, |claim| Usage::of(claim.stored, 1))
    }

    /// A live claim, unless the store has yet to decide on all of them.
    pub(super) fn leased(&self) -> Option<&Claim> {
        self.live().find(|claim| !claim.is_attempt())
    }

    pub(super) fn get(&self, request: RequestId) -> &Claim {
        self.0.get(request).expect(CLAIMED)
    }

    /// The claim that a request would borrow the key from: that of its innermost ancestor.
    pub(super) fn lender(&self, key: &Key, ancestors: &Ancestors) -> Option<&Claim> {
        if self.is_empty() {
            return None;
        }
        let mut lenders = ancestors.lending(key).filter_map(|id| self.find_live(id));
        let mut lender = lenders.next()?;
        // Guards can be lent in any order, so it may have lent the key to another of them.
        while self.borrower(lender).is_some()
            && let Some(other) = lenders.next()
        {
            lender = std::cmp::max_by_key(lender, other, |claim| claim.request);
        }
        Some(lender)
    }

    /// The claim that keeps a request from wanting the key this `way`, from `lender` or the store.
    pub(super) fn rival(&self, lender: Option<RequestId>, way: Way) -> Option<&Claim> {
        if let Some(lender) = lender.and_then(|id| self.find_live(id)) {
            return self
                .borrower(lender)
                .filter(|it| (it.mode, way) != (Mode::Shared, Way::Shared));
        }
        let first = self.live().next()?;
        if way == Way::Exclusive || way.mode() != first.stored {
            return Some(first);
        }
        // Permits are asked for one at a time, which keeps their order. Readers that may yet be
        // refused cannot be joined, or a stream of them would keep the row from a writer.
        let can_join = way == Way::Shared && self.leased().is_some();
        let is_full = self.0.attempt_count() >= if can_join { JOINS_AT_ONCE } else { 1 };
        self.0.latest_attempt().filter(|_| is_full)
    }

    /// The granted claims that are each enough to keep a request from the key. Of several permits,
    /// any one may come back, so none is.
    pub(super) fn granted_rivals(
        &self,
        lender: Option<&Claim>,
        way: Way,
    ) -> impl Iterator<Item = &Claim> + use<'_> {
        let has_room = self.live().next().is_none_or(|first| way.fits(Usage::of(first.stored, 1)));
        let holders = (lender.is_none() && !has_room).then(|| self.live());
        let borrowers = lender.filter(|it| it.mode != Mode::Shared).map(|it| self.after(it));
        // Once a reader has borrowed the key, all who come after it read too.
        let is_in_the_way = move |it: &&Claim| (it.mode, way) != (Mode::Shared, Way::Shared);
        let borrowers = borrowers.into_iter().flatten().take_while(is_in_the_way);
        holders.into_iter().flatten().chain(borrowers).filter(|claim| claim.is_granted)
    }

    pub(super) fn add(&mut self, claim: Claim) {
        self.0.insert(claim);
    }

    /// A claim that has no fence yet takes this one.
    pub(super) fn grant(&mut self, request: RequestId, fence: u64) -> Claim {
        let grant = |claim: &mut Claim| {
            claim.is_granted = true;
            claim.fence = if claim.fence == 0 { fence } else { claim.fence };
        };
        self.0.change(request, grant).expect(CLAIMED)
    }

    /// The next older claim under the same token.
    pub(super) fn before(&self, request: RequestId) -> Option<&Claim> {
        self.0.under(self.get(request).token, (Unbounded, Excluded(request))).next_back()
    }

    /// Whether any other claim is under the same token.
    pub(super) fn has_company(&self, request: RequestId) -> bool {
        self.0.under(self.get(request).token, (Unbounded, Unbounded)).nth(1).is_some()
    }

    pub(super) fn remove(&mut self, request: RequestId) -> Claim {
        self.0.remove(request).expect(CLAIMED)
    }

    /// Returns the requests whose claims were under `token`.
    pub(super) fn lose(&mut self, token: Token) -> Vec<RequestId> {
        let lost = Vec::from_iter(self.0.under(token, (Unbounded, Unbounded)).map(|it| it.request));
        lost.iter().for_each(|request| _ = self.0.change(*request, |claim| claim.is_lost = true));
        lost
    }

    fn find_live(&self, request: RequestId) -> Option<&Claim> {
        self.0.get(request).filter(|claim| !claim.is_lost)
    }

    /// The younger claims under the same token.
    fn after(&self, claim: &Claim) -> impl Iterator<Item = &Claim> + use<'_> {
        self.0.under(claim.token, (Excluded(claim.request), Unbounded))
    }

    /// Whom `lender` has lent the key to. A reader lends it to any number, and is passed.
    fn borrower(&self, lender: &Claim) -> Option<&Claim> {
        self.after(lender).next().filter(|_| lender.mode != Mode::Shared)
    }

    /// Checks the invariant, and returns every claim.
    #[cfg(test)]
    pub(super) fn check(&self) -> Vec<Claim> {
        for claim in self.live() {
            let (first, before) = (self.live().next().unwrap(), self.before(claim.request));
            assert_eq!(claim.stored, first.stored, "the key has two modes");
            assert!(claim.token == first.token || claim.stored == Mode::Permit, "two leases");
            let fits = |before: &Claim| match before.mode {
                Mode::Shared => claim.mode == Mode::Shared,
                _ => before.is_granted && claim.source == super::claim_set::Source::Lender,
            };
            assert!(before.is_none_or(fits), "claims conflict");
        }
        self.0.check()
    }
}

const CLAIMED: &str = "a request claims each of its keys";
