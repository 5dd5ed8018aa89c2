//! What a locker and its store tell each other about restarts and failovers. The rules that use
//! these are in `stores/recovery`.

use super::identity::{Label, Owner};
use super::keys::{Key, KeyMap};

/// One spell of one server as a primary. A new one may lack locks that the last one had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Incarnation {
    pub(crate) id: u64,
    pub(crate) trust: VoterTrust,
    /// The locker's generation when the call was sent.
    pub(crate) generation: Generation,
    /// Leases that were last confirmed before this generation may have been restored with the call.
    pub(crate) restores_before: Generation,
}

/// Whether an incarnation's vote could be relied on when a call was sent. A lone store withholds its
/// own grants, so it is always trusted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VoterTrust {
    Full,
    /// It has been up for less than the grace, but has passed for a new server.
    Young,
    /// It is in a grace, which ends in so many milliseconds.
    Recovering(u32),
}

/// How many incarnations a locker has met so far, of all its servers. It tells whether a lease was
/// last confirmed before a given incarnation was met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Generation(pub(crate) u32);

/// What a store needs to restore a lease's keys. Only a lease that is still good has one.
#[derive(Clone, Debug)]
pub(crate) struct Provenance {
    /// When the store last showed that it had the keys. A key that goes missing within one
    /// incarnation was deleted on purpose, and is not restored.
    pub(crate) confirmed_in: Generation,
    pub(crate) fences: LeaseFences,
}

/// What a store needs to restore a lease that goes on, and so will be seen by others.
#[derive(Debug)]
pub(crate) struct LeaseRecord {
    pub(crate) provenance: Provenance,
    pub(crate) weight: u32,
    pub(crate) acquired_ms: u64,
    pub(crate) label: Label,
}

/// The keys that [`Take::Move`](super::op::Take::Move) gives another token.
#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) owner: Owner,
    pub(crate) provenance: Option<Provenance>,
    pub(crate) kind: MoveKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MoveKind {
    Plain,
    /// The owner keeps its shares, because other readers still use them.
    Copy,
    /// An exclusive key becomes a share, and gets a new fence.
    Downgrade,
}

/// The fences with which a lease's keys were granted. They differ if the grant took several calls.
#[derive(Clone, Debug)]
pub(crate) enum LeaseFences {
    Same(u64),
    ByKey(KeyMap<u64>),
}

/// The right to resume detached keys, once.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ticket {
    pub(crate) owner: Owner,
    pub(crate) issuer: Issuer,
}

/// Where and when keys were detached. A snapshot can bring back the keys of a ticket that has been
/// used, so a ticket does not outlive its issuer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Issuer {
    /// The low halves of the ids of the incarnations that had the keys. A ticket of format 2 names
    /// none, and is never revoked.
    pub(crate) incarnations: Vec<u32>,
    /// The store's time, in seconds since 1970.
    pub(crate) seconds: u32,
}

impl Incarnation {
    /// The id of an incarnation that cannot be told from any other.
    pub(crate) const NAMELESS: u64 = 0;
}

impl LeaseFences {
    /// The highest fence of any of `keys`.
    pub(crate) fn highest(&self, keys: &[Key]) -> u64 {
        match self {
            Self::Same(fence) => *fence,
            Self::ByKey(fences) => {
                *keys.iter().filter_map(|key| fences.get(key)).max().unwrap_or(&0)
            }
        }
    }
}

impl Source {
    /// A source whose keys are moved, not copied, and are not restored if the store has lost them.
    pub(crate) fn of(owner: Owner) -> Self {
        Self { owner, provenance: None, kind: MoveKind::Plain }
    }
}
