//! What the manager's fast path needs: [direct calls](crate::replication::direct), and a way to make
//! them ordinary ones.

use std::time::Instant;

use super::{ReplicatedStore, Task};
use crate::protocol::{Acquire, Key, Op};
use crate::replication::attempt::{Attempt, Terms};
use crate::replication::direct::DirectId;
use crate::replication::pending::ResendPolicy;

impl<P> ReplicatedStore<P> {
    /// Whether operations are likely to be able to go in direct calls.
    pub(crate) fn takes_direct_calls(&self) -> bool {
        self.decides_in_one_call() && self.has_room()
    }

    /// Fixes the order of what has been submitted so far. Returns whether any of it is about to leave.
    pub(crate) fn fix_order(&mut self, now: Instant) -> bool {
        self.dispatch.fix_order(now);
        self.dispatch.has_calls()
    }

    /// Whether an operation on `keys` can go in a direct call now. The order must have been fixed.
    pub(crate) fn may_send_direct(&self, keys: &[Key]) -> bool {
        self.decides_in_one_call() && self.dispatch.may_send_direct(keys)
    }

    /// Sends an acquire or a release in a direct call. If that is adopted, it has an ordinary result.
    pub(crate) fn send_direct(
        &mut self,
        purpose: P,
        op: Op,
        policy: ResendPolicy,
        now: Instant,
    ) -> DirectId {
        DirectId(self.dispatch.send_direct(Task::Submitted(purpose), op, policy, now))
    }

    /// Makes an operation that was sent in a direct call an ordinary one.
    pub(crate) fn adopt(&mut self, DirectId(pending): DirectId, now: Instant) {
        self.dispatch.adopt(pending, now);
    }

    /// Adopts an acquire, and returns it as an attempt that `began` then.
    pub(crate) fn adopt_attempt(
        &mut self,
        DirectId(pending): DirectId,
        op: &Op<Acquire>,
        (patient_since, began): (Instant, Instant),
        now: Instant,
    ) -> Attempt {
        self.dispatch.adopt(pending, now);
        Attempt { terms: Terms::of(op, began), pending, patient_since, unfenced: None }
    }
}
