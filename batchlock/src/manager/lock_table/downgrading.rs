//! Turns the readers that have borrowed an exclusive key into the readers of a share.

use super::claiming::CLAIMED;
use super::table::LockTable;
use crate::protocol::{Key, Mode, RequestId, Token};

impl LockTable {
    /// Whether the store has the key exclusively, and yet only readers use it. The oldest claim shows that,
    /// because a reader lends only to readers.
    pub(crate) fn is_only_read(&self, key: &Key) -> bool {
        let oldest = self.entries.get(key).and_then(|entry| entry.claims.live().next());
        oldest.is_some_and(|claim| (claim.stored, claim.mode) == (Mode::Exclusive, Mode::Shared))
    }

    /// Moves the claims on a key that [is only read](Self::is_only_read) to the share `token`. Returns their
    /// old token and their requests.
    pub(crate) fn downgrade(&mut self, key: &Key, token: Token) -> (Token, Vec<RequestId>) {
        let entry = self.entries.get_mut(key).expect(CLAIMED);
        let old = entry.claims.live().next().expect(CLAIMED).token;
        let readers = entry.claims.change_all(old, |claim| {
            (claim.token, claim.stored, claim.has_writers_fence) = (token, Mode::Shared, true);
        });
        if entry.queue.is_some() {
            self.lift_refusal(key, false);
        }
        (old, readers.iter().map(|claim| claim.request).collect())
    }

    /// Gives the readers of a downgraded key its new fence. Returns those that have been granted.
    pub(crate) fn set_fence(&mut self, key: &Key, token: Token, fence: u64) -> Vec<RequestId> {
        let Some(entry) = self.entries.get_mut(key) else { return Vec::new() };
        let readers = entry.claims.change_all(token, |claim| {
            (claim.fence, claim.has_writers_fence) = (fence, false);
        });
        readers.iter().filter(|claim| claim.is_granted).map(|claim| claim.request).collect()
    }
}
