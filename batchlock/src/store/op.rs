//! The operations that a store runs, and what it says of each.

use std::borrow::Cow;
use std::time::Duration;

use crate::input::keys::{Key, Keys};

pub(crate) type Label = Cow<'static, str>;

/// Names a lease, and marks its keys in the store. A locker never issues one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Token(pub(crate) u64);

/// A waiter's position in any queue. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(pub(crate) i64);

#[derive(Clone, Debug)]
pub(crate) struct Op<A = Action> {
    pub(crate) keys: Keys,
    pub(crate) action: A,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Release(Release),
    SetRow(SetRow),
    Acquire(Acquire),
    Renew(Renew),
    Beat(Beat),
    Admin(Admin),
}

/// Frees the keys that bear `token`.
#[derive(Clone, Debug)]
pub(crate) struct Release {
    pub(crate) token: Token,
}

/// Changes this locker's row in one key's queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SetRow {
    Post(Rank),
    /// Spares a row of a later rank, in case it runs late. The locker's last withdrawal in a slot
    /// also removes its heartbeat.
    Withdraw {
        rank: Rank,
        is_last: bool,
    },
}

/// Takes every key or none. Keys that already bear `token` count as free.
#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
    pub(crate) label: Label,
    pub(crate) rank: Rank,
    /// Whether a refusal sets this locker's row in the queue of the key that refused.
    pub(crate) enqueue: bool,
}

/// Extends the keys that bear `token`.
#[derive(Clone, Debug)]
pub(crate) struct Renew {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
}

/// Keeps all this locker's rows in a slot alive, and looks for free keys among its own.
#[derive(Clone, Debug)]
pub(crate) struct Beat {
    /// How many of the first keys are also asked for their TTL.
    pub(crate) timed: usize,
    /// The queue of a timed key is read if it expires within this.
    pub(crate) near: Duration,
}

/// The operations that have no lease.
#[derive(Clone, Debug)]
pub(crate) enum Admin {
    /// Reports who holds each key.
    Inspect,
    /// Frees one key if it still has this value (`None`: if it is still not a string).
    Evict(Option<Vec<u8>>),
    /// Sets one key if it is free.
    Mark { value: String, ttl: Duration },
}

/// What the store says of one operation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    Done,
    /// The positions of the keys that were not as a release, renewal or eviction expected.
    Missing(Vec<usize>),
    Refused {
        /// The position of the key that refused an acquire or a mark.
        index: usize,
        /// `None` if the key is free, but someone is ahead in its queue.
        occupant: Option<Occupant>,
        /// An earlier copy of the acquire took keys. The store leaves them for the engine to roll
        /// back, since this copy may be a late one, and the keys in use.
        owns_some: bool,
        /// Nobody is ahead in that key's queue.
        is_first: bool,
    },
    Found(Vec<Option<Occupant>>),
    Beaten {
        /// The last heartbeat was still good, so no row has been dropped as dead.
        was_beating: bool,
        /// The keys that are free, and the timed ones that have a TTL.
        sightings: Vec<Sighting>,
    },
}

/// What a beat saw of one key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sighting {
    pub(crate) index: usize,
    /// `None` if it is free.
    pub(crate) ttl: Option<Duration>,
    /// It is free or expires soon, and no other locker heads its queue.
    pub(crate) is_next: bool,
}

/// What is stored under a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Occupant {
    /// `None` for a key that is not a string.
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) ttl: Option<Duration>,
}

impl Op {
    pub(crate) fn on(key: Key, action: Action) -> Self {
        Self { keys: [key].into(), action }
    }

    pub(crate) fn release(keys: Keys, token: Token) -> Self {
        Self { keys, action: Action::Release(Release { token }) }
    }
}

impl Action {
    pub(crate) fn uses_helpers(&self) -> bool {
        !matches!(self, Self::Renew(_) | Self::Admin(Admin::Inspect | Admin::Mark { .. }))
    }

    /// Whether the action still does its job one key at a time, with no helper keys.
    pub(crate) fn works_key_by_key(&self) -> bool {
        !matches!(self, Self::Acquire(_) | Self::SetRow(_) | Self::Beat(_))
    }
}

impl Verdict {
    pub(crate) fn missing(positions: Vec<usize>) -> Self {
        if positions.is_empty() { Self::Done } else { Self::Missing(positions) }
    }
}
