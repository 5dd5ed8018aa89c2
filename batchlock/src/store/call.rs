//! A call carries operations to a store, which answers with a reply or fails with a fault.

use std::time::Duration;

use super::op::{Acquire, Action, Admin, Op, Rank, Release, Renew, SetRow, Verdict};
use super::slot::Slot;
use crate::Error;
use crate::input::keys::{Key, Keys};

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
    Admin(Vec<Op<Admin>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CallKind {
    Lock,
    Renew,
    Admin,
}

/// Where a call runs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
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
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    /// False if fewer than `min_replicas` replicas confirmed the call's writes.
    pub(crate) is_replicated: bool,
}

/// Why a call has no reply.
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
pub(crate) enum Signal {
    /// The key is free, and this locker heads its queue with this rank.
    Wake(Key, Rank),
    /// Wake-ups have started or stopped arriving.
    Listening(bool),
    /// A connection ended, so the server may have lost keys.
    Disconnected,
}

impl CallKind {
    pub(crate) const ALL: [Self; 3] = [Self::Lock, Self::Renew, Self::Admin];

    pub(crate) fn of(action: &Action) -> Self {
        match action {
            Action::Release(_) | Action::SetRow(_) | Action::Acquire(_) => Self::Lock,
            Action::Renew(_) => Self::Renew,
            Action::Admin(_) => Self::Admin,
        }
    }
}

impl Call {
    pub(crate) fn empty(kind: CallKind) -> Self {
        match kind {
            CallKind::Lock => Self::Lock { releases: vec![], rows: vec![], acquires: vec![] },
            CallKind::Renew => Self::Renew(vec![]),
            CallKind::Admin => Self::Admin(vec![]),
        }
    }

    pub(crate) fn kind(&self) -> CallKind {
        match self {
            Self::Lock { .. } => CallKind::Lock,
            Self::Renew(_) => CallKind::Renew,
            Self::Admin(_) => CallKind::Admin,
        }
    }

    /// Adds an operation of this call's kind, and returns its position in the order of running.
    pub(crate) fn add(&mut self, Op { keys, action }: Op) -> usize {
        fn push<A>(ops: &mut Vec<Op<A>>, keys: Keys, action: A) -> usize {
            ops.push(Op { keys, action });
            ops.len() - 1
        }
        match (self, action) {
            (Self::Lock { releases, .. }, Action::Release(action)) => push(releases, keys, action),
            (Self::Lock { releases, rows, .. }, Action::SetRow(action)) => {
                releases.len() + push(rows, keys, action)
            }
            (Self::Lock { releases, rows, acquires }, Action::Acquire(action)) => {
                releases.len() + rows.len() + push(acquires, keys, action)
            }
            (Self::Renew(ops), Action::Renew(action)) => push(ops, keys, action),
            (Self::Admin(ops), Action::Admin(action)) => push(ops, keys, action),
            (call, action) => unreachable!("{action:?} is not for a {:?} call", call.kind()),
        }
    }

    /// The operations, in the order of running.
    pub(crate) fn into_ops(self) -> impl Iterator<Item = Op> {
        fn untyped<A>(ops: Vec<Op<A>>, wrap: fn(A) -> Action) -> impl Iterator<Item = Op> {
            ops.into_iter().map(move |Op { keys, action }| Op { keys, action: wrap(action) })
        }
        let (releases, rows, acquires, renewals, admin) = match self {
            Self::Lock { releases, rows, acquires } => (releases, rows, acquires, vec![], vec![]),
            Self::Renew(ops) => (vec![], vec![], vec![], ops, vec![]),
            Self::Admin(ops) => (vec![], vec![], vec![], vec![], ops),
        };
        untyped(releases, Action::Release)
            .chain(untyped(rows, Action::SetRow))
            .chain(untyped(acquires, Action::Acquire))
            .chain(untyped(renewals, Action::Renew))
            .chain(untyped(admin, Action::Admin))
    }

    /// Every operation's keys, in the order of running.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        fn keys<A>(ops: &[Op<A>]) -> impl Iterator<Item = &Keys> {
            ops.iter().map(|op| &op.keys)
        }
        let (releases, rows, acquires, renewals, admin): (&[_], &[_], &[_], &[_], &[_]) = match self
        {
            Self::Lock { releases, rows, acquires } => (releases, rows, acquires, &[], &[]),
            Self::Renew(ops) => (&[], &[], &[], ops, &[]),
            Self::Admin(ops) => (&[], &[], &[], &[], ops),
        };
        let lock = keys(releases).chain(keys(rows)).chain(keys(acquires));
        lock.chain(keys(renewals)).chain(keys(admin)).flat_map(|keys| keys.iter())
    }

    /// The shortest TTL that it sets, if it has writes that a failover must not undo.
    pub(crate) fn shortest_ttl(&self) -> Option<Duration> {
        match self {
            Self::Lock { acquires, .. } => acquires.iter().map(|op| op.action.ttl).min(),
            Self::Renew(ops) => ops.iter().map(|op| op.action.ttl).min(),
            Self::Admin(ops) => (ops.iter())
                .filter_map(|op| match op.action {
                    Admin::Mark { ttl, .. } => Some(ttl),
                    _ => None,
                })
                .min(),
        }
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
