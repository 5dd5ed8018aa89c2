//! Decides which keys stay leased between requests.
//!
//! A kept key that nobody claims blocks nobody in this locker. The next request in line either
//! takes it as it is, or has it released first.

use std::time::Instant;

use smallvec::SmallVec;

use super::claim_set::Claim;
use super::claiming::{DroppedClaims, Uses, by_token, count_use};
use super::kept_keys::{Kept, KeptKeys};
use super::table::LockTable;
use crate::manager::request::LockRequest;
use crate::protocol::{Key, Keys, Mode, RequestId, keys};

impl LockTable {
    /// Keeps the keys that the store has just granted to a request. For each key, `last_fences` has
    /// the last fence that the grant owns, or 0 if the store did not grant it. Returns how many
    /// more keys are now kept under each lease.
    pub(crate) fn keep(
        &mut self,
        id: RequestId,
        request: &LockRequest,
        last_fences: &[u64],
        until: Instant,
    ) -> Uses {
        let (mut uses, lease_length) = (Uses::new(), request.options.lease);
        for (key, &last_fence) in request.keys.iter().zip(last_fences) {
            let entry = &self.entries[key];
            let Claim { token, fence, mode, .. } = *entry.claims.get(id);
            let is_kept_by_another_lease =
                self.kept.by_key.get(key).is_some_and(|it| it.token != token);
            if last_fence == 0 || mode == Mode::Permit || is_kept_by_another_lease {
                continue;
            }
            let kept = Kept { token, mode, lease_length, until, fence, last_fence };
            // An earlier reader may already have kept the key.
            if self.kept.by_key.insert(key.clone(), kept).is_none() {
                count_use(&mut uses, token);
            }
            if entry.queue.is_some() {
                self.touched.insert(key.clone());
            }
        }
        self.kept.ends.insert((until, id), request.keys.clone());
        uses
    }

    /// The request's keys that are kept, but that it can neither take nor borrow.
    pub(crate) fn kept_in_vain(&self, request: &LockRequest) -> Option<Keys> {
        let is_in_vain = |key: &Key| {
            let kept = self.kept.by_key.get(key);
            kept.is_some_and(|kept| !kept.suits(key, request))
                && self.lender(key, request).is_none()
        };
        (!self.kept.by_key.is_empty()).then(|| keys::filter(&request.keys, is_in_vain))
    }

    /// Kept keys whose time is up.
    pub(crate) fn pop_overkept(&mut self, now: Instant) -> Option<Keys> {
        let KeptKeys { by_key, ends } = &mut self.kept;
        let keys = ends.first_entry().filter(|first| first.key().0 <= now)?.remove();
        Some(keys::filter(&keys, |key| by_key.get(key).is_some_and(|kept| kept.until <= now)))
    }

    /// Stops keeping those of `keys` that are kept. The ones that nobody claims are then unused.
    pub(crate) fn stop_keeping(&mut self, keys: &Keys) -> SmallVec<[DroppedClaims; 1]> {
        let mut dropped = SmallVec::<[_; 16]>::new();
        let were_kept = keys::filter(keys, |key| {
            let Some(Kept { token, .. }) = self.kept.by_key.remove(key) else { return false };
            let entry = self.entries.get(key);
            dropped.push((token, entry.is_none_or(|entry| !entry.claims.uses(token))));
            if entry.is_some_and(|entry| entry.queue.is_some()) {
                self.touched.insert(key.clone());
            }
            true
        });
        by_token(&were_kept, &dropped)
    }
}
