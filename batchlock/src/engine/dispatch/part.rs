//! An operation on its way, and the call that carries it.

use std::time::Instant;

use crate::engine::slots::Slots;
use crate::input::keys::Keys;
use crate::store::{Action, Call, CallKind, Member, Op, Route, ServerId, Slot};

/// Besides its keys.
const ARGUMENTS_PER_OP: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::engine) struct PendingId(pub(super) u64);

/// Names a part's place in the order on its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TurnId(pub(super) u64);

/// What travels to one member of a pending operation: one of its `Op`s, or the keys of it that are
/// in one slot.
pub(super) struct Part {
    pub(super) op: Op,
    pub(super) tag: Tag,
}

#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub(super) pending: PendingId,
    /// Upkeep has none.
    pub(super) turn: Option<TurnId>,
    pub(super) member: Member,
    pub(super) slot: Option<Slot>,
    pub(super) server: ServerId,
    pub(super) packing: Packing,
    /// Until then it is sent even if nobody waits for it any more.
    pub(super) persists_until: Option<Instant>,
    /// It can wait while its member lags, and be passed by what cannot.
    pub(super) may_be_deferred: bool,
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
    server: ServerId,
    sent_at: Instant,
    /// One for each operation, in the order of running.
    tags: Vec<Tag>,
    key_count: usize,
}

impl Part {
    pub(super) fn new(op: Op, pending: PendingId) -> Self {
        let tag = Tag {
            pending,
            turn: None,
            member: Member::default(),
            slot: None,
            server: ServerId::default(),
            packing: Packing::Shared,
            persists_until: None,
            may_be_deferred: false,
            may_have_run: false,
        };
        Self { op, tag }
    }

    pub(super) fn kind(&self) -> CallKind {
        CallKind::of(&self.op.action)
    }

    /// The most arguments that it adds to a script's command.
    pub(super) fn argument_count(&self) -> usize {
        self.op.keys.len() + ARGUMENTS_PER_OP
    }

    pub(super) fn is_row(&self) -> bool {
        matches!(self.op.action, Action::SetRow(_))
    }

    pub(super) fn takes_shares(&self) -> bool {
        matches!(&self.op.action, Action::Acquire(acquire) if acquire.take.has_shares())
    }

    pub(super) fn with_keys(&self, keys: Keys, tag: Tag) -> Self {
        Self { op: Op { keys, action: self.op.action.clone() }, tag }
    }

    /// Whether it is in one slot, as far as that matters, and bound for that slot's owner.
    pub(super) fn is_routed(&self, slots: &Slots) -> bool {
        let Tag { slot, server, .. } = self.tag;
        slot.is_some() == slots.is_split() && server == slots.owner(slot)
    }

    /// Lowest slot first.
    pub(super) fn by_slot(&self, slots: &Slots) -> Vec<Self> {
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

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    pub(in crate::engine) fn sent_at(&self) -> Instant {
        self.sent_at
    }

    /// An empty call that can take `part`.
    pub(super) fn new(part: &Part, sent_at: Instant) -> Self {
        let (call, Tag { member, slot, server, .. }) = (Call::empty(part.kind()), part.tag);
        let route = Route { member, slot, has_helpers: false };
        Self { call, route, server, sent_at, tags: Vec::new(), key_count: 0 }
    }

    pub(in crate::engine) fn server(&self) -> ServerId {
        self.server
    }

    pub(super) fn key_count(&self) -> usize {
        self.key_count
    }

    pub(super) fn argument_count(&self) -> usize {
        self.key_count + ARGUMENTS_PER_OP * self.tags.len()
    }

    pub(super) fn tags(&self) -> &[Tag] {
        &self.tags
    }

    pub(super) fn accepts(&self, part: &Part) -> bool {
        let mut tags = self.tags.iter().take(1).chain([&part.tag]);
        (self.call.kind(), self.route.slot, self.server)
            == (part.kind(), part.tag.slot, part.tag.server)
            && tags.all(|tag| tag.packing == Packing::Shared)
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
