//! When an exclusive hold ends while only readers borrow its key, the key becomes shared.
//!
//! The readers move to a new lease at once, and the store follows in one step, in the place of a release.
//! So other readers can join without waiting for the answer, and no writer can get in between.

use super::state::Manager;
use crate::manager::output::Output;
use crate::protocol::{Generation, Key, Keys, Op, Token, keys};

impl Manager {
    /// Downgrades those of `keys` that only readers still use. Returns the operations for the store.
    pub(super) fn downgrade(&mut self, keys: &Keys) -> Vec<Op> {
        let keys = keys::filter(keys, |key| self.table.is_only_read(key));
        self.stop_keeping(&keys);
        keys.iter().map(|key| self.downgrade_key(key)).collect()
    }

    /// The store has answered a downgrade, whose readers may have ended meanwhile.
    pub(super) fn finish_downgrade(
        &mut self,
        (key, token): (&Key, Token),
        fence: Option<u64>,
        confirmed_in: Option<Generation>,
    ) {
        let Some(event) = self.leases.finish_downgrade(token, fence, confirmed_in, self.now) else {
            return;
        };
        self.tend_lease(event);
        let Some(fence) = fence else { return };
        for id in self.table.set_fence(key, token, fence) {
            self.output(id, Output::Refenced { key: key.clone(), fence });
        }
    }

    fn downgrade_key(&mut self, key: &Key) -> Op {
        let token = self.leases.new_token(0);
        let (old, readers) = self.table.downgrade(key, token);
        let holding = Vec::from_iter(readers.iter().copied().filter(|id| self.holds.contains(*id)));
        let label = holding
            .first()
            .map_or_else(|| self.leases.terms(old).0, |id| self.holds.label(*id).clone());
        let owner = self.store.identity().owner(old).into();
        let op = self.leases.downgrade((old, owner), key, (token, label), &readers, self.now);
        holding.into_iter().for_each(|id| self.holds.add_lease(id, token, &self.leases));
        op
    }
}
