//! The claims on one key, and which of them is in a newcomer's way.
//!
//! The claims under one token, oldest first, are a chain in which each borrowed from the one before,
//! and then any number of shared ones. A shared key has only those. Only a permit key has live claims
//! under several tokens.

use smallvec::SmallVec;

use crate::Mode;
use crate::engine::request::{Ancestors, RequestId};
use crate::input::keys::Key;
use crate::store::{Token, Usage, Way};

/// How many readers may be asking to join at once. All may be refused, again at each wake-up.
pub(super) const JOINS_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Claims {
    /// The lost ones and then the live ones, each oldest first.
    all: SmallVec<[Claim; 1]>,
    /// How many are live and wait for the store to decide on this key.
    attempts: usize,
}

/// One request's use of one key, from the start of its attempt to the end of its hold.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) request: RequestId,
    /// The token on the key or its row: the request's own, unless it uses a lease that exists.
    pub(super) token: Token,
    pub(super) fence: u64,
    pub(super) mode: Mode,
    /// The mode of the key in the store, which for a borrower may be another.
    pub(super) stored: Mode,
    pub(super) source: Source,
    /// Its request wants other keys too.
    pub(super) is_in_a_batch: bool,
    pub(super) is_granted: bool,
    pub(super) is_lost: bool,
}

/// Whom a request has a key from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// Also for a reader that joins, since the store must confirm that.
    Store,
    Lender,
    Keeper,
}

impl Claim {
    fn is_attempt(&self) -> bool {
        self.source == Source::Store && !self.is_granted && !self.is_lost
    }
}

impl Claims {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn live(&self) -> &[Claim] {
        &self.all[self.all.partition_point(|claim| claim.is_lost)..]
    }

    pub(super) fn has_attempts(&self) -> bool {
        self.attempts > 0
    }

    /// How this locker is known to hold the key. Only the store counts permits.
    pub(super) fn usage(&self) -> Usage {
        self.leased().map_or(Usage::Free, |claim| Usage::of(claim.stored, 1))
    }

    /// A live claim, unless the store has yet to decide on all of them.
    pub(super) fn leased(&self) -> Option<&Claim> {
        self.live().iter().find(|claim| !claim.is_attempt())
    }

    pub(super) fn get(&self, request: RequestId) -> &Claim {
        &self.all[self.position(request)]
    }

    /// The claim that a request would borrow the key from: that of its innermost ancestor.
    pub(super) fn lender(&self, key: &Key, ancestors: &Ancestors) -> Option<&Claim> {
        let live = Some(self.live()).filter(|live| !live.is_empty())?;
        let mut lenders = ancestors.lending(key).filter_map(|id| search(live, id));
        let mut lender = lenders.next()?;
        // Guards can be lent in any order, so it may have lent the key to another of them.
        while borrower(&live[lender..]).is_some()
            && let Some(other) = lenders.next()
        {
            lender = lender.max(other);
        }
        Some(&live[lender])
    }

    /// The claim that keeps a request from wanting the key this `way`, from `lender` or the store.
    pub(super) fn rival(&self, lender: Option<RequestId>, way: Way) -> Option<&Claim> {
        let live = self.live();
        if let Some(lender) = lender.and_then(|id| search(live, id)) {
            let is_in_the_way = |it: &&Claim| (it.mode, way) != (Mode::Shared, Way::Shared);
            return borrower(&live[lender..]).filter(is_in_the_way);
        }
        let first = live.first()?;
        if way == Way::Exclusive || way.mode() != first.stored {
            return Some(first);
        }
        // Permits are asked for one at a time, which keeps their order. Readers that may yet be
        // refused cannot be joined, or a stream of them would keep the row from a writer.
        let can_join = way == Way::Shared && self.attempts < live.len();
        let is_full = self.attempts >= if can_join { JOINS_AT_ONCE } else { 1 };
        live.iter().rev().take_while(|_| is_full).find(|claim| claim.is_attempt())
    }

