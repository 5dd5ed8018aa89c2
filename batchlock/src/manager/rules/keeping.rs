//! The rules for `keep`: keys stay leased between requests, with the locker itself as one more user
//! of their lease.

use super::purpose::Purpose;
use super::state::Manager;
use crate::manager::lock_table::DroppedClaims;
use crate::manager::request::LockRequest;
use crate::protocol::{Keys, RequestId};
use crate::replication::{Fences, Receipt};

impl Manager {
    /// The fences for a new hold. One that keeps its keys gets the lowest that its grant owns,
    /// which leaves the rest for the requests that follow it.
    pub(super) fn first_fences(&self, request: &LockRequest, receipt: Receipt) -> Fences {
        match self.will_keep(request) {
            true => receipt.lowest_fences(&request.keys),
            false => receipt.fences(&request.keys),
        }
    }

    /// Keeps the keys that the store has just granted, if the request asks for that. The time
    /// counts from when the attempt was sent, so a slow reply does not add to it.
    pub(super) fn start_keeping(&mut self, id: RequestId, request: &LockRequest, receipt: Receipt) {
        let Some(sent) = self.will_keep(request).then(|| receipt.sent()).flatten() else { return };
        let (last_fences, until) = (receipt.fences(&request.keys), sent + request.options.keep);
        for (token, count) in self.table.keep(id, request, &last_fences, until) {
            self.leases.join(token, RequestId::LOCKER, count);
        }
    }

    /// Stops keeping those of a request's keys that it cannot use as they are.
    pub(super) fn release_unsuitable_keys(&mut self, request: &LockRequest) {
        if let Some(keys) = self.table.kept_in_vain(request) {
            self.stop_keeping(&keys);
        }
    }

    /// Each of `keys` that is kept is released now, or else when its last claim ends.
    pub(super) fn stop_keeping(&mut self, keys: &Keys) {
        for DroppedClaims { token, count, unused } in self.table.stop_keeping(keys) {
            let (label, length) = self.leases.terms(token);
            if let Some(release) = self.leases.leave(token, RequestId::LOCKER, count, unused) {
                self.send_releases(Purpose::IdleRelease(label), [release], length);
            }
        }
    }

    fn will_keep(&self, request: &LockRequest) -> bool {
        !request.options.keep.is_zero() && !self.is_closing
    }
}
