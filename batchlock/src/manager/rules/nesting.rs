//! The rules for a *nested* request, which is made inside a body that already holds keys.
//!
//! It borrows the keys that its ancestors hold, which the lock table arranges. For other keys it
//! has a head start, and it passes the queue if only other waiters hold it back for too long. One
//! of those waiters may need a key that its ancestors hold, so waiting for them could be a
//! deadlock.

use super::state::Manager;
use crate::manager::request::LockRequest;
use crate::manager::waiter::LocalWaiter;
use crate::protocol::{Error, RequestId};

impl Manager {
    /// The error for a new request that needs a key which an enclosing body holds but cannot lend.
    pub(super) fn why_not_lend(&self, request: &LockRequest) -> Option<Error> {
        self.reentry(request).or_else(|| self.table.misuse(request))
    }

    /// The error for a waiter that would have borrowed a key from a hold which is lost.
    pub(super) fn inherited_loss(&self, waiter: &LocalWaiter) -> Option<Error> {
        self.holds.lost_ancestor(&waiter.request)
    }

    /// These waiters have been held back for too long, so they pass their queues.
    pub(super) fn let_all_pass(&mut self, held_back: Vec<RequestId>) {
        for id in held_back {
            let mut waiter = self.waiters.take(id);
            self.let_pass(&mut waiter);
            self.park_for_recheck(waiter);
        }
    }

    /// Moves a waiter that has a head start in front of the other waiters.
    pub(super) fn let_pass(&mut self, waiter: &mut LocalWaiter) {
        if let Some(old) = waiter.pass() {
            self.table.reorder(old, &waiter.applicant(self.now));
        }
    }

    /// The error for a request that needs a key from a body which it blocks, and which cannot lend
    /// it.
    fn reentry(&self, request: &LockRequest) -> Option<Error> {
        let (key, hold) = self.table.sealed_key(request)?;
        let more = "; that body is on this same thread and does not await this call, and blocking code \
                    does not re-enter: await the call, leave the key to the outer one, or try again \
                    after that has returned";
        Some(Error::busy(key, self.holder_here(hold, key), more, true))
    }
}
