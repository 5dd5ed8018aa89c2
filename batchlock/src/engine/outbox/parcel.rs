//! An operation with its delivery details, and the call that carries it.

use std::time::Instant;

use crate::engine::Id;
use crate::input::keys::Key;
use crate::store::{Call, Op, Slot, Stage};

/// Who gets an operation's answer.
#[derive(Clone, Copy)]
pub(in crate::engine) enum Sender {
    Waiter(Id),
    Hold(Id),
    Receipt(u64),
}

pub(in crate::engine) struct Parcel {
    pub(super) op: Op,
    pub(super) tag: Tag,
}

#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub(super) sender: Sender,
    pub(super) slot: Option<Slot>,
    /// By then its sender has stopped waiting for it.
    pub(super) give_up_at: Instant,
    pub(super) not_before: Option<Instant>,
    pub(super) failures: u32,
    pub(super) may_have_run: bool,
    pub(super) packing: Packing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Packing {
    Shared,
    Alone,
    /// Alone, and without helper keys.
    Bare,
}

/// Only operations of one lane share a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Locks,
    Renewals,
    Errands,
}

/// A call on its way to the store and back.
pub(crate) struct Flight {
    pub(crate) call: Call,
    pub(in crate::engine) sent: Instant,
    pub(super) tags: Vec<Tag>,
    pub(super) lane: Lane,
    pub(super) key_count: usize,
}

impl Parcel {
    pub(in crate::engine) fn new(op: Op, sender: Sender, give_up_at: Instant) -> Self {
        let tag = Tag {
            sender,
            slot: None,
            give_up_at,
            not_before: None,
            failures: 0,
            may_have_run: false,
            packing: Packing::Shared,
        };
        Self { op, tag }
    }

    pub(super) fn lane(&self) -> Lane {
        match self.op.action.stage() {
            Stage::Release | Stage::Stand | Stage::Acquire => Lane::Locks,
            Stage::Renew => Lane::Renewals,
            Stage::Errand => Lane::Errands,
        }
    }

    /// The keys for which it must keep its turn.
    pub(super) fn ordered_keys(&self) -> &[Key] {
        if self.lane() == Lane::Renewals { &[] } else { &self.op.keys }
    }

    pub(super) fn part(&self, keys: Vec<Key>, tag: Tag) -> Self {
        Self { op: Op { keys: keys.into(), action: self.op.action.clone() }, tag }
    }
}

impl Flight {
    pub(super) fn accepts(&self, parcel: &Parcel) -> bool {
        self.lane == parcel.lane()
            && self
                .tags
                .iter()
                .take(1)
                .chain([&parcel.tag])
                .all(|tag| tag.packing == Packing::Shared)
    }

    pub(super) fn add(&mut self, Parcel { op, tag }: Parcel) {
        self.call.helpers |= op.action.uses_helpers() && tag.packing != Packing::Bare;
        self.key_count += op.keys.len();
        let position =
            self.call.ops.partition_point(|earlier| earlier.action.stage() <= op.action.stage());
        self.call.ops.insert(position, op);
        self.tags.insert(position, tag);
    }
}
