//! What the engine asks of a store, and what a store answers.

use std::borrow::Cow;
use std::time::Duration;

use crate::Error;
use crate::input::keys::{Key, Keys};

/// A Redis Cluster hash slot.
pub(crate) type Slot = u16;
pub(crate) type Label = Cow<'static, str>;

/// Tells one grant from every other made by the same locker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub(crate) u64);

/// A waiter's position in any line. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(pub(crate) i64);

/// Operations that a store runs in order, as one atomic step. A call may run twice, or late.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// The slot of every key, once the server has shown that it cares.
    pub(crate) slot: Option<Slot>,
    /// Whether the call may use the fence counter and the lines.
    pub(crate) helpers: bool,
    pub(crate) ops: Vec<Op>,
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub(crate) keys: Keys,
    pub(crate) action: Action,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Takes every key or none. Keys that already bear `token` count as free. If refused and
    /// `queue` is set, the locker stands in the line of the key that refused it.
    Acquire { token: Token, ttl: Duration, rank: Rank, queue: bool, label: Label },
    /// Frees the keys that bear `token`.
    Release { token: Token },
    /// Extends the keys that bear `token`.
    Renew { token: Token, ttl: Duration },
    /// Sets this locker's place in one key's line, or withdraws it.
    Stand(Option<Rank>),
    /// Reports who holds each key.
    Inspect,
    /// Frees one key if it still has this value (`None`: if it is still not a string).
    Evict(Option<Vec<u8>>),
    /// Sets one key if it is free.
    Mark { value: String, ttl: Duration },
}

/// A call has renewals alone, or errands alone, or else the first three stages in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Release,
    Stand,
    Acquire,
    Renew,
    Errand,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reply {
    Done,
    /// The positions of the keys that were not as a release, renewal or eviction expected.
    Missing(Vec<usize>),
    Refused {
        /// The position of the key that refused an acquire or a mark.
        index: usize,
        /// `None` if the key is free, but someone is ahead in its line.
        occupant: Option<Occupant>,
        /// An earlier copy of the acquire took keys. The store leaves them for the engine to give
        /// back, since this copy may be a late one, and the keys in use.
        owns_some: bool,
    },
    Found(Vec<Option<Occupant>>),
}

/// What is stored under a key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Occupant {
    /// `None` for a key that is not a string.
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) ttl: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Response {
    /// One for each operation.
    pub(crate) replies: Vec<Reply>,
    /// The fence of every grant in the call.
    pub(crate) fence: u64,
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    /// False if fewer than `min_replicas` replicas confirmed the call's writes.
    pub(crate) replicated: bool,
}

/// Why a call has no response.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The call did not run, and may work if sent again.
    NotRun(Error),
    /// The call may have run.
    Unanswered(Error),
    /// The server said no, perhaps partway through. Sending the same again will not help.
    Rejected(Error),
    /// The call did not run, because this server takes one slot at a time.
    CrossSlot,
    /// The slot is moving between servers, so only calls with a single key are sure to work.
    Migrating,
}

/// What a store reports unasked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    /// The key is free, and this locker heads its line with this rank.
    Wake(Key, Rank),
    /// Wake-ups have started or stopped arriving.
    Listening(bool),
    /// A connection ended, so the server may have lost keys.
    Disconnected,
}

impl Call {
    pub(crate) fn key_count(&self) -> usize {
        self.ops.iter().map(|op| op.keys.len()).sum()
    }
}

impl Op {
    pub(crate) fn on(key: Key, action: Action) -> Self {
        Self { keys: [key].into(), action }
    }
}

impl Action {
    pub(crate) fn stage(&self) -> Stage {
        match self {
            Self::Release { .. } => Stage::Release,
            Self::Stand(_) => Stage::Stand,
            Self::Acquire { .. } => Stage::Acquire,
            Self::Renew { .. } => Stage::Renew,
            Self::Inspect | Self::Evict(_) | Self::Mark { .. } => Stage::Errand,
        }
    }

    /// How long the keys last, for an action that a failover must not undo.
    pub(crate) fn ttl(&self) -> Option<Duration> {
        match self {
            Self::Acquire { ttl, .. } | Self::Renew { ttl, .. } | Self::Mark { ttl, .. } => {
                Some(*ttl)
            }
            _ => None,
        }
    }

    pub(crate) fn uses_helpers(&self) -> bool {
        !matches!(self, Self::Renew { .. } | Self::Inspect | Self::Mark { .. })
    }

    /// Whether the action still does its job one key at a time, with no helper keys.
    pub(crate) fn works_key_by_key(&self) -> bool {
        !matches!(self, Self::Acquire { .. } | Self::Stand(_))
    }
}

impl Fault {
    pub(crate) fn error(&self) -> Error {
        match self {
            Self::NotRun(error) | Self::Unanswered(error) | Self::Rejected(error) => error.clone(),
            Self::CrossSlot => Error::rejected("it does not accept keys of one hash slot together"),
            Self::Migrating => Error::unavailable("a key's hash slot is still being migrated"),
        }
    }
}
