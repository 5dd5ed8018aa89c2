//! How long the machine has been suspended. `Instant` does not count that time on Linux or macOS,
//! but a lease runs down in Redis meanwhile.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;

/// Without a suspension, the two clocks never differ by as much as this.
const NOISE: Duration = Duration::from_millis(1);

/// Compares `Instant` with a clock that counts suspension.
struct Suspension {
    start: (Instant, Duration),
    micros: AtomicU64,
}

/// Returns the time now, and the total suspension that it leaves out since the first call.
pub(super) fn read() -> (Instant, Duration) {
    // A `OnceBox` takes no lock, so a `fork` cannot leave it locked.
    static SUSPENSION: OnceBox<Suspension> = OnceBox::new();
    // The two clocks are read in opposite orders here and on the next line. A pause between two
    // readings can then never look like a suspension.
    let suspension = SUSPENSION.get_or_init(|| Suspension::new(Instant::now(), uptime()).into());
    let (uptime, now) = (uptime(), Instant::now());
    (now, suspension.update(uptime, now))
}

impl Suspension {
    fn new(now: Instant, uptime: Duration) -> Self {
        Self { start: (now, uptime), micros: AtomicU64::new(0) }
    }

    /// Returns the total suspension so far, which never shrinks.
    fn update(&self, uptime: Duration, now: Instant) -> Duration {
        let found = uptime.saturating_sub(self.start.1 + (now - self.start.0));
        let known = Duration::from_micros(self.micros.load(Relaxed));
        if found < known + NOISE {
            return known;
        }
        self.micros.fetch_max(found.as_micros() as u64, Relaxed);
        Duration::from_micros(self.micros.load(Relaxed))
    }
}

/// The time since the machine started, including suspensions. On systems other than Linux, the
/// monotonic clock counts them if any clock does.
#[cfg(unix)]
fn uptime() -> Duration {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    use rustix::time::ClockId::Boottime as CLOCK;
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    use rustix::time::ClockId::Monotonic as CLOCK;
    rustix::time::clock_gettime(CLOCK).try_into().unwrap_or_default()
}

/// On Windows, `Instant` counts suspension itself.
#[cfg(not(unix))]
fn uptime() -> Duration {
    Duration::ZERO
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_that_only_the_uptime_counted_is_a_suspension_and_noise_is_not() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let suspension = Suspension::new(start, ms(500));
        let after = |uptime, awake| suspension.update(ms(500) + uptime, start + awake);
        assert_eq!(after(ms(10) + NOISE / 2, ms(10)), ms(0));
        assert_eq!(after(ms(60_020), ms(20)), ms(60_000));
        assert_eq!(after(ms(60_030), ms(900)), ms(60_000), "a pause between the readings");
        assert_eq!(after(ms(62_000), ms(1000)), ms(61_000));
    }
}
