//! Reads the clock of each of a cluster's primaries.
//!
//! Waiters get their priorities from the clock that is furthest ahead. Lockers agree on that clock
//! only if each knows every primary's, including those of primaries on which it never takes a key.
//!
//! An atomic slot migration moves a TTL as an absolute time, so a key expires early on a primary
//! whose clock is ahead. Every TTL is therefore lengthened by the greatest difference between them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::client::Redis;
use super::connect::address::Address;
use crate::protocol::{Call, Error, Fault, ServerId, Signal};

/// Two clocks drift apart by a few milliseconds in this time.
const PAUSE: Duration = Duration::from_secs(60);
/// Even the shortest lease has a margin for this much.
const HARMLESS_MICROS: i128 = 2000;
const NOTABLE_SPREAD: Duration = Duration::from_millis(250);
/// Beyond this, a crashed holder's keys would last too long to be of use.
const MAX_SPREAD: Duration = Duration::from_secs(600);

/// How far a primary's clock is ahead of this machine's, in µs, give or take `error`.
struct Reading<'a> {
    address: &'a Address,
    offset: i128,
    error: i128,
}

impl<'a> Reading<'a> {
    /// The primary's clock showed `micros` at some moment of the `trip`. The local clock is not read
    /// again, because a pause since the trip would pass for a difference between the primaries.
    fn new(address: &'a Address, micros: u64, trip: Range<Duration>) -> Self {
        let (sent, answered) = (trip.start.as_micros() as i128, trip.end.as_micros() as i128);
        let error = (answered - sent).abs() / 2;
        Self { address, offset: i128::from(micros) - (sent + answered) / 2, error }
    }
}

impl Redis {
    /// Reads the clocks every minute, and whenever the primaries change.
    pub(super) async fn follow_clocks(&self) {
        let mut changes = self.primaries.subscribe();
        loop {
            let _ = timeout(PAUSE, changes.changed()).await;
            // The first reading is part of the introduction, so that the first request can rely on
            // it.
            if self.introduced.initialized() {
                self.read_clocks().await;
            }
        }
    }

    /// A lone primary gives its time with each grant, so it is not asked.
    pub(super) async fn read_clocks(&self) {
        let primaries = self.primaries.borrow().clone();
        if primaries.len() > 1 {
            let readings =
                join_all(primaries.iter().map(|(id, it)| self.read_clock(*id, it))).await;
            self.note_spread(&readings);
        }
    }

    /// The call with its TTLs lengthened, if the clocks call for that.
    pub(super) fn allow_for_clocks(&self, call: &Call) -> Result<Option<Call>, Fault> {
        let spread = Duration::from_millis(self.clock_spread.millis.load(Relaxed));
        if spread > MAX_SPREAD && call.has_acquires() {
            return Err(Fault::Rejected(Error::rejected(self.clock_warning().unwrap_or_default())));
        }
        Ok((!spread.is_zero() && call.longest_ttl().is_some()).then(|| call.lengthened(spread)))
    }

    pub(super) fn clock_warning(&self) -> Option<String> {
        let harm = match Duration::from_millis(self.clock_spread.millis.load(Relaxed)) {
            spread if spread > MAX_SPREAD => {
                "so a lease could end early when a slot moves, and no lock is granted"
            }
            spread if spread > NOTABLE_SPREAD => "so a crashed holder's keys last that much longer",
            _ => return None,
        };
        Some(format!("{}, {harm}; synchronize the clocks", self.clock_spread.description.lock()))
    }

    /// A primary that could not be read may be the one that made the spread, so that is then kept.
    fn note_spread(&self, readings: &[Option<Reading>]) {
        let read = readings.iter().flatten();
        let (Some(ahead), Some(behind)) = (
            read.clone().max_by_key(|it| it.offset - it.error),
            read.min_by_key(|it| it.offset + it.error),
        ) else {
            return;
        };
        let (gap, error) = (ahead.offset - behind.offset, ahead.error + behind.error);
        let millis =
            if gap - error > HARMLESS_MICROS { (gap + error) as u64 / 1000 + 1 } else { 0 };
        if readings.iter().all(Option::is_some) || millis > self.clock_spread.millis.load(Relaxed) {
            *self.clock_spread.description.lock() = format!(
                "the clock of {} is {:.1} s ahead of the clock of {}",
                ahead.address,
                gap as f64 / 1e6,
                behind.address
            );
            self.clock_spread.millis.store(millis, Relaxed);
        }
    }

    async fn read_clock<'a>(&self, server: ServerId, address: &'a Address) -> Option<Reading<'a>> {
        let (reply, trip) = self.links.dialer.ask_timed(address, redis::cmd("TIME")).await.ok()?;
        let (seconds, micros): (u64, u64) = redis::from_redis_value(reply).ok()?;
        let micros = seconds.checked_mul(1_000_000)?.checked_add(micros)?;
        let round_trip = trip.end.saturating_sub(trip.start);
        self.signals.send(Signal::Clock { server, micros, round_trip });
        Some(Reading::new(address, micros, trip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_covers_the_true_offset_however_late_or_slow_its_trip_was() {
        let (address, ahead) = (Address::Unix("socket".into()), 1_000_000);
        for (sent, read, answered) in [(0, 0, 100), (0, 9000, 9000), (50_000, 50_040, 50_100)] {
            let trip = Duration::from_micros(sent)..Duration::from_micros(answered);
            let reading = Reading::new(&address, read + ahead, trip);
            assert_eq!(reading.error, i128::from(answered - sent) / 2);
            assert!((reading.offset - i128::from(ahead)).abs() <= reading.error);
        }
    }
}
