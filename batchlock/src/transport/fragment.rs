//! The pieces in which an operation travels, and the calls that carry them.

use std::time::Instant;

use super::slots::Slots;
use crate::protocol::{Action, Call, CallKind, Keys, Op, Route, ServerId, Slot, StoreId};

/// The most keys in a call, which keeps the store's pauses short. A single batch may still be
/// larger.
pub(crate) const KEYS_PER_CALL: usize = 1000;
/// Calls that lock are smaller, because callers wait for them. While the store runs one, the
/// callers that the previous one answered can get on.
pub(crate) const KEYS_PER_LOCK_CALL: usize = 320;
/// ElastiCache Serverless allows 3,999 arguments in a command, and a call has up to 11 of its own.
/// A single batch may still be larger.
pub(crate) const ARGUMENTS_PER_CALL: usize = 3900;
/// The most arguments that an operation adds to a command, besides its keys.
const ARGUMENTS_PER_OP: usize = 3;

/// Names an operation that has no result yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PendingId(pub(crate) u64);

/// Names a fragment's place in the order of the operations on its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OrderId(pub(crate) u64);

/// The part of an operation that goes to one store in one call: a whole [`Op`], or those of its
/// keys that are in one slot.
pub(crate) struct Fragment {
    pub(crate) op: Op,
    pub(crate) tag: Tag,
}

/// What the transport knows about a fragment.
#[derive(Clone, Copy)]
pub(crate) struct Tag {
    pub(crate) pending: PendingId,
    /// Its place in the order. Upkeep needs no order, and has none.
    pub(crate) node: Option<OrderId>,
    pub(crate) slot: Option<Slot>,
    pub(crate) server: ServerId,
    pub(crate) packing: Packing,
    /// Until this time it is sent even if nobody waits for its result any more.
    pub(crate) persists_until: Option<Instant>,
    pub(crate) may_have_run: bool,
}

/// Whether a fragment may travel in a call with others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packing {
    WithOthers,
    Alone,
    /// It travels alone, and without the helper keys.
    Bare,
}

/// A call on its way to the store and back.
pub(crate) struct SentCall {
    call: Call,
    store: StoreId,
    route: Route,
    server: ServerId,
    sent_at: Instant,
    /// One tag for each operation, in the order of running.
    tags: Vec<Tag>,
    key_count: usize,
    /// Set for a direct call, to the id of its first operation.
    direct: Option<PendingId>,
}

impl Tag {
    pub(crate) fn new(pending: PendingId) -> Self {
        let (node, slot, server, persists_until) = Default::default();
        let packing = Packing::WithOthers;
        Self { pending, node, slot, server, packing, persists_until, may_have_run: false }
    }
}

impl Fragment {
    pub(crate) fn new(op: Op, pending: PendingId) -> Self {
        Self { op, tag: Tag::new(pending) }
    }

    pub(crate) fn kind(&self) -> CallKind {
        CallKind::of(&self.op.action)
    }

    /// The most arguments that it adds to the store's command.
    pub(crate) fn argument_count(&self) -> usize {
        self.op.keys.len() + ARGUMENTS_PER_OP
    }

    pub(crate) fn is_row(&self) -> bool {
        matches!(self.op.action, Action::SetRow(_))
    }

    pub(crate) fn with_keys(&self, keys: Keys, tag: Tag) -> Self {
        Self { op: Op { keys, action: self.op.action.clone() }, tag }
    }

    /// Whether it is addressed as `slots` requires: to one slot if slots matter, and to that slot's
    /// current owner.
    pub(crate) fn is_routed(&self, slots: &Slots) -> bool {
        let Tag { slot, server, .. } = self.tag;
        slot.is_some() == slots.is_split() && server == slots.owner(slot)
    }

    /// Splits it by slot, lowest slot first.
    pub(crate) fn by_slot(&self, slots: &Slots) -> Vec<Self> {
        let routed = |(slot, keys)| {
            self.with_keys(keys, Tag { slot, server: slots.owner(slot), ..self.tag })
        };
        slots.by_slot(&self.op.keys).into_iter().map(routed).collect()
    }
}

impl SentCall {
    pub(crate) fn call(&self) -> &Call {
        &self.call
    }

    pub(crate) fn store(&self) -> StoreId {
        self.store
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    pub(crate) fn sent_at(&self) -> Instant {
        self.sent_at
    }

    /// An empty call that can take `fragment`.
    pub(crate) fn new(fragment: &Fragment, store: StoreId, sent_at: Instant) -> Self {
        let (call, Tag { slot, server, .. }) = (Call::empty(fragment.kind()), fragment.tag);
        let route = Route { slot, has_helpers: false, allows_bids: false };
        Self { call, store, route, server, sent_at, tags: Vec::new(), key_count: 0, direct: None }
    }

    pub(crate) fn into_direct(self, first: PendingId) -> Self {
        Self { direct: Some(first), ..self }
    }

    pub(crate) fn direct(&self) -> Option<PendingId> {
        self.direct
    }

    /// Gives a direct call the tags that its fragments got when it was adopted.
    pub(crate) fn set_tags(&mut self, tags: Vec<Tag>) {
        self.tags = tags;
    }

    pub(crate) fn server(&self) -> ServerId {
        self.server
    }

    pub(crate) fn key_count(&self) -> usize {
        self.key_count
    }

    pub(crate) fn argument_count(&self) -> usize {
        self.key_count + ARGUMENTS_PER_OP * self.tags.len()
    }

    pub(crate) fn tags(&self) -> &[Tag] {
        &self.tags
    }

    pub(crate) fn accepts(&self, fragment: &Fragment) -> bool {
        let mut tags = self.tags.iter().take(1).chain([&fragment.tag]);
        (self.call.kind(), self.route.slot, self.server)
            == (fragment.kind(), fragment.tag.slot, fragment.tag.server)
            && tags.all(|tag| tag.packing == Packing::WithOthers)
    }

    /// Whether the call accepts the fragment, and would not be too large with it.
    pub(crate) fn has_room_for(&self, fragment: &Fragment) -> bool {
        let most =
            if fragment.kind() == CallKind::Lock { KEYS_PER_LOCK_CALL } else { KEYS_PER_CALL };
        self.accepts(fragment)
            && self.key_count + fragment.op.keys.len() <= most
            && self.argument_count() + fragment.argument_count() <= ARGUMENTS_PER_CALL
    }

    /// Returns the fragment's position in the order of running.
    pub(crate) fn add(&mut self, Fragment { op, tag }: Fragment) -> usize {
        self.route.has_helpers |= op.action.uses_helpers() && tag.packing != Packing::Bare;
        self.key_count += op.keys.len();
        let position = self.call.add(op);
        self.tags.insert(position, tag);
        position
    }

    pub(crate) fn into_fragments(self) -> impl Iterator<Item = Fragment> {
        self.call.into_ops().zip(self.tags).map(|(op, tag)| Fragment { op, tag })
    }
}
