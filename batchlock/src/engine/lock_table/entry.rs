//! What the table knows of one key.

use std::collections::BTreeSet;
use std::time::Instant;

use smallvec::SmallVec;

use crate::Holder;
use crate::engine::request::RequestId;
use crate::engine::ticket::Ticket;
use crate::engine::timers::Timer;
use crate::store::{Rank, Token};

#[derive(Default)]
pub(super) struct Entry {
    /// The last claim uses the key. Under it lie its lenders', and under those, lost ones.
    pub(super) claims: SmallVec<[Claim; 1]>,
    /// Boxed, because most keys never have one.
    pub(super) queue: Option<Box<Queue>>,
    /// A wake-up has come since the latest attempt on this key began.
    pub(super) is_woken: bool,
}

/// One request's use of one key, from the start of its attempt to the end of its hold.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) request: RequestId,
    /// The token on the key: the request's own, unless it borrows.
    pub(super) token: Token,
    pub(super) fence: u64,
    pub(super) is_granted: bool,
    pub(super) is_lost: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) waiters: BTreeSet<Ticket>,
    /// Those whose answer or warning is due, and depends on the attempt on this key.
    pub(super) watchers: BTreeSet<Ticket>,
    pub(super) refusal: Option<Refusal>,
    pub(super) retry: Timer,
}

/// The store's latest no. It answers for the whole queue, so many waiters cost no more than one.
pub(in crate::engine) struct Refusal {
    pub(in crate::engine) rank: Rank,
    pub(in crate::engine) holder: Option<Holder>,
    pub(in crate::engine) asked_at: Instant,
}

impl Entry {
    /// The live claim that uses the key now.
    pub(super) fn user(&self) -> Option<Claim> {
        self.claims.last().copied().filter(|claim| !claim.is_lost)
    }

    pub(super) fn position(&self, request: RequestId) -> usize {
        let position = self.claims.iter().rposition(|claim| claim.request == request);
        position.expect("a request has a claim on each of its keys")
    }

    pub(super) fn queue_mut(&mut self) -> &mut Queue {
        self.queue.get_or_insert_default()
    }

    /// Oldest first, after the nested ones.
    pub(super) fn waiters(&self) -> impl Iterator<Item = Ticket> {
        self.queue.iter().flat_map(|queue| &queue.waiters).copied()
    }

    pub(super) fn refusal(&self) -> Option<&Refusal> {
        self.queue.as_ref()?.refusal.as_ref()
    }

    pub(super) fn release_watchers(&mut self, ready: &mut BTreeSet<Ticket>) {
        if let Some(queue) = &mut self.queue {
            ready.extend(std::mem::take(&mut queue.watchers));
        }
    }
}
