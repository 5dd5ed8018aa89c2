//! A call carries operations to a store, which answers with a reply or fails with a fault.

use std::sync::Arc;
use std::time::Duration;

use super::op::{Acquire, Action, Admin, Beat, Op, Rank, Release, Renew, SetRow, Verdict};
use super::quorum::{Life, Member};
use super::slot::{ServerId, Slot};
use crate::input::keys::{Key, Keys};
use crate::{Error, Result};

/// Operations that a store runs in order, as one atomic step. A call may run twice, or late.
#[derive(Clone, Debug)]
pub(crate) enum Call {
    /// Runs in the order of its fields, so that one call can hand a key over.
    Lock {
        releases: Vec<Op<Release>>,
        rows: Vec<Op<SetRow>>,
        acquires: Vec<Op<Acquire>>,
    },
    Renew(Vec<Op<Renew>>),
    Beat(Vec<Op<Beat>>),
    Admin(Vec<Op<Admin>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CallKind {
    Lock,
    Renew,
    Beat,
    Admin,
}

/// Where a call runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    pub(crate) member: Member,
    /// The slot of every key, once the server has shown that it cares.
    pub(crate) slot: Option<Slot>,
    /// Whether the call may use the helper keys: the queues and the fence counter.
    pub(crate) has_helpers: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Reply {
    /// One for each operation.
    pub(crate) verdicts: Vec<Verdict>,
    /// The fence of every grant in the call.
    pub(crate) fence: u64,
    /// No other call has a fence from this one up to that, so a kept key can hand them out.
    pub(crate) lowest_fence: u64,
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    /// How long `min_replicas` replicas took to confirm the call's writes, if they did.
    pub(crate) replication: Result<Duration>,
    pub(crate) life: Option<Life>,
}

/// Why a call has no reply.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The call did not run, and may work if sent again.
    NotRun(Error),
    /// Likewise, and no server was there to say so.
    Unreachable(Error),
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
pub(crate) enum Signal {
    /// The key is free or has rows, and this locker heads its queue with this rank.
    Wake(Key, Rank),
    /// Wake-ups have started or stopped arriving from a server.
    Listening(ServerId, bool),
    /// A connection ended, so its server may have lost keys. `None` if that is no longer a primary.
    Disconnected(Option<ServerId>),
    /// The server is a cluster, and each slot has this owner.
    Owners(Arc<[ServerId]>),
    /// One of a cluster's primaries has just read its clock: `micros` since 1970.
    Clock { server: ServerId, micros: u64, round_trip: Duration },
}

impl CallKind {
    pub(crate) const ALL: [Self; 4] = [Self::Lock, Self::Renew, Self::Beat, Self::Admin];

    pub(crate) fn of(action: &Action) -> Self {
        match action {
            Action::Release(_) | Action::SetRow(_) | Action::Acquire(_) => Self::Lock,
            Action::Renew(_) => Self::Renew,
            Action::Beat(_) => Self::Beat,
            Action::Admin(_) => Self::Admin,
        }
    }

    /// Whether it only keeps alive what is there. Such a call is right in any order, must not wait
    /// behind others, and is replaced rather than resent.
    pub(crate) fn is_upkeep(self) -> bool {
        matches!(self, Self::Renew | Self::Beat)
    }
}

impl Call {
    pub(crate) fn empty(kind: CallKind) -> Self {
        match kind {
            CallKind::Lock => Self::Lock { releases: vec![], rows: vec![], acquires: vec![] },
            CallKind::Renew => Self::Renew(vec![]),
            CallKind::Beat => Self::Beat(vec![]),
            CallKind::Admin => Self::Admin(vec![]),
        }
    }

    pub(crate) fn kind(&self) -> CallKind {
        match self {
            Self::Lock { .. } => CallKind::Lock,
            Self::Renew(_) => CallKind::Renew,
            Self::Beat(_) => CallKind::Beat,
            Self::Admin(_) => CallKind::Admin,
        }
    }

    /// Adds an operation of this call's kind, and returns its position in the order of running.
    pub(crate) fn add(&mut self, Op { keys, action }: Op) -> usize {
        fn push<A>(ops: &mut Vec<Op<A>>, keys: Keys, action: A) -> usize {
            ops.push(Op { keys, action });
            ops.len() - 1
        }
        /// Shares go last, so that the script can read the other keys in one command.
        fn insert<A>(ops: &mut Vec<Op<A>>, op: Op<A>, is_share: fn(&A) -> bool) -> usize {
            let position = ops.partition_point(|it| is_share(&it.action) <= is_share(&op.action));
            ops.insert(position, op);
            position
        }
        match (self, action) {
            (Self::Lock { releases, .. }, Action::Release(action)) => {
                insert(releases, Op { keys, action }, |release| release.is_share)
            }
            (Self::Lock { releases, rows, .. }, Action::SetRow(action)) => {
                releases.len() + push(rows, keys, action)
            }
            (Self::Lock { releases, rows, acquires }, Action::Acquire(action)) => {
                releases.len() + rows.len() + push(acquires, keys, action)
            }
            (Self::Renew(ops), Action::Renew(action)) => {
                insert(ops, Op { keys, action }, |renew| renew.is_share)
            }
            (Self::Beat(ops), Action::Beat(action)) => push(ops, keys, action),
            (Self::Admin(ops), Action::Admin(action)) => push(ops, keys, action),
            (call, action) => unreachable!("{action:?} is not for a {:?} call", call.kind()),
        }
    }

    /// The operations, in the order of running.
    pub(crate) fn into_ops(self) -> impl Iterator<Item = Op> {
        fn untyped<A>(ops: Vec<Op<A>>, wrap: fn(A) -> Action) -> impl Iterator<Item = Op> {
            ops.into_iter().map(move |Op { keys, action }| Op { keys, action: wrap(action) })
        }
        let mut all = Vec::new();
        match self {
            Self::Lock { releases, rows, acquires } => {
                all.reserve_exact(releases.len() + rows.len() + acquires.len());
                all.extend(untyped(releases, Action::Release));
                all.extend(untyped(rows, Action::SetRow));
                all.extend(untyped(acquires, Action::Acquire));
            }
            Self::Renew(ops) => all.extend(untyped(ops, Action::Renew)),
            Self::Beat(ops) => all.extend(untyped(ops, Action::Beat)),
            Self::Admin(ops) => all.extend(untyped(ops, Action::Admin)),
        }
        all.into_iter()
    }

    /// Every operation's keys, in the order of running.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        fn keys<A>(ops: &[Op<A>]) -> impl Iterator<Item = &Keys> {
            ops.iter().map(|op| &op.keys)
        }
        let (mut lock, mut renewals, mut beats, mut admin) = (None, None, None, None);
        match self {
            Self::Lock { releases, rows, acquires } => {
                lock = Some(keys(releases).chain(keys(rows)).chain(keys(acquires)));
            }
            Self::Renew(ops) => renewals = Some(keys(ops)),
            Self::Beat(ops) => beats = Some(keys(ops)),
            Self::Admin(ops) => admin = Some(keys(ops)),
        }
        (lock.into_iter().flatten())
            .chain(renewals.into_iter().flatten())
            .chain(beats.into_iter().flatten())
            .chain(admin.into_iter().flatten())
            .flat_map(|keys| keys.iter())
    }

    /// The longest TTL that it sets, if it has writes that a failover must not undo.
    pub(crate) fn longest_ttl(&self) -> Option<Duration> {
        match self {
            Self::Lock { acquires, .. } => acquires.iter().map(|op| op.action.ttl).max(),
            Self::Renew(ops) => ops.iter().map(|op| op.action.ttl).max(),
            Self::Beat(_) => None,
            Self::Admin(ops) => (ops.iter())
                .filter_map(|op| match op.action {
                    Admin::Mark { ttl, .. } => Some(ttl),
                    _ => None,
                })
                .max(),
        }
    }
}

impl Fault {
    pub(crate) fn may_have_run(&self) -> bool {
        !matches!(self, Self::NotRun(_) | Self::Unreachable(_) | Self::CrossSlot)
    }

    /// Whether any other call to that server would have failed too, for now.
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
