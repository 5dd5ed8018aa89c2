//! The operations that a store runs.

use std::sync::Arc;
use std::time::Duration;

use super::holder::HolderId;
use super::identity::{Label, Token};
use super::keys::{Key, KeyMap, Keys};
use super::mode::{Mode, RequestedMode};
use super::priority::Priority;
use super::probe::SendProbe;
use super::recovery::{LeaseRecord, MoveKind, Provenance, Source, Ticket};

/// An action, and the keys that it applies to.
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
    Heartbeat(Heartbeat),
    Probe(SendProbe),
    Admin(Admin),
}

/// Frees the keys that bear `token`. Only an exclusive lease has more than one key.
#[derive(Clone, Debug)]
pub(crate) struct Release {
    pub(crate) token: Token,
    pub(crate) mode: Mode,
    pub(crate) provenance: Option<Provenance>,
}

/// Changes this locker's row in one key's queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SetRow {
    Post(Priority),
    /// Withdraws the row, and posts it after the call's acquires unless one of them has taken the key
    /// or posted a row for it. So a waiter behind an attempt costs no row unless that attempt fails.
    PostUnlessTaken(Priority),
    /// Removes the row, unless it has a later priority: a withdrawal that runs late must not remove
    /// a newer row. The last withdrawal in a slot also removes the locker's heartbeat there.
    Withdraw {
        priority: Priority,
        is_last: bool,
    },
}

/// Takes keys. If the same acquire has run before, the keys that it took then count as free.
#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
    pub(crate) label: Label,
    pub(crate) priority: Priority,
    pub(crate) if_refused: IfRefused,
    pub(crate) take: Take,
}

/// What a refused acquire leaves in the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum IfRefused {
    Leave,
    /// It posts this locker's row in the queue of the key that was busy.
    Enqueue,
    /// It enqueues, and is for one exclusive key. If its call has just freed that key, and the route
    /// [allows bids](super::call::Route::allows_bids), it also stays open for a moment as a *bid*.
    /// It gives the key to the bid of the locker that is first in the queue, and a later acquire may
    /// do the same for it. A release that misses the key withdraws the bid.
    Bid,
}

/// Which of its keys an acquire takes.
#[derive(Clone, Debug)]
pub(crate) enum Take {
    /// Every key or none. The keys that have no [`Share`] are taken exclusively.
    All(KeyMap<Share>),
    /// Up to this many keys: the first ones that are free and have no waiter.
    Any(usize),
    /// Every key or none, if each is held by the ticket's owner. The queues are ignored. Each
    /// [`Share`] takes the place of the owner's share of its key.
    From(Arc<Ticket>, KeyMap<Share>),
    /// Like `From`, but only to give the keys another token. They get no new holder, so it may run
    /// in a grace. It takes no fence, unless it is a downgrade.
    Move(Arc<Source>, KeyMap<Share>),
}

/// One lease on a key that can have several: a locker's readers, or one permit. A rate's permit
/// is a share too, but it is never renewed, and releasing it is a refund.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub(crate) wanted: RequestedMode,
    /// Each share has its own token, so that its users depend on no other key of the batch.
    pub(crate) token: Token,
    /// The locker already has this share. The store confirms that, and never creates it.
    pub(crate) is_join: bool,
    /// The joined share must also be made to last for the acquire's TTL.
    pub(crate) extends: bool,
}

/// Extends the keys that bear `token`. It never shortens a share.
#[derive(Clone, Debug)]
pub(crate) struct Renew {
    pub(crate) token: Token,
    pub(crate) ttl: Duration,
    pub(crate) mode: Mode,
    /// The store's fence counter is raised to at least this. Zero leaves it alone.
    pub(crate) fence: u64,
    /// It is `None` if the lease must not be restored.
    pub(crate) record: Option<Arc<LeaseRecord>>,
}

/// Keeps all this locker's rows in one slot alive, and reports which of the keys are free.
#[derive(Clone, Debug)]
pub(crate) struct Heartbeat {
    /// The modes in which the first few keys are wanted. Only those keys have their usage and TTL
    /// reported while they are held.
    pub(crate) timed: Vec<RequestedMode>,
    /// A timed key's queue is read only if the key has room, or may expire within this time.
    pub(crate) near: Duration,
}

