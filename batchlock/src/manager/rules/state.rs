//! The lock manager's state.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::purpose::Purpose;
use crate::manager::backoff::Backoff;
use crate::manager::deadlocks::Deadlocks;
use crate::manager::fast_path::FastPath;
use crate::manager::holds::Holds;
use crate::manager::leases::Leases;
use crate::manager::lock_table::LockTable;
use crate::manager::output::{Output, Outputs};
use crate::manager::pickers::Pickers;
use crate::manager::pools::Pools;
use crate::manager::priority::Priorities;
use crate::manager::request::Executor;
use crate::manager::waiter::{Retry, Waiters};
use crate::protocol::{Probe, RequestId, Token, WantedKeys};
use crate::replication::ReplicatedStore;

pub(crate) struct ManagerSettings {
    /// The least time for which a batch stays in all its queues, once it has joined them.
    pub(crate) least_stay: Duration,
    pub(crate) backoff: Backoff,
    /// Seeds the jitter of the backoff.
    pub(crate) seed: u64,
}

/// Decides who holds and who waits.
///
/// **Invariant.** Between inputs the manager is settled: no timer is due, no result is unread, and
/// no waiter could move.
pub(crate) struct Manager {
    pub(super) fast_path: FastPath,
    pub(super) table: LockTable,
    pub(super) waiters: Waiters,
    pub(super) pickers: Pickers,
    pub(super) pools: Pools,
    /// For each executor that a blocking request has stopped, that request.
    pub(super) blocked_executors: HashMap<Executor, RequestId>,
    /// The waiter of each bid.
    pub(super) bidders: HashMap<Token, RequestId>,
    pub(super) holds: Holds,
    pub(super) leases: Leases,
    pub(super) deadlocks: Deadlocks,
    /// The probes that have come. They are looked at last, when every hold that has run out is lost.
    pub(super) probes: VecDeque<(Arc<Probe>, WantedKeys)>,
    pub(super) store: ReplicatedStore<Purpose>,
    pub(super) priorities: Priorities,
    pub(super) retry: Retry,
    pub(super) outputs: Outputs,
    pub(super) least_stay: Duration,
    pub(super) now: Instant,
    pub(super) is_closing: bool,
    pub(super) warn_of_slow_close_at: Option<Instant>,
}

impl Manager {
    pub(crate) fn new(
        store: ReplicatedStore<Purpose>,
        settings: ManagerSettings,
        now: Instant,
    ) -> Self {
        Self {
            fast_path: FastPath::default(),
            table: LockTable::default(),
            waiters: Waiters::default(),
            pickers: Pickers::default(),
            pools: Pools::default(),
            blocked_executors: HashMap::default(),
            bidders: HashMap::default(),
            holds: Holds::default(),
            leases: Leases::new(now),
            deadlocks: Deadlocks::new(store.identity().id.as_str().into(), now),
            probes: VecDeque::new(),
            store,
            priorities: Priorities::default(),
            retry: Retry::new(settings.backoff, settings.seed),
            outputs: Outputs::new(),
            least_stay: settings.least_stay,
            now,
            is_closing: false,
            warn_of_slow_close_at: None,
        }
    }

    pub(super) fn output(&mut self, id: RequestId, output: Output) {
        self.outputs.extend(self.pools.filter(id, output, self.now).map(|output| (id, output)));
    }
}

#[cfg(test)]
impl Manager {
    /// Checks each component's invariant, and that the components agree.
    pub(crate) fn check(&self) {
        self.leases.check(&self.table.check(), self.now);
        self.fast_path.check(|key| self.table.is_claimed(key));
        self.holds.check(&self.leases, self.now);
        assert_eq!(self.waiters.check(&self.table), self.store.check());
        assert_eq!(self.bidders, self.waiters.bidders().collect(), "a bid was forgotten");
        self.pools.check();
        self.pickers.check(&self.waiters);
        self.deadlocks.check(&self.waiters);
        assert!(self.deadline().is_none_or(|deadline| self.now < deadline), "a timer is due");
        let is_unused = self.waiters.is_empty() && self.holds.is_empty() && !self.has_work();
        assert!(!is_unused || self.table.is_empty(), "the table has leaked a key");
    }

    pub(crate) fn components(&self) -> (&LockTable, &Holds, &Leases) {
        (&self.table, &self.holds, &self.leases)
    }

    /// The token under which a hold has `key`.
    pub(crate) fn token_of(&mut self, id: RequestId, key: &crate::protocol::Key) -> Token {
        self.fast_path.get(id).map_or_else(|| self.table.lease_of(id, key), |record| record.token)
    }

    /// The stages in which requests have left the fast path.
    pub(crate) fn promotions(&self) -> impl Iterator<Item = &'static str> {
        self.fast_path.promotions.iter().copied()
    }

    pub(crate) fn now(&self) -> Instant {
        self.now
    }
}
