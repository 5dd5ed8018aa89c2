//! When a refusal ends by itself, with no wake-up.

use std::time::Duration;

use foldhash::HashSet;

use crate::Backoff;
use crate::engine::queues::NEAR;
use crate::store::{Occupant, ServerId, record};

/// The longest pause between polls, and the oldest news of a holder that a caller is given.
pub(in crate::engine) const MAX_PAUSE: Duration = Duration::from_millis(400);

pub(in crate::engine) struct Retry {
    backoff: Backoff,
    /// The servers whose wake-ups are arriving.
    listening: HashSet<ServerId>,
    rng: fastrand::Rng,
}

impl Retry {
    pub(in crate::engine) fn new(backoff: Backoff, seed: u64) -> Self {
        Self { backoff, listening: HashSet::default(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Returns whether that is news.
    pub(in crate::engine) fn set_listening(
        &mut self,
        server: ServerId,
        is_listening: bool,
    ) -> bool {
        if is_listening { self.listening.insert(server) } else { self.listening.remove(&server) }
    }

    /// `None` if a wake-up or a beat will say when to try again.
    pub(in crate::engine) fn pause(
        &mut self,
        server: ServerId,
        earlier_refusals: u32,
        occupant: Option<&Occupant>,
        is_first: bool,
    ) -> Option<Duration> {
        let will_wake =
            occupant.is_none_or(|occupant| occupant.value.as_deref().is_some_and(record::is_ours));
        let ttl = occupant.and_then(|occupant| occupant.ttl);
        if will_wake && self.listening.contains(&server) {
            return Self::until_expiry(ttl).filter(|_| is_first);
        }
        let poll = self.backoff.pause(earlier_refusals, &mut self.rng).min(MAX_PAUSE);
        Some(Self::until_expiry(ttl).map_or(poll, |expiry| expiry.min(poll)))
    }

    /// An expiry sends no wake-up, so it needs a timer if it may come before the next beat.
    pub(in crate::engine) fn until_expiry(ttl: Option<Duration>) -> Option<Duration> {
        ttl.filter(|ttl| *ttl <= NEAR).map(|ttl| ttl + Duration::from_millis(1))
    }
}
