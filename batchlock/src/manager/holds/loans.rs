//! Records which hold has borrowed each key from which. A hold depends on a lender only while it
//! has one of that lender's keys.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::{Key, RequestId};

const FIRST: RequestId = RequestId(0);
const LAST: RequestId = RequestId(u64::MAX);

#[derive(Default)]
pub(super) struct Loans {
    /// The lender, for each borrower and key.
    by_borrower: BTreeMap<(RequestId, Key), RequestId>,
    /// The same loans, as (lender, key, borrower).
    by_lender: BTreeSet<(RequestId, Key, RequestId)>,
    /// How many keys each lender has lent to each borrower.
    counts: BTreeMap<(RequestId, RequestId), usize>,
}

impl Loans {
    /// Records a loan, and returns whether it is the borrower's first from this lender.
    pub(super) fn add(&mut self, lender: RequestId, key: &Key, borrower: RequestId) -> bool {
        self.by_borrower.insert((borrower, key.clone()), lender);
        self.by_lender.insert((lender, key.clone(), borrower));
        let count = self.counts.entry((lender, borrower)).or_default();
        *count += 1;
        *count == 1
    }

    /// Ends a hold's loan of `key`, if it has one, and returns the lender.
    pub(super) fn remove(&mut self, borrower: RequestId, key: &Key) -> Option<RequestId> {
        let lender = self.by_borrower.remove(&(borrower, key.clone()))?;
        self.by_lender.remove(&(lender, key.clone(), borrower));
        if let Entry::Occupied(mut count) = self.counts.entry((lender, borrower)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(lender)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn has(&self, lender: RequestId, borrower: RequestId) -> bool {
        self.counts.contains_key(&(lender, borrower))
    }

    pub(super) fn borrowers(&self, lender: RequestId) -> impl Iterator<Item = RequestId> {
        self.counts.range((lender, FIRST)..=(lender, LAST)).map(|((_, borrower), _)| *borrower)
    }

    pub(super) fn borrowers_of(&self, lender: RequestId, key: &Key) -> Vec<RequestId> {
        let loans =
            self.by_lender.range((lender, key.clone(), FIRST)..=(lender, key.clone(), LAST));
        loans.map(|(.., borrower)| *borrower).collect()
    }

    /// Checks that the three views agree, and returns each lender, key and borrower.
    #[cfg(test)]
    pub(super) fn check(&self) -> impl Iterator<Item = &(RequestId, Key, RequestId)> {
        let loans = self.by_borrower.iter();
        let loans = loans.map(|((borrower, key), lender)| (*lender, key.clone(), *borrower));
        assert_eq!(self.by_lender, loans.collect());
        let mut counts = BTreeMap::new();
        for (lender, _, borrower) in &self.by_lender {
            *counts.entry((*lender, *borrower)).or_default() += 1;
        }
        assert_eq!(self.counts, counts);
        self.by_lender.iter()
    }
}
