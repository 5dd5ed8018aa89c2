//! Which queues a waiter should join.
//!
//! A batch normally waits only in the queue of the key that blocked it, so that others can use its
//! other keys meanwhile. A wide batch could starve that way. So one that keeps being blocked by
//! different keys joins all its queues for a while, where no younger request can pass it.

use std::time::Instant;

use crate::protocol::{Key, Keys};

/// A batch joins all its queues after it has moved between them this many times.
pub(super) const MOVES_BEFORE_ALL_QUEUES: u32 = 8;

#[derive(Default)]
pub(crate) struct Queueing {
    /// The key that last blocked the waiter.
    blocked_by: Option<Key>,
    moves: u32,
    all_queues_until: Option<Instant>,
}

impl Queueing {
    pub(crate) fn blocked_by(&self) -> Option<&Key> {
        self.blocked_by.as_ref()
    }

    /// The sorted `batch`, starting from the key that last blocked it. So the waiter does not move
    /// without need, and a large batch does not look again at every key that has been freed.
    pub(crate) fn in_checking_order<'a>(
        &self,
        batch: &'a [Key],
    ) -> impl Iterator<Item = &'a Key> + use<'a> {
        let start =
            self.blocked_by.as_ref().map_or(0, |last| batch.partition_point(|key| key < last));
        batch[start..].iter().chain(&batch[..start])
    }

    /// Records that `key` blocks the waiter, and returns the keys in whose queues it should wait.
    /// If it joins all the queues of its `batch` now, it will stay there until `stay_until`.
    pub(crate) fn note_blocked(&mut self, key: &Key, batch: &Keys, stay_until: Instant) -> Keys {
        if self.blocked_by.replace(key.clone()).is_some_and(|left| left != *key) {
            self.moves += 1;
        }
        if self.moves < MOVES_BEFORE_ALL_QUEUES {
            return [key.clone()].into();
        }
        self.all_queues_until.get_or_insert(stay_until);
        batch.clone()
    }

    /// When the waiter must leave all its queues, if it is in them.
    pub(crate) fn all_queues_until(&self) -> Option<Instant> {
        self.all_queues_until
    }

    /// Returns whether the waiter must now leave all its queues. That breaks cycles through holders
    /// that the manager cannot see, such as one that awaits a spawned task.
    pub(crate) fn step_back_if_due(&mut self, now: Instant) -> bool {
        let is_due = self.all_queues_until.take_if(|until| *until <= now).is_some();
        if is_due {
            self.moves = 0;
        }
        is_due
    }
}
