//! A call carries operations to a store, which answers with a reply or fails with a fault.

use std::time::Duration;

use super::error::{Error, Result};
use super::keys::{Key, Keys};
use super::mode::Mode;
use super::op::{Acquire, Action, Admin, Heartbeat, Op, Release, Renew, SetRow};
use super::probe::SendProbe;
use super::recovery::Incarnation;
use super::signal::Signal;
use super::slot::Slot;
use super::verdict::Verdict;

/// Operations that a store runs in order, as one atomic step. A call may run twice, or late.
#[derive(Clone, Debug)]
pub(crate) enum Call {
    /// Runs in the order of its fields, so that one call can free a key and take it again.
    Lock {
        releases: Vec<Op<Release>>,
        rows: Vec<Op<SetRow>>,
        acquires: Vec<Op<Acquire>>,
    },
    Renew(Vec<Op<Renew>>),
    Heartbeat(Vec<Op<Heartbeat>>),
    Probe(Vec<Op<SendProbe>>),
    Admin(Vec<Op<Admin>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CallKind {
    Lock,
    Renew,
    Heartbeat,
    Probe,
    Admin,
}

/// Which part of a store a call is for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    /// The slot of every key in the call. It is `None` until the store has shown that slots matter.
    pub(crate) slot: Option<Slot>,
    /// Whether the call may use the helper keys: the queues and the fence counter.
    pub(crate) has_helpers: bool,
    /// Whether the call may place and accept bids. The store sets this, and only while a grant needs
    /// no check after it, because nobody could make that check for a bid.
    pub(crate) allows_bids: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Reply {
    /// One verdict for each operation, in order.
    pub(crate) verdicts: Vec<Verdict>,
    /// The fence of every grant in the call.
    pub(crate) fence: u64,
    /// The call owns every fence from this one up to `fence`, so no other call can have been given
    /// one of them.
    pub(crate) lowest_fence: u64,
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    /// How long `min_replicas` replicas took to confirm the call's writes, if they did.
    pub(crate) confirmation: Result<Duration>,
    /// Which incarnation of the server answered, if the call depends on that.
    pub(crate) incarnation: Option<Incarnation>,
    /// This locker's own wake-ups, from a store that delivers them with the reply.
    pub(crate) signals: Vec<Signal>,
}

/// Why a call has no reply.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The call did not run, and may succeed if it is sent again.
    NotRun(Error),
    /// The call did not run, because no connection could be made.
    Unreachable(Error),
    /// The call may have run.
    Unanswered(Error),
    /// The server refused the call, perhaps partway through. Sending it again will not help.
    Rejected(Error),
    /// The call did not run, because this server takes one slot at a time.
    CrossSlot,
    /// The slot is moving between servers, so only calls with a single key are sure to work.
    Migrating,
}

impl CallKind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Lock, Self::Renew, Self::Heartbeat, Self::Probe, Self::Admin];

    pub(crate) fn of(action: &Action) -> Self {
        match action {
            Action::Release(_) | Action::SetRow(_) | Action::Acquire(_) => Self::Lock,
            Action::Renew(_) => Self::Renew,
            Action::Heartbeat(_) => Self::Heartbeat,
            Action::Probe(_) => Self::Probe,
            Action::Admin(_) => Self::Admin,
        }
    }

    /// Whether such a call only keeps alive or looks at what already exists. Upkeep is correct in any order,
    /// must not wait behind other calls, and is replaced by a new call rather than resent.
    pub(crate) fn is_upkeep(self) -> bool {
        matches!(self, Self::Renew | Self::Heartbeat | Self::Probe)
    }
}

impl Call {
    pub(crate) fn empty(kind: CallKind) -> Self {
        match kind {
            CallKind::Lock => Self::Lock { releases: vec![], rows: vec![], acquires: vec![] },
            CallKind::Renew => Self::Renew(vec![]),
            CallKind::Heartbeat => Self::Heartbeat(vec![]),
            CallKind::Probe => Self::Probe(vec![]),
            CallKind::Admin => Self::Admin(vec![]),
        }
    }

