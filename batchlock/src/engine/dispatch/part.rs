//! An operation on its way, and the call that carries it.

use std::time::Instant;

use crate::input::keys::Key;
use crate::store::{Call, CallKind, Op, Route, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::engine) struct PendingId(pub(super) u64);

/// What travels of a pending operation: one of its `Op`s, or the keys of it that are in one slot.
pub(super) struct Part {
    pub(super) op: Op,
    pub(super) tag: Tag,
}

#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub(super) pending: PendingId,
    pub(super) slot: Option<Slot>,
    pub(super) packing: Packing,
    pub(super) not_before: Option<Instant>,
    pub(super) resend_until: Option<Instant>,
    pub(super) failures: u32,
    pub(super) may_have_run: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Shared,
    Alone,
    /// Alone, and without helper keys.
    Bare,
}

/// A call on its way to the store and back.
pub(crate) struct SentCall {
    call: Call,
    route: Route,
    sent_at: Instant,
    /// One for each operation, in the order of running.
    tags: Vec<Tag>,
    key_count: usize,
}

impl Part {
    pub(super) fn new(op: Op, pending: PendingId, resend_until: Option<Instant>) -> Self {
        let tag = Tag {
            pending,
            slot: None,
            packing: Packing::Shared,
            not_before: None,
            resend_until,
            failures: 0,
            may_have_run: false,
        };
        Self { op, tag }
    }

    pub(super) fn kind(&self) -> CallKind {
        CallKind::of(&self.op.action)
    }

    /// The keys for which it must keep its turn. Renewals are right in any order, and must not wait.
    pub(super) fn ordered_keys(&self) -> &[Key] {
        if self.kind() == CallKind::Renew { &[] } else { &self.op.keys }
    }

    pub(super) fn with_keys(&self, keys: Vec<Key>, tag: Tag) -> Self {
        Self { op: Op { keys: keys.into(), action: self.op.action.clone() }, tag }
    }
}

impl SentCall {
    pub(crate) fn call(&self) -> &Call {
        &self.call
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    pub(in crate::engine) fn sent_at(&self) -> Instant {
        self.sent_at
    }

    pub(super) fn new(kind: CallKind, slot: Option<Slot>, sent_at: Instant) -> Self {
        let route = Route { slot, has_helpers: false };
        Self { call: Call::empty(kind), route, sent_at, tags: Vec::new(), key_count: 0 }
    }

    pub(super) fn key_count(&self) -> usize {
        self.key_count
    }

    pub(super) fn accepts(&self, part: &Part) -> bool {
        let mut tags = self.tags.iter().take(1).chain([&part.tag]);
        self.call.kind() == part.kind() && tags.all(|tag| tag.packing == Packing::Shared)
    }

    pub(super) fn add(&mut self, Part { op, tag }: Part) {
        self.route.has_helpers |= op.action.uses_helpers() && tag.packing != Packing::Bare;
        self.key_count += op.keys.len();
        self.tags.insert(self.call.add(op), tag);
    }

    pub(super) fn into_parts(self) -> impl Iterator<Item = Part> {
        self.call.into_ops().zip(self.tags).map(|(op, tag)| Part { op, tag })
    }
}
