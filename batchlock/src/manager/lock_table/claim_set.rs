//! Stores the claims on one key. Most keys have one or two, and those are simply scanned. A key
//! with many holders gets indexes, so that the cost of each claim does not grow with their number.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, RangeBounds};

use smallvec::SmallVec;

use crate::protocol::{Mode, RequestId, Token, Usage};

/// The most claims that are stored without indexes. It is lower in tests, so that they use both
/// forms.
const FEW: usize = if cfg!(test) { 2 } else { 8 };

/// One request's use of one key, from the start of its attempt to the end of its hold.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) request: RequestId,
    /// The token of the lease that it uses: the request's own, unless it uses a lease that already
    /// exists.
    pub(super) token: Token,
    pub(super) fence: u64,
    /// The key has been downgraded, and the store has not given it a new fence.
    pub(super) has_writers_fence: bool,
    pub(super) mode: Mode,
    /// The key's mode in the store. A borrower's own mode may differ from it.
    pub(super) stored: Mode,
    /// The weight of its lease in the store.
    pub(super) weight: u32,
    pub(super) source: ClaimSource,
    /// Its attempt can fail although this key is free.
    pub(super) can_fail_on_a_free_key: bool,
    pub(super) is_granted: bool,
}

/// Where a request gets a key from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClaimSource {
    /// This includes joining an existing lease, because the store must confirm that.
    Store,
    Lender,
    /// A lease that the locker still has from an earlier request.
    Locker,
}

/// Every iterator gives the claims oldest first.
#[derive(Default)]
pub(super) struct ClaimSet {
    /// The claims, until there are too many. It is empty while `many` is in use.
    few: SmallVec<[Claim; 1]>,
    many: Option<Box<Indexed>>,
}

#[derive(Default)]
struct Indexed {
    claims: BTreeMap<RequestId, Claim>,
    by_token: BTreeSet<(Token, RequestId)>,
    attempts: BTreeSet<RequestId>,
}

impl Claim {
    /// How its lease alone uses the key.
    pub(super) fn usage(&self) -> Usage {
        Usage::of(self.stored, self.weight.into())
    }

    /// Whether it is waiting for the store to decide on this key.
    pub(super) fn is_attempt(&self) -> bool {
        self.source == ClaimSource::Store && !self.is_granted
    }
}

impl ClaimSet {
    pub(super) fn is_empty(&self) -> bool {
        self.few.is_empty() && self.many.is_none()
    }

    pub(super) fn get(&self, request: RequestId) -> Option<&Claim> {
        match &self.many {
            Some(many) => many.claims.get(&request),
            None => self.few.iter().find(|claim| claim.request == request),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Claim> {
        self.few.iter().chain(self.many.iter().flat_map(|many| many.claims.values()))
    }

    /// The claims of these `requests` that are under `token`.
    pub(super) fn under(
        &self,
        token: Token,
        requests: (Bound<RequestId>, Bound<RequestId>),
    ) -> impl DoubleEndedIterator<Item = &Claim> {
        let bound = move |bound, limit| match bound {
            Bound::Unbounded => Bound::Included((token, RequestId(limit))),
            bound => bound.map(|request| (token, request)),
        };
        let range = move || (bound(requests.0, 0), bound(requests.1, u64::MAX));
        let many = self.many.iter().flat_map(move |many| many.by_token.range(range()));
        let is_meant = move |it: &&Claim| it.token == token && requests.contains(&it.request);
        self.few.iter().filter(is_meant).chain(many.filter_map(|(_, request)| self.get(*request)))
    }

    pub(super) fn attempt_count(&self) -> usize {
        match &self.many {
            Some(many) => many.attempts.len(),
            None => self.few.iter().filter(|claim| claim.is_attempt()).count(),
        }
    }

    pub(super) fn latest_attempt(&self) -> Option<&Claim> {
        match &self.many {
            Some(many) => many.claims.get(many.attempts.last()?),
            None => self.few.iter().rfind(|claim| claim.is_attempt()),
        }
    }

    pub(super) fn insert(&mut self, claim: Claim) {
        if self.many.is_none() && self.few.len() < FEW {
            let position = self.few.partition_point(|it| it.request < claim.request);
            return self.few.insert(position, claim);
        }
        let many = self.many.get_or_insert_default();
        for claim in self.few.drain(..).chain([claim]) {
            many.by_token.insert((claim.token, claim.request));
            many.attempts.extend(claim.is_attempt().then_some(claim.request));
            many.claims.insert(claim.request, claim);
        }
    }

    pub(super) fn remove(&mut self, request: RequestId) -> Option<Claim> {
        let Some(many) = &mut self.many else {
            let position = self.few.iter().position(|claim| claim.request == request)?;
            return Some(self.few.remove(position));
        };
        let claim = many.claims.remove(&request)?;
        many.by_token.remove(&(claim.token, request));
        many.attempts.remove(&request);
        self.many.take_if(|many| many.by_token.is_empty());
        Some(claim)
    }

    /// Changes a request's claim, and returns it as it is now.
    pub(super) fn change(
        &mut self,
        request: RequestId,
        change: impl FnOnce(&mut Claim),
    ) -> Option<Claim> {
        if let Some(claim) = self.few.iter_mut().find(|claim| claim.request == request) {
            change(claim);
            return Some(*claim);
        }
        let mut claim = self.remove(request)?;
        change(&mut claim);
        self.insert(claim);
        Some(claim)
    }

    /// Checks that the indexes are right, and returns every claim.
    #[cfg(test)]
    pub(super) fn check(&self) -> Vec<Claim> {
        assert!(self.few.is_sorted_by_key(|claim| claim.request));
        let Some(many) = &self.many else { return self.few.to_vec() };
        let all = Vec::from_iter(many.claims.values().copied());
        assert!(self.few.is_empty() && !all.is_empty());

        assert_eq!(many.by_token, all.iter().map(|it| (it.token, it.request)).collect());
        let attempts = all.iter().filter(|claim| claim.is_attempt());
        assert_eq!(many.attempts, attempts.map(|claim| claim.request).collect());
        all
    }
}
