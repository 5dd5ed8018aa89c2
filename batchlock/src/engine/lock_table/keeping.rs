//! The keys that stay leased between requests, and the fences that each has left.
//!
//! A kept key that nobody claims blocks nobody here. Whoever's turn it is either takes it as it is,
//! or has it released first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::claim_set::Claim;
use super::claiming::{Dropped, Uses, by_token, count_use};
use crate::Mode;
use crate::engine::lock_table::LockTable;
use crate::engine::request::{Goal, Request, RequestId};
use crate::input::keys::{self, Key, Keys};
use crate::store::Token;

#[derive(Default)]
pub(super) struct Keeping {
    by_key: HashMap<Key, Kept>,
    /// When each grant's time is up. Its keys may have been given up, or kept again, since.
    ends: BTreeMap<(Instant, RequestId), Keys>,
}

struct Kept {
    token: Token,
    mode: Mode,
    lease_length: Duration,
    until: Instant,
    /// The latest that was handed out, and the last that the grant owns.
    fence: u64,
    last_fence: u64,
}

impl Kept {
    /// With another lease length, the key would outlive a crash by too much, or last too little.
    fn suits(&self, key: &Key, Request { ways, goal, options, .. }: &Request) -> bool {
        let has_a_fence = self.mode == Mode::Shared || self.fence < self.last_fence;
        let is_alike = (self.mode, self.lease_length) == (ways.of(key).mode(), options.lease);
        has_a_fence && is_alike && !options.keep.is_zero() && matches!(goal, Goal::All)
    }
}

impl Keeping {
    pub(super) fn suits(&self, key: &Key, request: &Request) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.suits(key, request))
    }

    /// The lease and the fence with which `request` can have `key` at once.
    pub(super) fn take(&mut self, key: &Key, request: &Request) -> Option<(Token, u64)> {
        let kept = self.by_key.get_mut(key).filter(|kept| kept.suits(key, request))?;
        kept.fence += u64::from(kept.mode == Mode::Exclusive);
        Some((kept.token, kept.fence))
    }

    pub(super) fn has(&self, key: &Key, token: Token) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.token == token)
    }

    /// No other locker can have such a key, so its queue here needs no row in the store.
    pub(super) fn is_exclusive(&self, key: &Key) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.mode == Mode::Exclusive)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ends.first_key_value().map(|((until, _), _)| *until)
    }

    #[cfg(test)]
    pub(super) fn check(&self) -> impl Iterator<Item = (&Key, Token)> {
        self.by_key.iter().map(|(key, kept)| {
            let mut ends = self.ends.iter();
            assert!(ends.any(|((until, _), keys)| *until == kept.until && keys.contains(key)));
            assert!(kept.mode != Mode::Permit && kept.fence <= kept.last_fence);
            (key, kept.token)
        })
    }
}

impl LockTable {
    /// Keeps the keys that the store has just granted to a request, which are those with one of
    /// `last_fences`. Returns how many more keys each lease has kept.
    pub(in crate::engine) fn keep(
        &mut self,
        id: RequestId,
        request: &Request,
        last_fences: &[u64],
        until: Instant,
    ) -> Uses {
        let (mut uses, lease_length) = (Uses::new(), request.options.lease);
        for (key, &last_fence) in request.keys.iter().zip(last_fences) {
            let entry = &self.entries[key];
            let Claim { token, fence, mode, .. } = *entry.claims.get(id);
            if last_fence == 0 || mode == Mode::Permit {
                continue;
            }
            let kept = Kept { token, mode, lease_length, until, fence, last_fence };
            // Readers may be keeping it already.
            if self.keeping.by_key.insert(key.clone(), kept).is_none() {
                count_use(&mut uses, token);
            }
            if entry.queue.is_some() {
                self.touched.insert(key.clone());
            }
        }
        self.keeping.ends.insert((until, id), request.keys.clone());
        uses
    }

    /// Its keys that are kept, and that it can neither take nor borrow.
    pub(in crate::engine) fn kept_in_vain(&self, request: &Request) -> Option<Keys> {
        let is_in_vain = |key: &Key| {
            let kept = self.keeping.by_key.get(key);
            kept.is_some_and(|kept| !kept.suits(key, request))
                && self.lender(key, request).is_none()
        };
        (!self.keeping.by_key.is_empty()).then(|| keys::filter(&request.keys, is_in_vain))
    }

    /// Kept keys whose time is up.
    pub(in crate::engine) fn pop_overkept(&mut self, now: Instant) -> Option<Keys> {
        let Keeping { by_key, ends } = &mut self.keeping;
        let keys = ends.first_entry().filter(|first| first.key().0 <= now)?.remove();
        Some(keys::filter(&keys, |key| by_key.get(key).is_some_and(|kept| kept.until <= now)))
    }

    /// Stops keeping any of `keys`. Those that nobody claims are then unused.
    pub(in crate::engine) fn stop_keeping(&mut self, keys: &Keys) -> SmallVec<[Dropped; 1]> {
        let mut dropped = SmallVec::<[_; 16]>::new();
        let were_kept = keys::filter(keys, |key| {
            let Some(Kept { token, .. }) = self.keeping.by_key.remove(key) else { return false };
            let entry = self.entries.get(key);
            dropped.push((token, entry.is_none_or(|entry| entry.claims.live().next().is_none())));
            if entry.is_some_and(|entry| entry.queue.is_some()) {
                self.touched.insert(key.clone());
            }
            true
        });
        by_token(&were_kept, &dropped)
    }
}
