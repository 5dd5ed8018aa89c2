//! The operations that a store runs, and what it says of each.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::quorum::{Lives, Members};
use super::way::{Usage, Way};
use crate::Mode;
use crate::input::keys::{Key, KeyMap, Keys};

pub(crate) type Label = Cow<'static, str>;

/// Names a lease, and marks its keys in the store. A locker never issues one twice.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct Token(pub(crate) u64);

impl Token {
    /// A request reserves the tokens after its own, one for each key that is not exclusive.
    pub(crate) fn of_share(self, position: usize) -> Self {
        Self(self.0 + 1 + position as u64)
    }
}

/// A waiter's position in any queue. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(pub(crate) i64);

/// A locker's first waiter for a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Waiting {
    pub(crate) rank: Rank,
    pub(crate) waited: Duration,
    /// `<pid> <host>`, if its locker has a heartbeat.
    pub(crate) process: Option<String>,
}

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
    /// The token is on a row of one shared or permit key.
    pub(crate) is_share: bool,
    /// Those that may have the token.
    pub(crate) members: Members,
    /// On a quorum, the life of each member's server in which it last had the keys.
    pub(crate) lives: Lives,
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

/// Takes keys. Those that an earlier copy of it took count as free.
#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
    pub(crate) label: Label,
    pub(crate) rank: Rank,
    /// Whether a refusal sets this locker's row in the queue of the key that refused.
    pub(crate) enqueue: bool,
    pub(crate) take: Take,
    /// All, unless it retakes the keys of a lease on those that lack them.
    pub(crate) members: Members,
}

#[derive(Clone, Debug)]
pub(crate) enum Take {
    /// Every key or none. Those with no share are exclusive.
    All(KeyMap<Share>),
    /// The first keys that are free and promised to nobody, up to this many.
    Any(usize),
    /// Every key or none, if each bears the token of this owner. It passes the queues.
    From(Arc<str>),
}

/// How an acquire takes a key that is not exclusive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub(crate) way: Way,
    /// Each row is a lease of its own, so that its users depend on no other key.
    pub(crate) token: Token,
    /// The locker has the row already. It is confirmed, and never made.
    pub(crate) is_join: bool,
    /// The row that it joins must be made to last for the acquire's TTL.
    pub(crate) extends: bool,
}

/// Extends the keys that bear `token`. It never makes a row, or shortens one.
#[derive(Clone, Debug)]
pub(crate) struct Renew {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
    /// As for a [`Release`].
    pub(crate) is_share: bool,
    /// The counter is raised to this, unless it is zero. Each member of a quorum has its own.
    pub(crate) fence: u64,
}

/// Keeps all this locker's rows in a slot alive, and looks for free keys among its own.
#[derive(Clone, Debug)]
pub(crate) struct Beat {
    /// How each of the first keys is wanted. Only those are asked for their usage and TTL.
    pub(crate) timed: Vec<Way>,
    /// The queue of a timed key is read if it has room, or may have within this.
    pub(crate) near: Duration,
}

/// The operations that have no lease.
#[derive(Clone, Debug)]
pub(crate) enum Admin {
    /// Reports who holds each key.
    Inspect,
    /// Reports the other lockers that wait for one key.
    ReadQueue,
    /// Frees one key if it still has this value's holder (`None`: if it is still not a string). Of
    /// a key with rows, it removes those whose owners the value names.
    Evict(Option<Vec<u8>>),
    /// Sets one key if it is free.
    Mark { value: String, ttl: Duration },
}

/// What the store says of one operation.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    Done,
    /// The positions of the keys that did not have the token or value that was expected.
    Missing(Vec<usize>),
    /// The positions of the keys that [`Take::Any`] took.
    Picked(Vec<usize>),
    Refused {
        /// The position of the key that refused an acquire or a mark.
        index: usize,
        /// Of a key with rows, only the one that expires first.
        occupant: Option<Occupant>,
        /// If this leaves room, someone is ahead in the key's queue.
        usage: Usage,
        /// An earlier copy of the acquire took keys. The store leaves them for the engine to roll
        /// back, since this copy may be a late one, and the keys in use.
        owns_some: bool,
        /// Nobody is ahead in that key's queue.
        is_first: bool,
    },
    Found(Vec<Option<Occupant>>),
    /// First in the queue first.
    Queued(Vec<Waiting>),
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
    pub(crate) usage: Usage,
    /// Until an expiry may make room. `None` if there is room.
    pub(crate) ttl: Option<Duration>,
    /// It has room or soon may, and no other locker heads its queue.
    pub(crate) is_next: bool,
}

/// What is stored under a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Occupant {
    /// `None` for a key that is not a string.
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) ttl: Option<Duration>,
}

impl Rank {
    /// Less this, a rank is below zero, ahead of all others, and still exact in a Lua number.
    pub(crate) const PASSING_OFFSET: i64 = 1 << 53;
}

impl Occupant {
    /// The same for one holder on every member.
    pub(crate) fn stamp(&self) -> Option<&[u8]> {
        self.value.as_deref().map(super::record::stamp_in)
    }
}

impl Waiting {
    /// `now` is the server's time since 1970. A nested waiter's rank may be a second early.
    pub(crate) fn new(rank: Rank, now: Duration, process: Option<String>) -> Self {
        let start = Duration::from_micros(rank.0.rem_euclid(Rank::PASSING_OFFSET) as u64);
        Self { rank, waited: now.saturating_sub(start), process }
    }
}

impl Op {
    pub(crate) fn on(key: Key, action: Action) -> Self {
        Self { keys: [key].into(), action }
    }

    pub(crate) fn release(keys: Keys, token: Token, mode: Mode, members: Members) -> Self {
        let is_share = mode != Mode::Exclusive;
        Self { keys, action: Action::Release(Release { token, is_share, members, lives: None }) }
    }
}

impl Acquire {
    /// How long replicas have to confirm a grant with this TTL. The rest is for the first renewal.
    pub(crate) fn time_to_replicate(ttl: Duration) -> Duration {
        ttl / 2
    }
}

impl Take {
    pub(crate) const EXCLUSIVE: Self = Self::All(KeyMap::EMPTY);

    pub(crate) fn share(&self, key: &Key) -> Option<&Share> {
        if let Self::All(shares) = self { shares.get(key) } else { None }
    }

    pub(crate) fn shares(&self) -> impl Iterator<Item = &Share> {
        let shares = if let Self::All(shares) = self { shares.pairs() } else { &[] };
        shares.iter().map(|(_, share)| share)
    }

    pub(crate) fn has_shares(&self) -> bool {
        self.shares().next().is_some()
    }
}

impl Action {
    pub(crate) fn uses_helpers(&self) -> bool {
        use Admin::{Inspect, Mark};
        !matches!(self, Self::Renew(Renew { fence: 0, .. }) | Self::Admin(Inspect | Mark { .. }))
    }

    /// Those that it is for.
    pub(crate) fn members(&self) -> Members {
        match self {
            Self::Release(Release { members, .. }) | Self::Acquire(Acquire { members, .. }) => {
                *members
            }
            _ => Members::ALL,
        }
    }

    /// Whether the action still does its job one key at a time, with no helper keys.
    pub(crate) fn works_key_by_key(&self) -> bool {
        use Admin::ReadQueue;
        !matches!(self, Self::Acquire(_) | Self::SetRow(_) | Self::Beat(_) | Self::Admin(ReadQueue))
    }
}

impl Verdict {
    pub(crate) fn missing(positions: Vec<usize>) -> Self {
        if positions.is_empty() { Self::Done } else { Self::Missing(positions) }
    }
}
