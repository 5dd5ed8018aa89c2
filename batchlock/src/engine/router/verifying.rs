//! A last renewal, for a hold that must learn of any loss and whose end may send no release.
//!
//! Renewals are not ordered with releases. So the hold keeps its claims until the answer, or another
//! user's release could come first, and pass for a loss.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Engine;
use super::purpose::Purpose;
use crate::ErrorKind;
use crate::engine::answer::Outcome;
use crate::engine::dispatch::{Failure, Patience};
use crate::engine::output::Output;
use crate::engine::request::RequestId;
use crate::input::keys::Key;
use crate::store::Token;

#[derive(Clone, Copy)]
pub(super) struct Verification {
    /// Names the result.
    id: RequestId,
    hold: RequestId,
    since: Instant,
}

impl Engine {
    /// A key that is gone shows as the hold's loss, before the result. The hold may have ended.
    pub(crate) fn verify(&mut self, id: RequestId, hold: RequestId) {
        self.send_verification(Verification { id, hold, since: self.now });
        self.settle();
    }

    /// Dispatch resends no renewal, so this does, for as long as it would a release.
    pub(super) fn finish_verification(
        &mut self,
        it: Verification,
        result: Result<Outcome, Failure>,
    ) {
        let has_time = self.now < it.since + self.dispatch.response_timeout();
        match result.map_err(|failure| failure.error) {
            Err(error) if error.kind() == ErrorKind::Unavailable && has_time => {
                self.send_verification(it);
            }
            result => {
                self.outputs.push_back((it.id, Output::AdminDone(result.map(|_| Vec::new()))))
            }
        }
    }

    fn send_verification(&mut self, it: Verification) {
        let (keys, now) = (self.holds.valid_keys(it.hold), self.now);
        let mut leases = BTreeMap::<Token, Vec<Key>>::new();
        if keys.iter().any(|key| self.table.may_outlast(it.hold, key)) {
            for key in keys.iter() {
                leases.entry(self.table.lease_of(it.hold, key)).or_default().push(key.clone());
            }
        }
        let renewals =
            leases.into_iter().map(|(token, keys)| self.leases.renewal(token, keys.into(), now));
        self.dispatch.submit(Purpose::Verification(it), renewals, Patience::Since(it.since), now);
    }
}