    pub(crate) fn kind(&self) -> CallKind {
        match self {
            Self::Lock { .. } => CallKind::Lock,
            Self::Renew(_) => CallKind::Renew,
            Self::Heartbeat(_) => CallKind::Heartbeat,
            Self::Probe(_) => CallKind::Probe,
            Self::Admin(_) => CallKind::Admin,
        }
    }

    /// Adds an operation of this call's kind, and returns its position in the order of running.
    pub(crate) fn add(&mut self, Op { keys, action }: Op) -> usize {
        fn push<A>(ops: &mut Vec<Op<A>>, keys: Keys, action: A) -> usize {
            ops.push(Op { keys, action });
            ops.len() - 1
        }
        /// Exclusive leases go first, so that a store can read all their keys in one command.
        fn insert<A>(ops: &mut Vec<Op<A>>, op: Op<A>, mode: fn(&A) -> Mode) -> usize {
            let goes_last = |op: &Op<A>| mode(&op.action) != Mode::Exclusive;
            let position = ops.partition_point(|other| goes_last(other) <= goes_last(&op));
            ops.insert(position, op);
            position
        }
        match (self, action) {
            (Self::Lock { releases, .. }, Action::Release(action)) => {
                insert(releases, Op { keys, action }, |release| release.mode)
            }
            (Self::Lock { releases, rows, .. }, Action::SetRow(action)) => {
                releases.len() + push(rows, keys, action)
            }
            (Self::Lock { releases, rows, acquires }, Action::Acquire(action)) => {
                releases.len() + rows.len() + push(acquires, keys, action)
            }
            (Self::Renew(ops), Action::Renew(action)) => {
                insert(ops, Op { keys, action }, |renew| renew.mode)
            }
            (Self::Heartbeat(ops), Action::Heartbeat(action)) => push(ops, keys, action),
            (Self::Probe(ops), Action::Probe(action)) => push(ops, keys, action),
            (Self::Admin(ops), Action::Admin(action)) => push(ops, keys, action),
            (call, action) => unreachable!("{action:?} is not for a {:?} call", call.kind()),
        }
    }

    /// The operations, in the order of running.
    pub(crate) fn into_ops(self) -> impl Iterator<Item = Op> {
        fn untyped<A>(ops: Vec<Op<A>>, wrap: impl Fn(A) -> Action) -> impl Iterator<Item = Op> {
            ops.into_iter().map(move |Op { keys, action }| Op { keys, action: wrap(action) })
        }
        let (mut releases, mut rows, mut acquires, mut others) = Default::default();
        match self {
            Self::Lock { releases: a, rows: b, acquires: c } => {
                (releases, rows, acquires) = (a, b, c)
            }
            Self::Renew(ops) => others = Vec::from_iter(untyped(ops, Action::Renew)),
            Self::Heartbeat(ops) => others = Vec::from_iter(untyped(ops, Action::Heartbeat)),
            Self::Probe(ops) => others = Vec::from_iter(untyped(ops, Action::Probe)),
            Self::Admin(ops) => others = Vec::from_iter(untyped(ops, Action::Admin)),
        }
        (untyped(releases, Action::Release).chain(untyped(rows, Action::SetRow)))
            .chain(untyped(acquires, Action::Acquire))
            .chain(others)
    }

    pub(crate) fn key_count(&self) -> usize {
        fn count<A>(ops: &[Op<A>]) -> usize {
            ops.iter().map(|op| op.keys.len()).sum()
        }
        match self {
            Self::Lock { releases, rows, acquires } => {
                count(releases) + count(rows) + count(acquires)
            }
            Self::Renew(ops) => count(ops),
            Self::Heartbeat(ops) => count(ops),
            Self::Probe(ops) => count(ops),
            Self::Admin(ops) => count(ops),
        }
    }

