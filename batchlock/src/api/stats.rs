use std::time::Duration;

use parking_lot::Mutex;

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

pub(crate) type SharedStats = Mutex<Stats>;

impl Stats {
    /// Requests that hold their keys now.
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
