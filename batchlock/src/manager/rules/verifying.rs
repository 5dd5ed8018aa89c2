//! A last renewal, for a hold that must learn of any loss even if its end sends no release.
//!
//! Renewals are not ordered with releases. So the hold keeps its claims until the answer comes.
//! Otherwise another user's release could run first, and look like a loss.

use std::collections::BTreeMap;

use super::purpose::{Purpose, Verification};
use super::state::Manager;
use crate::manager::output::Output;
use crate::protocol::{ErrorKind, Key, RequestId, Token};
use crate::replication::{OpResult, ResendPolicy};

impl Manager {
    /// Renews a hold's keys, and outputs `Verified` under `id`. If a key is gone, the hold's loss
    /// is output first. The hold may already have ended.
    pub(crate) fn verify(&mut self, id: RequestId, hold: RequestId) {
        self.send_verification(Verification { id, hold, since: self.now });
        self.settle();
    }

    /// A renewal is never resent by the layers below, so this tries again until the response
    /// timeout.
    pub(super) fn finish_verification(&mut self, verification: Verification, result: OpResult) {
        let has_time = self.now < verification.since + self.store.response_timeout();
        if has_time && result.is_err_and(|failure| failure.error.kind() == ErrorKind::Unavailable) {
            return self.send_verification(verification);
        }
        self.output(verification.id, Output::Verified);
    }

    fn send_verification(&mut self, verification: Verification) {
        let (keys, now) = (self.holds.valid_keys(verification.hold), self.now);
        let mut leases = BTreeMap::<Token, Vec<Key>>::new();
        if keys.iter().any(|key| self.table.may_outlast(verification.hold, key)) {
            for key in keys.iter() {
                leases
                    .entry(self.table.lease_of(verification.hold, key))
                    .or_default()
                    .push(key.clone());
            }
        }
        let renewals =
            leases.into_iter().map(|(token, keys)| self.leases.renewal(token, keys.into(), now));
        self.store.submit(
            Purpose::Verification(verification),
            renewals,
            ResendPolicy::Since(verification.since),
            now,
        );
    }
}
