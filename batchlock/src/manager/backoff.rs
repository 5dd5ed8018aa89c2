use std::time::Duration;

/// The pause between attempts when no wake-up can come.
///
/// That is when the holder is not a batchlock locker, or pub/sub is denied or down. The default
/// is exponential from 5 to 100 ms.
///
/// A pause is at least 1 ms and at most 400 ms, and it ends early when the holder's TTL does.
#[derive(Clone, Copy, Debug)]
pub struct Backoff(Curve);

#[derive(Clone, Copy, Debug)]
enum Curve {
    Linear { first: Duration, step: Duration },
    Exponential { first: Duration, max: Duration },
}

impl Backoff {
    /// The same pause every time.
    pub const fn fixed(pause: Duration) -> Self {
        Self::incrementing(pause, Duration::ZERO)
    }

    /// `first`, then longer by `step` each time.
    pub const fn incrementing(first: Duration, step: Duration) -> Self {
        Self(Curve::Linear { first, step })
    }

    /// `first`, then doubling up to `max`. Jitter shortens each pause by up to a quarter.
    pub const fn exponential(first: Duration, max: Duration) -> Self {
        Self(Curve::Exponential { first, max })
    }

    /// The pause after a refusal, when the request has had `earlier` refusals before it.
    pub(crate) fn pause(self, earlier: u32, rng: &mut fastrand::Rng) -> Duration {
        const MIN: Duration = Duration::from_millis(1);
        let pause = match self.0 {
            Curve::Linear { first, step } => first.saturating_add(step.saturating_mul(earlier)),
            Curve::Exponential { first, max } => {
                let full = first.max(MIN).saturating_mul(2u32.saturating_pow(earlier)).min(max);
                full - full / 400 * rng.u32(..=100)
            }
        };
        pause.max(MIN)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(5), Duration::from_millis(100))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn pauses(backoff: Backoff) -> [Duration; 4] {
        let mut rng = fastrand::Rng::with_seed(1);
        [0, 1, 2, u32::MAX].map(|earlier| backoff.pause(earlier, &mut rng))
    }

    #[test]
    fn linear_curves_are_exact() {
        assert_eq!(pauses(Backoff::fixed(7 * MS)), [7 * MS; 4]);
        assert_eq!(pauses(Backoff::incrementing(MS, 3 * MS))[..3], [MS, 4 * MS, 7 * MS]);
    }

    #[test]
    fn the_default_doubles_to_its_limit_with_jitter() {
        for (pause, full) in pauses(Backoff::default()).into_iter().zip([5, 10, 20, 100]) {
            assert!((full * MS * 3 / 4..=full * MS).contains(&pause), "{pause:?} for {full}");
        }
    }

    #[test]
    fn extremes_neither_spin_nor_overflow() {
        assert_eq!(pauses(Backoff::fixed(Duration::ZERO)), [MS; 4]);
        assert_eq!(pauses(Backoff::incrementing(Duration::MAX, Duration::MAX))[3], Duration::MAX);
        assert!(pauses(Backoff::exponential(Duration::MAX, Duration::MAX))[3] > MS);
    }
}
