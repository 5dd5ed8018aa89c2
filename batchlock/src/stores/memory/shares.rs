//! The model of `shares.lua`: the shares of one key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::protocol::{Holder, Key, Mode, Owner, RequestedMode, Usage};
use crate::stores::record;

/// The most permits that one key can have at once.
const MOST_HOLDERS: usize = 100_000;

/// How a rate is kept small. It is lower in tests, so that they merge often.
pub(crate) const MERGING: Merging =
    if cfg!(test) { Merging { most: 5, kept: 2, buckets: 4 } } else { Merging::REAL };

/// A rate that has over `most` grants keeps the latest `kept`, and merges the rest into `buckets`.
pub(crate) struct Merging {
    pub(crate) most: usize,
    pub(crate) kept: usize,
    pub(crate) buckets: u128,
}

impl Merging {
    pub(crate) const REAL: Self = Self { most: 640, kept: 256, buckets: 128 };
}

/// A share that has expired counts as absent, and is removed at the next change.
#[derive(Clone, Debug)]
pub(super) struct Shares {
    pub(super) mode: Mode,
    by_owner: BTreeMap<Owner, StoredShare>,
    by_expiry: BTreeSet<(Duration, Owner)>,
    total: u64,
}

#[derive(Clone, Debug)]
pub(super) struct StoredShare {
    pub(super) weight: u32,
    /// They are empty for merged grants.
    pub(super) details: String,
    pub(super) expires: Duration,
}

impl Shares {
    pub(super) fn new(mode: Mode) -> Self {
        Self { mode, by_owner: BTreeMap::new(), by_expiry: BTreeSet::new(), total: 0 }
    }

    pub(super) fn expires(&self) -> Duration {
        self.by_expiry.last().map(|(expires, _)| *expires).unwrap_or_default()
    }

    /// A key that has no room for another permit counts as full for any limit.
    pub(super) fn usage(&self, wanted: RequestedMode, now: Duration) -> Usage {
        let (count, total) = self.count_and_total(now);
        let is_crowded = count >= MOST_HOLDERS && [self.mode, wanted.mode()] == [Mode::Permit; 2];
        Usage::of(self.mode, if is_crowded { u64::MAX } else { total })
    }

    /// The weight that one share would have if all the others weighed 1. There must be a live share.
    pub(super) fn most_weight_of_one(&self, now: Duration) -> u64 {
        let (count, total) = self.count_and_total(now);
        total - (count as u64 - 1)
    }

    pub(super) fn has(&self, owner: &str, now: Duration) -> bool {
        self.by_owner.get(owner).is_some_and(|share| now < share.expires)
    }

    /// The owners of the live shares, in order of expiry.
    pub(super) fn owners(&self, now: Duration) -> impl Iterator<Item = &Owner> {
        self.by_expiry.iter().filter(move |(expires, _)| now < *expires).map(|(_, owner)| owner)
    }

    /// The owner to wait for: the first whose share expires, or for a rate, the first whose return
    /// leaves room. There must be a live share.
    pub(super) fn next_to_return(&self, wanted: RequestedMode, now: Duration) -> &Owner {
        let mut left = if let Usage::Rate(total) = self.usage(wanted, now) { total } else { 0 };
        let leaves_room = |owner: &&Owner| {
            left = left.saturating_sub(self.by_owner[*owner].weight);
            left == 0 || !wanted.is_rate() || wanted.is_compatible(Usage::Rate(left))
        };
        self.owners(now).find(leaves_room).expect("the last share leaves room")
    }

    pub(super) fn expiry_of(&self, owner: &str) -> Duration {
        self.by_owner[owner].expires
    }

    pub(super) fn holder(&self, key: &Key, owner: &str, now: Duration) -> Holder {
        let StoredShare { weight, details, expires } = &self.by_owner[owner];
        let space = if details.is_empty() { "" } else { " " };
        let text = format!("{owner} {weight}{space}{details}");
        record::share_holder(key, self.mode, &text, *expires, now)
    }

    /// Adds a share, in place of any that the owner has.
    pub(super) fn add(&mut self, owner: &str, share: StoredShare, now: Duration) {
        self.remove(owner);
        while let Some((_, owner)) = self.by_expiry.first().filter(|it| it.0 <= now).cloned() {
            self.remove(&owner);
        }
        let owner = Owner::from(owner);
        self.total += u64::from(share.weight);
        self.by_expiry.insert((share.expires, owner.clone()));
        self.by_owner.insert(owner, share);
    }

    /// Makes a live share last until at least this time.
    pub(super) fn extend(&mut self, owner: &str, until: Duration, now: Duration) {
        if let Some(share) = self.remove(owner) {
            self.add(owner, StoredShare { expires: share.expires.max(until), ..share }, now);
        }
    }

    pub(super) fn remove(&mut self, owner: &str) -> Option<StoredShare> {
        let (owner, share) = self.by_owner.remove_entry(owner)?;
        self.by_expiry.remove(&(share.expires, owner));
        self.total -= u64::from(share.weight);
        Some(share)
    }

    /// Merges a rate's older grants, if it has too many. `shares.lua` explains how.
    pub(super) fn merge(&mut self, now: Duration) {
        if self.count_and_total(now).0 <= MERGING.most {
            return;
        }
        let (first_kept, _) =
            self.by_expiry.iter().nth_back(MERGING.kept - 1).expect("it has more");
        let span = (self.expires() - now).as_millis();
        let width = span.div_ceil(MERGING.buckets).next_power_of_two();
        let is_older = |owner: &&Owner| self.expiry_of(owner).as_millis() < first_kept.as_millis();
        let mut buckets = BTreeMap::<u128, (u32, Duration)>::new();
        for owner in Vec::from_iter(self.owners(now).take_while(is_older).cloned()) {
            let StoredShare { weight, expires, .. } = self.remove(&owner).expect("it is listed");
            let bucket = buckets.entry(expires.as_millis() / width).or_default();
            *bucket = (bucket.0.saturating_add(weight), expires);
        }
        for (weight, expires) in buckets.into_values() {
            let share = StoredShare { weight, details: String::new(), expires };
            self.add(&format!("+{}", expires.as_millis()), share, now);
        }
    }

    fn count_and_total(&self, now: Duration) -> (usize, u64) {
        let expired = self.by_expiry.iter().take_while(|(expires, _)| *expires <= now);
        let weights = expired.map(|(_, owner)| u64::from(self.by_owner[owner].weight));
        weights
            .fold((self.by_owner.len(), self.total), |(count, total), it| (count - 1, total - it))
    }
}
