//! How long a refusal lasts, if no wake-up ends it.

use std::time::Duration;

use crate::Backoff;
use crate::store::{Occupant, record};

pub(in crate::engine) struct Retry {
    refresh: Duration,
    backoff: Backoff,
    /// Whether wake-ups are arriving.
    is_listening: bool,
    rng: fastrand::Rng,
}

impl Retry {
    pub(in crate::engine) fn new(refresh: Duration, backoff: Backoff, seed: u64) -> Self {
        Self { refresh, backoff, is_listening: false, rng: fastrand::Rng::with_seed(seed) }
    }

    pub(in crate::engine) fn set_listening(&mut self, is_listening: bool) {
        self.is_listening = is_listening;
    }

    pub(in crate::engine) fn pause(
        &mut self,
        earlier_refusals: u32,
        occupant: Option<&Occupant>,
    ) -> Duration {
        let will_wake =
            occupant.is_none_or(|occupant| occupant.value.as_deref().is_some_and(record::is_ours));
        let mut pause = self.refresh;
        if !(will_wake && self.is_listening) {
            pause = pause.min(self.backoff.pause(earlier_refusals, &mut self.rng));
        }
        let expiry = occupant.and_then(|occupant| occupant.ttl);
        expiry.map_or(pause, |ttl| pause.min(ttl.saturating_add(Duration::from_millis(1))))
    }
}