    /// Every operation's keys, in the order of running.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        fn keys<A>(ops: &[Op<A>]) -> impl Iterator<Item = &Keys> {
            ops.iter().map(|op| &op.keys)
        }
        let (mut lock, mut renewals, mut heartbeats, mut probes, mut admin) =
            (None, None, None, None, None);
        match self {
            Self::Lock { releases, rows, acquires } => {
                lock = Some(keys(releases).chain(keys(rows)).chain(keys(acquires)));
            }
            Self::Renew(ops) => renewals = Some(keys(ops)),
            Self::Heartbeat(ops) => heartbeats = Some(keys(ops)),
            Self::Probe(ops) => probes = Some(keys(ops)),
            Self::Admin(ops) => admin = Some(keys(ops)),
        }
        (lock.into_iter().flatten())
            .chain(renewals.into_iter().flatten())
            .chain(heartbeats.into_iter().flatten())
            .chain(probes.into_iter().flatten())
            .chain(admin.into_iter().flatten())
            .flat_map(|keys| keys.iter())
    }

    /// A copy in which every lease lasts longer by `extra`.
    pub(crate) fn lengthened(&self, extra: Duration) -> Self {
        let mut call = self.clone();
        match &mut call {
            Self::Lock { acquires, .. } => {
                acquires.iter_mut().for_each(|op| op.action.ttl += extra)
            }
            Self::Renew(ops) => ops.iter_mut().for_each(|op| op.action.ttl += extra),
            Self::Heartbeat(_) | Self::Probe(_) | Self::Admin(_) => {}
        }
        call
    }

    /// Whether it takes, renews or releases a share.
    pub(crate) fn has_shares(&self) -> bool {
        match self {
            Self::Lock { releases, acquires, .. } => {
                releases.iter().any(|op| op.action.mode != Mode::Exclusive)
                    || acquires.iter().any(|op| op.action.take.has_shares())
            }
            Self::Renew(ops) => ops.iter().any(|op| op.action.mode != Mode::Exclusive),
            _ => false,
        }
    }

    pub(crate) fn has_acquires(&self) -> bool {
        matches!(self, Self::Lock { acquires, .. } if !acquires.is_empty())
    }

    /// The longest TTL that the call sets. It is `None` if the call has no write that must survive
    /// a failover.
    pub(crate) fn longest_ttl(&self) -> Option<Duration> {
        match self {
            Self::Lock { acquires, .. } => acquires.iter().map(|op| op.action.ttl).max(),
            Self::Renew(ops) => ops.iter().map(|op| op.action.ttl).max(),
            Self::Heartbeat(_) | Self::Probe(_) => None,
            Self::Admin(ops) => (ops.iter())
                .filter_map(|op| match op.action {
                    Admin::TrySet { ttl, .. } => Some(ttl),
                    _ => None,
                })
                .max(),
        }
    }
}

impl Reply {
    /// A reply with no fence and no clock, whose writes need no confirmation.
    pub(crate) fn new(verdicts: Vec<Verdict>) -> Self {
        let (fence, lowest_fence, clock, incarnation, signals) = Default::default();
        Self {
            verdicts,
            fence,
            lowest_fence,
            clock,
            confirmation: Ok(Duration::ZERO),
            incarnation,
            signals,
        }
    }
}

impl Fault {
    pub(crate) fn may_have_run(&self) -> bool {
        !matches!(self, Self::NotRun(_) | Self::Unreachable(_) | Self::CrossSlot)
    }

    /// Whether every other call to that server would fail too, for the moment.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::NotRun(_) | Self::Unreachable(_) | Self::Unanswered(_))
    }

    pub(crate) fn error(&self) -> Error {
        match self {
            Self::NotRun(error)
            | Self::Unreachable(error)
            | Self::Unanswered(error)
            | Self::Rejected(error) => error.clone(),
            Self::CrossSlot => Error::rejected("it does not accept keys of one hash slot together"),
            Self::Migrating => Error::unavailable("a key's hash slot is still being migrated"),
        }
    }
}
