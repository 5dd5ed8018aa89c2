//! Tickets order waiters across processes, so they are timed by the server's clock. Of the
//! several clocks in a quorum or a cluster, every locker goes by the one that is furthest ahead.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::request::RequestId;
use crate::store::{Member, Rank, ServerId};

/// A nested request holds other keys while it waits, so it counts as this much older.
pub(super) const HEAD_START: Duration = Duration::from_secs(1);
/// A clock correction smaller than this never reorders one locker's own requests.
const SMALL_CORRECTION_MICROS: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub(super) rank: Rank,
    pub(super) id: RequestId,
}

impl Ticket {
    pub(super) const FIRST: Self = Self { rank: Rank(i64::MIN), id: RequestId(0) };

    /// Behind every waiter.
    pub(super) const LAST_RANK: Rank = Rank(Rank::PASSING_OFFSET);

    /// Ahead of every waiter, even those that pass the rest.
    pub(super) const FOREMOST_RANK: Rank = Rank(-Rank::PASSING_OFFSET);

    pub(super) fn foremost(id: RequestId) -> Self {
        Self { rank: Self::FOREMOST_RANK, id }
    }

    /// The ticket that passes every waiter but the older ones of its kind.
    pub(super) fn passing(self) -> Self {
        Self {
            rank: Rank(self.rank.0 + HEAD_START.as_micros() as i64 - Rank::PASSING_OFFSET),
            ..self
        }
    }
}

pub(super) struct Tickets {
    epoch: Instant,
    /// The estimate of the server's time at `epoch`, in µs.
    offset: i64,
    /// Likewise for each server that has said.
    offsets: HashMap<(Member, ServerId), i64>,
    last_start: i64,
}

impl Tickets {
    pub(super) fn new(now: Instant, clock: Duration) -> Self {
        Self {
            epoch: now,
            offset: clock.as_micros() as i64,
            offsets: HashMap::default(),
            last_start: 0,
        }
    }

    pub(super) fn issue(&mut self, id: RequestId, nested: bool, now: Instant) -> Ticket {
        let mut start = self.server_time(now).as_micros() as i64;
        if self.last_start - start < SMALL_CORRECTION_MICROS {
            start = start.max(self.last_start + 1);
        }
        self.last_start = start;
        Ticket { rank: Rank(start - if nested { HEAD_START.as_micros() as i64 } else { 0 }), id }
    }

    /// An estimate of the server's time since 1970.
    pub(super) fn server_time(&self, now: Instant) -> Duration {
        Duration::from_micros((self.offset + self.elapsed(now)).max(0) as u64)
    }

    /// Until then the estimate is only this machine's own time.
    pub(super) fn has_heard_a_clock(&self) -> bool {
        !self.offsets.is_empty()
    }

    /// A server read `clock` between `sent` and `now`. The estimate moves only as far as that
    /// requires, so a slow reply cannot spoil a good one.
    pub(super) fn correct(
        &mut self,
        server: (Member, ServerId),
        clock: u64,
        sent: Instant,
        now: Instant,
    ) {
        let clock = clock.min(Rank::PASSING_OFFSET as u64) as i64;
        let (least, most) = (clock - self.elapsed(now), clock - self.elapsed(sent));
        let offset = self.offsets.entry(server).or_insert(self.offset);
        *offset = (*offset).max(least).min(most);
        self.offset = self.offsets.values().copied().max().unwrap_or(least);
    }

    /// Forgets the clocks of the servers that are no longer primaries.
    pub(super) fn retain_servers(&mut self, is_primary: impl Fn(ServerId) -> bool) {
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
            let mut tickets = Tickets::new(now, local);
            tickets.issue(RequestId(1), false, now);
            tickets.correct(Default::default(), 500_000_000, now, now);
            assert_eq!(tickets.issue(RequestId(2), false, now + SECOND).rank, Rank(501_000_000));
        }
    }

    #[test]
    fn a_quorum_goes_by_its_fastest_clock_whoever_spoke_last() {
        let now = Instant::now();
        let mut tickets = Tickets::new(now, 9000 * SECOND);
        for (member, seconds) in [(0, 500), (1, 700), (2, 600), (0, 500)] {
            tickets.correct((Member(member), ServerId(0)), seconds * 1_000_000, now, now);
        }
        assert_eq!(tickets.server_time(now), 700 * SECOND);
    }

    #[test]
    fn a_slow_reply_leaves_a_good_estimate_alone() {
        let now = Instant::now();
        let mut tickets = Tickets::new(now, 500 * SECOND);
        tickets.correct(Default::default(), 500_000_100, now, now + 2 * SECOND);
        assert_eq!(tickets.issue(RequestId(1), false, now + 2 * SECOND).rank, Rank(502_000_000));
    }
}
