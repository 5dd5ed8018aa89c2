//! Keys that stay leased between requests. Their lease has one more user meanwhile, the keeper.

use super::Engine;
use super::purpose::Purpose;
use crate::engine::answer::{self, Answer};
use crate::engine::lock_table::Dropped;
use crate::engine::request::{Request, RequestId};
use crate::input::keys::Keys;

impl Engine {
    /// The time counts from before the grant, so a slow reply does not add to it.
    pub(super) fn start_keeping(&mut self, id: RequestId, request: &Request, granted: &[Answer]) {
        let Some(sent) = granted.iter().map(|answer| answer.sent).min() else { return };
        let last_fences = answer::fences(&request.keys, granted, |answer| answer.fence);
        let until = sent + request.options.keep;
        for (token, count) in self.table.keep(id, request, &last_fences, until) {
            self.leases.join(token, RequestId::KEEPER, count);
        }
    }

    /// Any of `keys` that is kept is released now, or with its last claim.
    pub(super) fn stop_keeping(&mut self, keys: &Keys) {
        for Dropped { token, count, unused } in self.table.stop_keeping(keys) {
            let (label, length) = self.leases.terms(token);
            if let Some(release) = self.leases.leave(token, RequestId::KEEPER, count, unused) {
                self.send_releases(Purpose::KeptRelease(label), [release], length);
            }
        }
    }
}
