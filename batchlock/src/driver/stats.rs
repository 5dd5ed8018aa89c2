use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::support::{Counted, Function};

/// One locker's counts at one moment. They count requests, not keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub(crate) held: u64,
    pub(crate) waiting: u64,
    pub(crate) granted: u64,
    pub(crate) busy: u64,
    pub(crate) lost: u64,
    pub(crate) waited: Duration,
}

pub(crate) type SharedStats = Arc<Mutex<Stats>>;

/// Counts one request as held, in the stats and in the gauge, until it is dropped.
pub(crate) struct Holding {
    stats: SharedStats,
    _gauge: Counted,
}

impl Holding {
    pub(crate) fn new(shared: &SharedStats, function: Function) -> Self {
        let _gauge = function.holding();
        let mut stats = shared.lock();
        stats.held += 1;
        stats.granted += 1;
        Self { stats: shared.clone(), _gauge }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.stats.lock().held -= 1;
    }
}

impl Stats {
    /// Requests that hold their keys now. One that has lost them does not count, even if its body
    /// is still running.
    pub fn held(&self) -> u64 {
        self.held
    }

    /// Requests that are waiting for their keys now.
    pub fn waiting(&self) -> u64 {
        self.waiting
    }

    /// Requests granted so far.
    pub fn granted(&self) -> u64 {
        self.granted
    }

    /// Requests that have failed with [`Busy`](crate::ErrorKind::Busy) so far.
    pub fn busy(&self) -> u64 {
        self.busy
    }

    /// Granted requests that have lost their lock so far.
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// The total time that requests waited before they were granted, failed or were cancelled.
    pub fn waited(&self) -> Duration {
        self.waited
    }
}
