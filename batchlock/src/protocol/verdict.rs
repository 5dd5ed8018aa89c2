//! What a store says about each operation. Keys are named by their positions in the operation.

use std::time::Duration;

use super::error::Error;
use super::holder::Holder;
use super::identity::Process;
use super::mode::Usage;
use super::priority::Priority;

#[derive(Clone, Debug)]
#[cfg_attr(test, derive(PartialEq))]
pub(crate) enum Verdict {
    Done,
    /// These keys did not have the token or the holder that the operation expected.
    Missing(Vec<usize>),
    /// The keys that [`Take::Any`](super::op::Take::Any) took.
    Picked(Vec<usize>),
    /// An acquire or a `TrySet` found a key busy, and took nothing.
    Refused {
        index: usize,
        /// If the key has several holders, the one that expires first. For a rate, it is the
        /// first whose return leaves room.
        holder: Option<Box<Holder>>,
        /// If this usage leaves room, the cause was an earlier waiter in the key's queue.
        usage: Usage,
        /// The same acquire has run before, and took some keys. The store does not free them,
        /// because this run may be a late duplicate and the keys in use. The locker rolls them
        /// back.
        owns_some: bool,
        /// No other locker is ahead in the key's queue.
        is_first: bool,
        /// The acquire has posted this locker's row. One that enqueues does, unless an earlier acquire
        /// in the same call has posted a row that is ahead of it.
        has_row: bool,
        /// The acquire stays open as a bid.
        has_bid: bool,
    },
    /// A row that was to be posted unless its key was taken has been posted.
    Posted,
    /// An acquire met a grace, which the error describes. If it `has_run` all the same, it may have
    /// taken keys.
    Paused {
        error: Error,
        has_run: bool,
    },
    /// The ticket is from an earlier incarnation. The acquire took its keys, which must be freed.
    Revoked,
    /// The holders of each inspected key.
    Found(Vec<Vec<Holder>>),
    /// A key's queue, from its head.
    Queued(Vec<QueueEntry>),
    /// The answer to a heartbeat.
    Observed {
        /// The previous heartbeat had not expired, so none of this locker's rows was dropped.
        was_alive: bool,
        /// One for each key that is free, and for each timed key that has a TTL.
        observations: Vec<Observation>,
    },
}

/// What a heartbeat saw of one key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Observation {
    pub(crate) index: usize,
    pub(crate) usage: Usage,
    /// The time until an expiry may make room, or `None` if the key has room now.
    pub(crate) ttl: Option<Duration>,
    /// The key has room or soon may, and no other locker is at the head of its queue.
    pub(crate) is_next: bool,
}

/// One locker's first waiter for a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct QueueEntry {
    pub(crate) priority: Priority,
    pub(crate) waited: Duration,
    /// It is known once the locker has sent a heartbeat.
    pub(crate) process: Option<Process>,
}

impl Verdict {
    /// `Done` if no key is missing.
    pub(crate) fn missing(positions: Vec<usize>) -> Self {
        if positions.is_empty() { Self::Done } else { Self::Missing(positions) }
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self, Self::Done)
    }
}

impl QueueEntry {
    /// `now` is the store's time since 1970.
    pub(crate) fn new(priority: Priority, now: Duration, process: Option<Process>) -> Self {
        Self { priority, waited: priority.age(now), process }
    }
}
