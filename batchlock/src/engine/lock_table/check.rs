//! The table's invariant, for tests.

use std::collections::BTreeSet;

use super::LockTable;
use crate::engine::request::RequestId;
use crate::input::keys::Key;
use crate::store::Token;

impl LockTable {
    /// Checks the invariant, and returns each claim under a lease as (lease, user, key).
    pub(in crate::engine) fn check(&self) -> BTreeSet<(Token, RequestId, Key)> {
        let (mut uses, mut places) = (BTreeSet::new(), BTreeSet::new());
        for (key, entry) in &self.entries {
            let leased = entry.claims.check().into_iter().filter(|claim| claim.fence != 0);
            uses.extend(leased.map(|claim| (claim.token, claim.request, key.clone())));
            for (ticket, lender) in entry.queue.iter().flat_map(|queue| queue.check()) {
                let ancestors = &self.entrants[&ticket.id].ancestors;
                let claim = entry.claims.lender(key, ancestors);
                assert_eq!(lender, claim.map(|claim| claim.request));
                places.insert((ticket.id, key));
            }
            let is_listed = self.touched.contains(key)
                || self.changed.contains(key)
                || self.keeping.is_exclusive(key);
            let is_waited_for = entry.queue.as_ref().is_some_and(|queue| !queue.is_empty());
            let is_only_claimed = entry.queue.is_none() && !entry.claims.is_empty();
            assert!(is_waited_for || is_listed || is_only_claimed, "a leak");
        }
        for (key, token) in self.keeping.check() {
            let mut live = self.entries.get(key).into_iter().flat_map(|entry| entry.claims.live());
            assert!(live.all(|claim| claim.token == token), "a kept key has two leases");
            uses.insert((token, RequestId::KEEPER, key.clone()));
        }
        let entrants = self.entrants.iter();
        let entered = entrants.flat_map(|(id, it)| it.queues.iter().map(|key| (*id, key)));
        assert_eq!(places, entered.collect());
        let queues = self.entries.iter().filter_map(|(key, it)| Some((key, it.queue.as_ref()?)));
        self.retries.check(queues.clone().map(|(key, queue)| (key, &queue.retry)));
        self.idle.check(queues.map(|(key, queue)| (key, &queue.idle)));
        uses
    }

    /// Apart from the keys that it keeps.
    pub(in crate::engine) fn is_empty(&self) -> bool {
        let are_kept = self.entries.keys().all(|key| self.keeping.is_exclusive(key));
        are_kept && self.entrants.is_empty() && self.ready.is_empty()
    }
}
