//! The table's invariant, for tests.

use std::collections::BTreeSet;

use super::LockTable;
use super::entry::Claim;
use crate::engine::request::RequestId;
use crate::input::keys::Key;
use crate::store::Token;

impl LockTable {
    /// Checks the invariant, and returns each granted or borrowed claim as (lease, user, key).
    pub(in crate::engine) fn check(&self) -> BTreeSet<(Token, RequestId, Key)> {
        let (mut uses, mut places) = (BTreeSet::new(), BTreeSet::new());
        for (key, entry) in &self.entries {
            let live = Vec::from_iter(entry.claims.iter().skip_while(|claim| claim.is_lost));
            assert!(live.iter().all(|claim| !claim.is_lost), "a lost claim lies on a live one");
            for pair in live.windows(2) {
                assert!(pair[0].is_granted && pair[0].token == pair[1].token, "claims conflict");
                assert!(pair[0].request < pair[1].request);
            }
            let is_leased = |claim: &&Claim| {
                entry.claims.iter().any(|other| other.is_granted && other.token == claim.token)
                    || claim.fence != 0
            };
            uses.extend(
                entry.claims.iter().filter(is_leased).map(|it| (it.token, it.request, key.clone())),
            );
            for (ticket, lender) in entry.queue.iter().flat_map(|queue| queue.check()) {
                assert_eq!(lender, entry.lender(&self.members[&ticket.id].ancestors));
                places.insert((ticket.id, key));
            }
            let is_listed = self.touched.contains(key) || self.changed.contains(key);
            let is_waited_for = entry.queue.as_ref().is_some_and(|queue| queue.first().is_some());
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