/// The operations that involve no lease of this locker.
#[derive(Clone, Debug)]
pub(crate) enum Admin {
    /// Reports who holds each key.
    Inspect,
    /// Reports the other lockers that wait for one key.
    ReadQueue,
    /// Removes these holders from one key, if they still hold it. There is at least one.
    Free(Vec<HolderId>),
    /// Sets one key if it is free.
    TrySet { value: String, ttl: Duration },
}

impl Op {
    pub(crate) fn on(key: Key, action: Action) -> Self {
        Self { keys: [key].into(), action }
    }

    /// Gives `keys` to `token` for `ttl`, in this mode. They are one lease's.
    pub(crate) fn hand_over(
        keys: Keys,
        mode: Mode,
        source: Source,
        (token, ttl): (Token, Duration),
        label: Label,
    ) -> Self {
        let share = Share { wanted: RequestedMode::Shared, token, is_join: false, extends: false };
        let shared = keys.iter().filter(|_| mode == Mode::Shared);
        let take = Take::Move(
            source.into(),
            KeyMap::new(shared.map(|key| (key.clone(), share)).collect()),
        );
        let (priority, if_refused) = (Priority::LAST, IfRefused::Leave);
        Self {
            keys,
            action: Action::Acquire(Acquire { token, ttl, label, priority, if_refused, take }),
        }
    }

    pub(crate) fn release(keys: Keys, token: Token, mode: Mode) -> Self {
        Self { keys, action: Action::Release(Release { token, mode, provenance: None }) }
    }
}

impl SetRow {
    pub(crate) fn priority(self) -> Priority {
        let (Self::Post(priority)
        | Self::PostUnlessTaken(priority)
        | Self::Withdraw { priority, .. }) = self;
        priority
    }
}

impl Acquire {
    pub(crate) fn enqueues(&self) -> bool {
        self.if_refused != IfRefused::Leave
    }

    /// How long replicas have to confirm a grant with this TTL. The other half is left for the
    /// first renewal.
    pub(crate) fn time_to_replicate(ttl: Duration) -> Duration {
        ttl / 2
    }
}

impl Take {
    pub(crate) const EXCLUSIVE: Self = Self::All(KeyMap::EMPTY);

    pub(crate) fn share(&self, key: &Key) -> Option<&Share> {
        self.shares_by_key()?.get(key)
    }

    pub(crate) fn shares(&self) -> impl Iterator<Item = &Share> {
        self.shares_by_key().map_or(&[][..], KeyMap::pairs).iter().map(|(_, share)| share)
    }

    /// Whether the keys go to a new holder.
    pub(crate) fn is_grant(&self) -> bool {
        !matches!(self, Self::Move(..))
    }

    pub(crate) fn is_downgrade(&self) -> bool {
        matches!(self, Self::Move(source, _) if source.kind == MoveKind::Downgrade)
    }

    pub(crate) fn takes_a_fence(&self) -> bool {
        self.is_grant() || self.is_downgrade()
    }

    pub(crate) fn has_shares(&self) -> bool {
        self.shares().next().is_some()
    }

    fn shares_by_key(&self) -> Option<&KeyMap<Share>> {
        match self {
            Self::All(shares) | Self::From(_, shares) | Self::Move(_, shares) => Some(shares),
            Self::Any(_) => None,
        }
    }
}

impl Action {
    /// Whether the action reads or writes the queues or the fence counter.
    pub(crate) fn uses_helpers(&self) -> bool {
        use Admin::{Inspect, TrySet};
        !matches!(
            self,
            Self::Renew(Renew { fence: 0, .. })
                | Self::Probe(_)
                | Self::Admin(Inspect | TrySet { .. })
        )
    }

    /// Whether the action still does its job if it is sent one key at a time, with no helper keys.
    pub(crate) fn works_key_by_key(&self) -> bool {
        use Admin::ReadQueue;
        !matches!(
            self,
            Self::Acquire(_) | Self::SetRow(_) | Self::Heartbeat(_) | Self::Admin(ReadQueue)
        )
    }

    /// Whether it gives keys to another token in the mode that they have, as a detach does.
    pub(crate) fn is_detaching(&self) -> bool {
        let Self::Acquire(Acquire { take: Take::Move(source, _), .. }) = self else { return false };
        source.kind != MoveKind::Downgrade
    }

    /// Whether it is an acquire that may be in one call with another acquire of the same key.
    pub(crate) fn is_stackable_acquire(&self) -> bool {
        matches!(self, Self::Acquire(Acquire { take: take @ Take::All(_), .. }) if take.has_shares())
    }
}
