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
            let leased = entry.claims.check().iter().filter(|claim| claim.fence != 0);
            uses.extend(leased.map(|claim| (claim.token, claim.request, key.clone())));
            for (ticket, lender) in entry.queue.iter().flat_map(|queue| queue.check()) {
                let ancestors = &self.members[&ticket.id].ancestors;
                let claim = entry.claims.lender(key, ancestors);
                assert_eq!(lender, claim.map(|claim| claim.request));
                places.insert((ticket.id, key));
            }
            let is_listed = self.touched.contains(key) || self.changed.contains(key);
            let is_waited_for = entry.queue.as_ref().is_some_and(|queue| !queue.is_empty());
            let is_only_claimed = entry.queue.is_none() && !entry.claims.is_empty();
            assert!(is_waited_for || is_listed || is_only_claimed, "a leak");
        }
        let members = self.members.iter();
        let memberships = members.flat_map(|(id, it)| it.queues.iter().map(|key| (*id, key)));
        assert_eq!(places, memberships.collect());
        let queues = self.entries.iter().filter_map(|(key, it)| Some((key, it.queue.as_ref()?)));
        self.retries.check(queues.clone().map(|(key, queue)| (key, &queue.retry)));
        self.idle.check(queues.map(|(key, queue)| (key, &queue.idle)));
        uses
    }

    pub(in crate::engine) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.members.is_empty() && self.ready.is_empty()
    }
}
