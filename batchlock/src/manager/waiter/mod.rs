//! A *waiter* is a request that has not been granted yet.
//!
//! **Invariant.** A waiter makes one attempt at a time, and claims keys only during that attempt.
//! So a batch that waits holds nothing.

mod deadline;
mod outage;
mod queueing;
mod reports;
mod retry;
mod state;
#[cfg(test)]
mod tests;

#[cfg(test)]
use std::collections::BTreeSet;
use std::time::Instant;

use foldhash::HashMap;

pub(crate) use self::retry::{MAX_POLL_PAUSE, Retry};
pub(crate) use self::state::{LocalWaiter, Phase};
#[cfg(test)]
use super::lock_table::LockTable;
use super::request::LockRequest;
use crate::protocol::RequestId;
use crate::support::{Timer, Timers};
#[cfg(test)]
use crate::transport::BacklogPlace;

/// The waiters that are *parked*. A waiter is taken out to be worked on, and parked again if it
/// still waits.
#[derive(Default)]
pub(super) struct Waiters {
    parked: HashMap<RequestId, (Box<LocalWaiter>, Timer)>,
    timers: Timers<RequestId>,
}

impl Waiters {
    pub(super) fn park(&mut self, waiter: Box<LocalWaiter>, now: Instant) {
        let (id, mut timer) = (waiter.id(), Timer::default());
        self.timers.set(&id, &mut timer, waiter.next_timer(now));
        self.parked.insert(id, (waiter, timer));
    }

    /// Takes out a waiter, if the request is still waiting.
    pub(super) fn try_take(&mut self, id: RequestId) -> Option<Box<LocalWaiter>> {
        let (waiter, mut timer) = self.parked.remove(&id)?;
        self.timers.set(&id, &mut timer, None);
        Some(waiter)
    }

    pub(super) fn take(&mut self, id: RequestId) -> Box<LocalWaiter> {
        self.try_take(id).expect("only a parked waiter is named by a queue or a timer")
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<Box<LocalWaiter>> {
        Some(self.take(self.timers.due(now)?))
    }

    /// The waiters that no body encloses, oldest first.
    pub(super) fn outermost(&self) -> Vec<RequestId> {
        let outermost = self.parked.iter().filter(|(_, (waiter, _))| !waiter.request.is_nested());
        let mut ids: Vec<_> = outermost.map(|(id, _)| *id).collect();
        ids.sort_unstable();
        ids
    }

    pub(super) fn request(&self, id: RequestId) -> &LockRequest {
        &self.parked[&id].0.request
    }

    pub(super) fn is_awaiting_room(&self, id: RequestId) -> bool {
        matches!(self.parked[&id].0.phase(), Phase::AwaitingRoom(_))
    }

    pub(super) fn is_picking(&self, id: RequestId) -> bool {
        self.parked[&id].0.request.is_picking()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }
}

#[cfg(test)]
impl Waiters {
    pub(super) fn is_attempting(&self, id: RequestId) -> bool {
        matches!(self.parked[&id].0.phase(), Phase::Attempting(..))
    }

    pub(super) fn bidders(&self) -> impl Iterator<Item = (crate::protocol::Token, RequestId)> {
        let waiters = self.parked.values().map(|(waiter, _)| waiter);
        waiters.filter(|it| it.bid.is_some()).map(|it| (it.token, it.id()))
    }

    pub(super) fn behind_pickers(&self) -> impl Iterator<Item = RequestId> {
        let waiters = self.parked.values().map(|(waiter, _)| waiter);
        waiters.filter(|it| matches!(it.phase(), Phase::BehindPickers)).map(|it| it.id())
    }

    /// Checks that something will bring each waiter up again: a result, or its queue. Returns those
    /// that wait for room.
    pub(super) fn check(&self, table: &LockTable) -> BTreeSet<BacklogPlace> {
        for (id, (waiter, _)) in &self.parked {
            let is_idle = matches!(waiter.phase(), Phase::Idle);
            assert!(!is_idle || table.is_queued(*id), "{id:?} is stranded");
        }
        self.timers.check(self.parked.iter().map(|(id, (_, timer))| (id, timer)));
        let place =
            |phase: &Phase| if let Phase::AwaitingRoom(it) = phase { Some(*it) } else { None };
        self.parked.values().filter_map(|(waiter, _)| place(waiter.phase())).collect()
    }
}
