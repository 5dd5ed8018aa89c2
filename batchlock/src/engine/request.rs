//! What a caller asks the engine for.

use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::input::keys::{Key, Keys};
use crate::store::{Label, Token, Ways};

/// Names a request for its whole life. A nested request has a higher one than its ancestors.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct RequestId(pub(crate) u64);

impl RequestId {
    /// No request has it. It stands for the locker, as the user of the leases that it keeps.
    pub(crate) const KEEPER: Self = Self(0);
}

/// The requests whose bodies enclose a request.
#[derive(Clone, Default)]
pub(crate) struct Ancestors(Option<Arc<Ancestor>>);

struct Ancestor {
    id: RequestId,
    /// The one key that it lends, if its guard was split.
    only: Option<Key>,
    outer: Ancestors,
}

impl Ancestors {
    /// These, and `id` within them.
    pub(crate) fn with(self, id: RequestId, only: Option<Key>) -> Self {
        Self(Some(Arc::new(Ancestor { id, only, outer: self })))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Innermost first, since that is usually the lender.
    pub(super) fn iter(&self) -> impl Iterator<Item = (RequestId, Option<&Key>)> {
        let all = std::iter::successors(self.0.as_deref(), |inner| inner.outer.0.as_deref());
        all.map(|ancestor| (ancestor.id, ancestor.only.as_ref()))
    }

    /// Those that would lend `key` if they had it.
    pub(super) fn lending(&self, key: &Key) -> impl Iterator<Item = RequestId> {
        self.iter().filter(move |(_, only)| only.is_none_or(|only| only == key)).map(|(id, _)| id)
    }
}

/// The bodies that were running on a request's thread when it was made.
#[derive(Clone, Default)]
pub(crate) struct Nesting {
    pub(crate) ancestors: Ancestors,
    /// The outer ancestors that do not await the request, as when rayon runs another job on top of a
    /// body. They lend only keys that they read, to a request that also reads them.
    pub(crate) unrelated: Ancestors,
    /// The outer ancestors that are beneath blocking code. They lend nothing.
    pub(crate) sealed: Ancestors,
}

/// Names a thread or a task. The futures on it all stand still while one of them blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Executor(pub(crate) u64);

/// How a request's caller depends on an executor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caller {
    /// It depends on none that is known.
    Free,
    /// It awaits a guard there. Once it has that, it may send it anywhere.
    Awaits(Executor),
    /// It awaits its keys there, and then runs a body there.
    Runs(Executor),
    /// It blocks the executor until it has its keys.
    Blocks(Executor),
}

pub(crate) struct Request {
    pub(crate) keys: Keys,
    pub(crate) ways: Ways,
    pub(crate) goal: Goal,
    pub(crate) options: Options,
    pub(crate) nesting: Nesting,
    pub(crate) caller: Caller,
    /// Whether the caller wants to hear of each refusal.
    pub(crate) is_verbose: bool,
}

/// Only a request for all its keys has any ways, borrows, or waits for a holder.
#[derive(Clone, Debug)]
pub(crate) enum Goal {
    All,
    /// The first free ones of its keys, in this order.
    Any {
        order: Keys,
        at_most: usize,
    },
    /// All, from the detached lease of this owner.
    Resume(Arc<str>),
}

impl Request {
    pub(crate) fn is_nested(&self) -> bool {
        !self.nesting.ancestors.is_empty()
    }

    /// Otherwise it gives up at the first holder that it meets.
    pub(super) fn may_wait(&self) -> bool {
        matches!(self.goal, Goal::All) && !self.options.wait.is_zero()
    }

    /// The ancestors that it may borrow from.
    pub(super) fn lenders(&self) -> &Ancestors {
        static NOBODY: Ancestors = Ancestors(None);
        if matches!(self.goal, Goal::All) { &self.nesting.ancestors } else { &NOBODY }
    }
}

/// How a request ends.
#[derive(Default)]
pub(crate) struct Ending {
    /// Its holder may have seen a loss before the engine did.
    pub(crate) loss: Option<Error>,
    /// One guard of a split hold ends: its key, and an id for the result.
    pub(crate) part: Option<(Key, RequestId)>,
    /// The keys stay locked, under this token and for this long.
    pub(crate) detach: Option<(Token, Duration)>,
}

impl Ending {
    /// What names the result, when `hold` ends like this.
    pub(crate) fn result_id(&self, hold: RequestId) -> RequestId {
        self.part.as_ref().map_or(hold, |(_, id)| *id)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_hold: Option<Duration>,
    /// At most a third of the lease, and zero if there is a `max_hold`.
    pub(crate) keep: Duration,
    pub(crate) label: Label,
}