    /// The granted claims that are each enough to keep a request from the key. Of several permits,
    /// any one may come back, so none is.
    pub(super) fn granted_rivals(
        &self,
        lender: Option<&Claim>,
        way: Way,
    ) -> impl Iterator<Item = &Claim> + use<'_> {
        let (live, lender) = (self.live(), lender.copied());
        let candidates = match (lender, live.first()) {
            (Some(lender), _) if lender.mode == Mode::Shared => &[],
            (Some(lender), _) => &live[live.partition_point(|it| it.request <= lender.request)..],
            (None, Some(first)) if way.fits(Usage::of(first.stored, 1)) => &[],
            (None, _) => live,
        };
        let is_in_the_way = move |it: &Claim| {
            let are_readers = (it.mode, way) == (Mode::Shared, Way::Shared);
            lender.is_none_or(|lender| it.token == lender.token && !are_readers)
        };
        candidates.iter().filter(move |it| it.is_granted && is_in_the_way(it))
    }

    pub(super) fn add(&mut self, claim: Claim) {
        let position = self.all.partition_point(|it| it.is_lost || it.request < claim.request);
        self.attempts += usize::from(claim.is_attempt());
        self.all.insert(position, claim);
    }

    /// A claim that has no fence yet takes this one.
    pub(super) fn grant(&mut self, request: RequestId, fence: u64) -> Claim {
        let position = self.position(request);
        let claim = &mut self.all[position];
        self.attempts -= usize::from(claim.is_attempt());
        (claim.is_granted, claim.fence) =
            (true, if claim.fence == 0 { fence } else { claim.fence });
        *claim
    }

    /// The next older claim under the same token.
    pub(super) fn before(&self, request: RequestId) -> Option<&Claim> {
        let (older, rest) = self.all.split_at(self.position(request));
        older.iter().rev().find(|claim| claim.token == rest[0].token)
    }

    /// Whether any other claim is under the same token.
    pub(super) fn has_company(&self, request: RequestId) -> bool {
        let (older, rest) = self.all.split_at(self.position(request));
        let mut others = older.last().into_iter().chain(&rest[1..]).chain(older);
        self.all.len() > 1 && others.any(|claim| claim.token == rest[0].token)
    }

    pub(super) fn remove(&mut self, request: RequestId) -> Claim {
        let claim = self.all.remove(self.position(request));
        self.attempts -= usize::from(claim.is_attempt());
        claim
    }

    /// Returns the requests whose claims were under `token`.
    pub(super) fn lose(&mut self, token: Token) -> Vec<RequestId> {
        let mut lost = Vec::new();
        for claim in self.all.iter_mut().filter(|claim| claim.token == token) {
            self.attempts -= usize::from(claim.is_attempt());
            claim.is_lost = true;
            lost.push(claim.request);
        }
        self.all.sort_by_key(|claim| (!claim.is_lost, claim.request));
        lost
    }

    fn position(&self, request: RequestId) -> usize {
        // Usually it is the only one.
        if self.all.last().is_some_and(|claim| claim.request == request) {
            return self.all.len() - 1;
        }
        let (lost, live) = self.all.split_at(self.all.len() - self.live().len());
        let position = search(live, request).map(|position| lost.len() + position);
        position.or_else(|| search(lost, request)).expect("a request claims each of its keys")
    }

    /// Checks the invariant, and returns every claim.
    #[cfg(test)]
    pub(super) fn check(&self) -> &[Claim] {
        assert!(self.all.is_sorted_by_key(|claim| (!claim.is_lost, claim.request)));
        assert_eq!(self.attempts, self.all.iter().filter(|claim| claim.is_attempt()).count());
        for claim in self.live() {
            let (first, before) = (&self.live()[0], self.before(claim.request));
            assert_eq!(claim.stored, first.stored, "the key has two modes");
            assert!(claim.token == first.token || claim.stored == Mode::Permit, "two leases");
            let fits = |before: &Claim| match before.mode {
                Mode::Shared => claim.mode == Mode::Shared,
                _ => before.is_granted && claim.source == Source::Lender,
            };
            assert!(before.is_none_or(fits), "claims conflict");
        }
        &self.all
    }
}

fn search(claims: &[Claim], request: RequestId) -> Option<usize> {
    claims.binary_search_by_key(&request, |claim| claim.request).ok()
}

/// Whom the first of `claims` has lent the key to. A reader lends it to any number, and is passed.
fn borrower(claims: &[Claim]) -> Option<&Claim> {
    let (lender, younger) = claims.split_first().filter(|(it, _)| it.mode != Mode::Shared)?;
    younger.iter().find(|claim| claim.token == lender.token)
}
