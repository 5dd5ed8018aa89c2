//! *Direct* calls carry the operations of the manager's fast path. They go to a lone, healthy server,
//! and name no key that any other operation does. So they need no vote, no timer each and no place in
//! the order, for as long as they simply succeed.
//!
//! **Invariant.** A direct call ends in one of two ways. Either every operation in it succeeds, or the
//! call is *adopted*: its operations become pending ones, exactly as if they had been sent as such.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::attempt::NewLease;
use super::copies::Copies;
use super::pending::ResendPolicy;
use super::vote::Rule;
use crate::protocol::{Generation, Keys, LeaseFences, Mode, Op, Provenance, Reply, StoreId, Token};
use crate::transport::{Fragment, PendingId, SentCall, Tag};

pub(super) struct DirectCalls<P> {
    /// The calls that go out at the next poll.
    unsent: Vec<SentCall>,
    /// The unanswered calls that are still direct. A call is named by its first operation.
    calls: BTreeMap<PendingId, DirectCall<P>>,
    /// The tags that each adopted call's fragments have got, until the call comes back.
    adopted: BTreeMap<PendingId, Vec<Tag>>,
}

struct DirectCall<P> {
    /// In the order of running.
    ops: Vec<DirectOp<P>>,
    /// The earliest time from which one of its operations counts its timeout.
    since: Instant,
}

/// What is needed to make an operation a pending one.
pub(super) struct DirectOp<P> {
    pub(super) id: PendingId,
    pub(super) purpose: P,
    pub(super) keys: Keys,
    pub(super) policy: ResendPolicy,
    pub(super) rule: Rule,
}

/// Names an operation that was sent in a direct call.
#[derive(Clone, Copy)]
pub(crate) struct DirectId(pub(super) PendingId);

/// What the store said to a direct call in which everything succeeded.
#[derive(Clone, Copy)]
pub(crate) struct DirectAnswer {
    pub(crate) sent: Instant,
    pub(crate) fence: u64,
    acquired_ms: u64,
    generation: Generation,
}

impl<P> Default for DirectCalls<P> {
    fn default() -> Self {
        Self { unsent: Vec::new(), calls: BTreeMap::new(), adopted: BTreeMap::new() }
    }
}

impl<P> DirectCalls<P> {
    /// Adds an operation to the latest unsent call, or to a new one if that is full.
    pub(super) fn add(&mut self, op: Op, direct: DirectOp<P>, now: Instant) {
        let (fragment, since) =
            (Fragment::new(op, direct.id), direct.policy.since().unwrap_or(now));
        if !self.unsent.last().is_some_and(|call| call.has_room_for(&fragment)) {
            self.unsent
                .push(SentCall::new(&fragment, StoreId::default(), now).into_direct(direct.id));
            self.calls.insert(direct.id, DirectCall { ops: Vec::new(), since });
        }
        if let (Some(sent), Some(mut call)) = (self.unsent.last_mut(), self.calls.last_entry()) {
            let call = call.get_mut();
            call.ops.insert(sent.add(fragment), direct);
            call.since = call.since.min(since);
        }
    }

    pub(super) fn take_unsent(&mut self) -> Vec<SentCall> {
        std::mem::take(&mut self.unsent)
    }

    /// Adopts the call that has the operation `id`, unless it has been adopted or answered. Returns its
    /// operations, each of which gets a `tag`.
    pub(super) fn adopt(
        &mut self,
        id: PendingId,
        tag: impl FnMut(&DirectOp<P>) -> Tag,
    ) -> Vec<DirectOp<P>> {
        let latest = self.calls.range(..=id).next_back();
        let Some((&first, _)) = latest.filter(|(_, call)| call.ops.iter().any(|op| op.id == id))
        else {
            return Vec::new();
        };
        let ops = self.finish(first).unwrap_or_default();
        self.adopted.insert(first, ops.iter().map(tag).collect());
        ops
    }

    /// Takes back a call's operations, unless it has been adopted.
    pub(super) fn finish(&mut self, first: PendingId) -> Option<Vec<DirectOp<P>>> {
        Some(self.calls.remove(&first)?.ops)
    }

    pub(super) fn take_tags(&mut self, first: PendingId) -> Vec<Tag> {
        self.adopted.remove(&first).expect("a call comes back once")
    }

    /// The oldest call that is still direct, and the time from which its timeout counts.
    pub(super) fn oldest(&self) -> Option<(PendingId, Instant)> {
        self.calls.first_key_value().map(|(first, call)| (*first, call.since))
    }
}

impl DirectAnswer {
    pub(super) fn new(sent: Instant, reply: &Reply) -> Self {
        let generation = reply.incarnation.map(|it| it.generation).unwrap_or_default();
        Self { sent, fence: reply.fence, acquired_ms: reply.clock.unwrap_or(0) / 1000, generation }
    }

    /// The lease that an acquire with this answer has taken.
    pub(crate) fn lease(self, token: Token, keys: Keys, ttl: Duration) -> NewLease {
        let Self { sent, fence, acquired_ms, generation } = self;
        let (mode, fences, copies) = (Mode::Exclusive, LeaseFences::Same(fence), Copies::default());
        NewLease {
            token,
            keys,
            mode,
            weight: 1,
            sent,
            ttl,
            acquired_ms,
            fences,
            generation,
            copies,
        }
    }

    pub(crate) fn provenance(self) -> Provenance {
        Provenance { confirmed_in: self.generation, fences: LeaseFences::Same(self.fence) }
    }
}
