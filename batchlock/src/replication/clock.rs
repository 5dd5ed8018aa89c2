//! Estimates the store's clock, which gives every locker's waiters their priorities.
//!
//! A quorum or a cluster has several clocks. Every locker follows the one that is furthest ahead,
//! so that all servers put the waiters in the same order.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::protocol::{Priority, ServerId, StoreId};

pub(crate) struct StoreClock {
    epoch: Instant,
    /// The estimate of the store's time at `epoch`, in µs since 1970.
    offset: i64,
    /// The same estimate for each server whose clock has been read.
    offsets: HashMap<(StoreId, ServerId), i64>,
}

impl StoreClock {
    /// `estimate` is used until a server's clock has been read.
    pub(crate) fn new(now: Instant, estimate: Duration) -> Self {
        Self { epoch: now, offset: estimate.as_micros() as i64, offsets: HashMap::default() }
    }

    /// The store's time since 1970.
    pub(crate) fn time(&self, now: Instant) -> Duration {
        Duration::from_micros((self.offset + self.elapsed(now)).max(0) as u64)
    }

    pub(crate) fn has_been_read(&self) -> bool {
        !self.offsets.is_empty()
    }

    /// A server read `clock` at some time between `sent` and `now`. The estimate moves only as far
    /// as that requires, so a slow reply cannot spoil a good estimate.
    pub(crate) fn correct(
        &mut self,
        server: (StoreId, ServerId),
        clock: u64,
        sent: Instant,
        now: Instant,
    ) {
        let clock = clock.min(Priority::PASSING_OFFSET as u64) as i64;
        let (least, most) = (clock - self.elapsed(now), clock - self.elapsed(sent));
        let offset = self.offsets.entry(server).or_insert(self.offset);
        *offset = (*offset).max(least).min(most);
        self.offset = self.offsets.values().copied().max().unwrap_or(least);
    }

    /// Forgets the clocks of the servers that are no longer primaries.
    pub(crate) fn retain_servers(&mut self, is_primary: impl Fn(ServerId) -> bool) {
        self.offsets.retain(|(_, server), _| is_primary(*server));
    }

    fn elapsed(&self, at: Instant) -> i64 {
        (at - self.epoch).as_micros() as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_wrong_local_clock_gives_way_to_the_servers() {
        let now = Instant::now();
        for local in [SECOND, 9000 * SECOND] {
            let mut clock = StoreClock::new(now, local);
            clock.correct(Default::default(), 500_000_000, now, now);
            assert_eq!(clock.time(now + SECOND), 501 * SECOND);
        }
    }

    #[test]
    fn a_quorum_goes_by_its_fastest_clock_whoever_spoke_last() {
        let now = Instant::now();
        let mut clock = StoreClock::new(now, 9000 * SECOND);
        for (member, seconds) in [(0, 500), (1, 700), (2, 600), (0, 500)] {
            clock.correct((StoreId(member), ServerId(0)), seconds * 1_000_000, now, now);
        }
        assert_eq!(clock.time(now), 700 * SECOND);
    }

    #[test]
    fn a_slow_reply_leaves_a_good_estimate_alone() {
        let now = Instant::now();
        let mut clock = StoreClock::new(now, 500 * SECOND);
        clock.correct(Default::default(), 500_000_100, now, now + 2 * SECOND);
        assert_eq!(clock.time(now + 2 * SECOND), 502 * SECOND);
    }
}
