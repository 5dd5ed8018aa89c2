//! The table's invariant, for tests.

use std::collections::BTreeSet;

use super::claim_set::Claim;
use super::table::LockTable;
use crate::protocol::{Key, Mode, RequestId, Token};

impl LockTable {
    /// Checks the invariant, and returns each claim under a lease as (lease, user, key).
    pub(crate) fn check(&self) -> BTreeSet<(Token, RequestId, Key)> {
        let (mut uses, mut places) = (BTreeSet::new(), BTreeSet::new());
        for (key, entry) in &self.entries {
            let leased = entry.claims.check().into_iter().filter(|claim| claim.fence != 0);
            uses.extend(leased.map(|claim| (claim.token, claim.request, key.clone())));
            for (order, place) in entry.queue.iter().flat_map(|queue| queue.check()) {
                let claim = entry.claims.lender(key, &place.ancestors);
                assert_eq!(place.lender, claim.map(|claim| claim.request));
                places.insert((order.id, key));
            }
            let is_listed = self.touched.contains(key)
                || self.changed.contains(key)
                || self.kept.is_exclusive(key);
            let is_waited_for = entry.queue.as_ref().is_some_and(|queue| !queue.is_empty());
            let is_only_claimed = entry.queue.is_none() && !entry.claims.is_empty();
            assert!(is_waited_for || is_listed || is_only_claimed, "a leak");
        }
        for (key, token) in self.kept.check() {
            let mut live = self.entries.get(key).into_iter().flat_map(|entry| entry.claims.live());
            let is_allowed = |it: &Claim| {
                it.token == token || it.stored == Mode::Shared && !self.kept.is_exclusive(key)
            };
            assert!(live.all(is_allowed), "a kept key has a rival lease");
            uses.insert((token, RequestId::LOCKER, key.clone()));
        }
        let entered = self.queued.iter().flat_map(|(id, keys)| keys.iter().map(|key| (*id, key)));
        assert_eq!(places, entered.collect());
        let queues = self.entries.iter().filter_map(|(key, it)| Some((key, it.queue.as_ref()?)));
        self.retries.check(queues.clone().map(|(key, queue)| (key, &queue.retry)));
        self.idle.check(queues.map(|(key, queue)| (key, &queue.idle)));
        uses
    }

    /// Apart from the keys that it keeps.
    pub(crate) fn is_empty(&self) -> bool {
        let are_kept = self.entries.keys().all(|key| self.kept.is_exclusive(key));
        are_kept && self.queued.is_empty() && self.ready.is_empty()
    }
}
