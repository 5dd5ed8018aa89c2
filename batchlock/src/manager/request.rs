//! What a caller asks the manager for.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    Acquire, Capabilities, Error, Feature, IfRefused, Key, KeyMap, Keys, Label, Op, Priority,
    RequestId, RequestedModes, Result, Share, Take, Ticket, Token, keys, ttl_for,
};

/// The requests whose bodies enclose a request.
#[derive(Clone, Default)]
pub(crate) struct Ancestors(Option<Arc<Ancestor>>);

struct Ancestor {
    id: RequestId,
    /// If its guard was split, the one key that it lends.
    only: Option<Key>,
    outer: Ancestors,
}

impl Ancestors {
    /// These ancestors, with `id` inside them.
    pub(crate) fn with(self, id: RequestId, only: Option<Key>) -> Self {
        Self(Some(Arc::new(Ancestor { id, only, outer: self })))
    }

    /// These ancestors, with all of `inner` inside them.
    pub(crate) fn with_all(self, inner: &Self) -> Self {
        if self.is_empty() {
            return inner.clone();
        }
        let outermost_first = Vec::from_iter(inner.iter()).into_iter().rev();
        outermost_first.fold(self, |outer, (id, only)| outer.with(id, only.cloned()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The ancestors, innermost first, because that one is usually the lender.
    pub(super) fn iter(&self) -> impl Iterator<Item = (RequestId, Option<&Key>)> {
        let all = std::iter::successors(self.0.as_deref(), |inner| inner.outer.0.as_deref());
        all.map(|ancestor| (ancestor.id, ancestor.only.as_ref()))
    }

    /// The ancestors that would lend `key` if they held it.
    pub(super) fn lending(&self, key: &Key) -> impl Iterator<Item = RequestId> {
        self.iter().filter(move |(_, only)| only.is_none_or(|only| only == key)).map(|(id, _)| id)
    }
}

impl Drop for Ancestor {
    /// A recursive drop of a long chain would overflow the stack.
    fn drop(&mut self) {
        while let Some(mut outer) = self.outer.0.take().and_then(Arc::into_inner) {
            self.outer = std::mem::take(&mut outer.outer);
        }
    }
}

/// The bodies that were running on a request's thread when it was made.
#[derive(Clone, Default)]
pub(crate) struct Nesting {
    pub(crate) ancestors: Ancestors,
    /// The outer ancestors that do not await the request, as when rayon runs another job on top of
    /// a body. They lend only keys that they read, and only to a request that reads them too.
    pub(crate) unrelated: Ancestors,
    /// The outer ancestors that have blocking code between them and the request. They lend nothing.
    pub(crate) sealed: Ancestors,
}

/// Names a thread or a task. While one future blocks it, all its other futures stand still.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Executor(pub(crate) u64);

/// How a request's caller depends on an executor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caller {
    /// It depends on no known executor.
    Free,
    /// It awaits a guard on the executor, and may then send the guard anywhere.
    Awaits(Executor),
    /// It awaits its keys on the executor, and then runs a body there.
    Runs(Executor),
    /// It blocks the executor until it has its keys.
    Blocks(Executor),
}

#[derive(Clone)]
pub(crate) struct LockRequest {
    pub(crate) keys: Keys,
    pub(crate) modes: RequestedModes,
    pub(crate) goal: Goal,
    pub(crate) options: Options,
    pub(crate) nesting: Nesting,
    pub(crate) caller: Caller,
    /// Whether the caller wants to hear of each refusal.
    pub(crate) is_verbose: bool,
}

/// Which of its keys a request wants.
#[derive(Clone, Debug)]
pub(crate) enum Goal {
    All,
    /// Up to `at_most` keys: the first free ones of the `candidates`.
    Any {
        candidates: Keys,
        at_most: usize,
    },
    /// All the keys, taken over from this owner's detached lease.
    Resume(Arc<Ticket>),
}

impl LockRequest {
    pub(crate) fn is_nested(&self) -> bool {
        !self.nesting.ancestors.is_empty()
    }

    /// Whether it may be granted with no call to the store, because its keys are lent or kept.
    pub(crate) fn may_be_granted_locally(&self) -> bool {
        self.is_nested() || !self.options.keep.is_zero()
    }

    /// Whether it needs all its keys, and takes its turn for them. Only such a request waits for a
    /// holder, borrows keys, joins a lease, or uses kept keys.
    pub(super) fn is_ordinary(&self) -> bool {
        matches!(self.goal, Goal::All)
    }

    pub(super) fn is_picking(&self) -> bool {
        matches!(self.goal, Goal::Any { .. })
    }

    /// Whether it is ahead of every waiter, because its keys are already reserved for it.
    pub(super) fn goes_first(&self) -> bool {
        matches!(self.goal, Goal::Resume(_))
    }

    /// Whether it counts as older than it is, and may pass a queue, because it holds other keys.
    pub(super) fn has_head_start(&self) -> bool {
        !self.lenders().is_empty()
    }

    /// How long it waits for a holder.
    pub(super) fn wait(&self) -> Duration {
        if self.is_ordinary() { self.options.wait } else { Duration::ZERO }
    }

    /// The TTL that it asks the store for.
    pub(super) fn ttl(&self) -> Duration {
        ttl_for(self.options.lease, self.options.max_hold)
    }

    /// Whether its attempt can fail although one of its keys is free. A batch may be refused
    /// another key, and a resume may have a ticket that is used or has expired.
    pub(super) fn can_fail_on_a_free_key(&self) -> bool {
        self.keys.len() > 1 || self.goes_first()
    }

    /// Whether its refused attempt may stay open as a bid. A `keep` counts from when the attempt was
    /// sent, so a bid would use that time up.
    fn may_bid(&self) -> bool {
        let is_one_exclusive_key = self.keys.len() == 1 && self.modes.len() == 0;
        self.is_ordinary() && is_one_exclusive_key && self.options.keep.is_zero()
    }

    /// The ancestors from which it may borrow keys.
    pub(super) fn lenders(&self) -> &Ancestors {
        static NOBODY: Ancestors = Ancestors(None);
        if self.is_ordinary() { &self.nesting.ancestors } else { &NOBODY }
    }

    /// Whether it needs none of the manager's features, unless it meets another request.
    pub(super) fn is_plain(&self) -> bool {
        let Options { max_hold, keep, .. } = self.options;
        let is_exclusive = self.is_ordinary() && !self.keys.is_empty() && self.modes.len() == 0;
        is_exclusive && self.is_independent() && max_hold.is_none() && keep.is_zero()
    }

    /// Whether it is a try for one rate and nothing else, so that others like it can share its answer.
    pub(super) fn may_be_pooled(&self) -> bool {
        let is_one_rate = self.keys.len() == 1 && self.modes.has_rates();
        is_one_rate && self.options.wait.is_zero() && self.is_independent()
    }

    fn is_independent(&self) -> bool {
        !self.is_nested() && !matches!(self.caller, Caller::Blocks(_))
    }

    /// The acquire for the sorted `keys`. If it `is_last`, the request will not wait after a refusal.
    pub(super) fn acquire(
        &self,
        keys: Keys,
        shares: KeyMap<Share>,
        (token, priority): (Token, Priority),
        is_last: bool,
    ) -> Op<Acquire> {
        let (keys, take, priority) = match &self.goal {
            Goal::All => (keys, Take::All(shares), priority),
            Goal::Resume(ticket) => (keys, Take::From(ticket.clone(), shares), priority),
            Goal::Any { candidates, at_most } => {
                let in_order = keys::filter(candidates, |key| keys.binary_search(key).is_ok());
                (in_order, Take::Any(*at_most), Priority::LAST)
            }
        };
        let if_refused = match is_last {
            true => IfRefused::Leave,
            false if self.may_bid() => IfRefused::Bid,
            false => IfRefused::Enqueue,
        };
        let (ttl, label) = (self.ttl(), self.options.label.clone());
        Op { keys, action: Acquire { token, ttl, label, priority, if_refused, take } }
    }

    /// Fails if the request needs something that the store cannot do.
    pub(crate) fn check_support(&self, store: &Capabilities) -> Result<()> {
        store.check_lease(self.options.lease)?;
        match self.goal {
            Goal::Any { .. } => store.require(Feature::LockAny),
            Goal::Resume(_) => store.require(Feature::Detach),
            Goal::All if self.modes.len() > 0 => store.require(Feature::Shares),
            Goal::All if !self.options.keep.is_zero() => store.require(Feature::Keep),
            Goal::All => Ok(()),
        }
    }
}

/// Operations that take no lock.
pub(crate) struct AdminRequest {
    pub(crate) ops: Vec<Op>,
    /// A running body has made it, so it is served even while the locker is closing.
    pub(crate) is_from_a_body: bool,
}

/// How a request ends.
#[derive(Default)]
pub(crate) struct Ending {
    /// A loss that the holder has seen, perhaps before the manager did.
    pub(crate) loss: Option<Error>,
    /// Set if only one guard of a split hold ends: its key, and an id for its result.
    pub(crate) part: Option<(Key, RequestId)>,
    pub(crate) disposal: Disposal,
}

/// What becomes of a guard's keys when it ends.
#[derive(Clone, Copy, Default)]
pub(crate) enum Disposal {
    #[default]
    Release,
    /// The keys stay locked, under this new token and for this long.
    Detach(Token, Duration),
}

impl Ending {
    /// Whether a whole guard is released, and its holder knows of no loss.
    pub(super) fn is_plain(&self) -> bool {
        matches!(self, Self { loss: None, part: None, disposal: Disposal::Release })
    }

    /// The id under which the result of this ending is reported.
    pub(crate) fn result_id(&self, hold: RequestId) -> RequestId {
        self.part.as_ref().map_or(hold, |(_, id)| *id)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_hold: Option<Duration>,
    /// It is at most a third of the lease, and zero if there is a `max_hold`.
    pub(crate) keep: Duration,
    pub(crate) label: Label,
}

impl Options {
    /// [`Duration::MAX`] removes the limit.
    pub(crate) fn set_max_hold(&mut self, max_hold: Duration) {
        self.max_hold = (max_hold != Duration::MAX).then_some(max_hold);
    }
}
