//! When a refusal ends by itself, with no wake-up.

use std::time::Duration;

use foldhash::HashMap;

use crate::Backoff;
use crate::engine::queues::NEAR;
use crate::store::{Member, Members, Occupant, ServerId, record};

/// The longest pause between polls, and the oldest news of a holder that a caller is given.
pub(in crate::engine) const MAX_PAUSE: Duration = Duration::from_millis(400);

pub(in crate::engine) struct Retry {
    backoff: Backoff,
    /// For each server, the members from which wake-ups are arriving.
    listening: HashMap<ServerId, Members>,
    rng: fastrand::Rng,
}

impl Retry {
    pub(in crate::engine) fn new(backoff: Backoff, seed: u64) -> Self {
        Self { backoff, listening: HashMap::default(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Returns whether that is news.
    pub(in crate::engine) fn set_listening(
        &mut self,
        member: Member,
        server: ServerId,
        is_listening: bool,
    ) -> bool {
        let all = self.listening.entry(server).or_default();
        let now = if is_listening { *all | member.into() } else { *all - member.into() };
        std::mem::replace(all, now) != now
    }

    /// `None` if a wake-up or a beat will say when to try again. That is so only if there can be no
    /// grant until one of the `blockers` has room.
    pub(in crate::engine) fn pause(
        &mut self,
        (blockers, server): (Members, ServerId),
        earlier_refusals: u32,
        occupant: Option<&Occupant>,
        is_first: bool,
    ) -> Option<Duration> {
        let listening = self.listening.get(&server).map_or(Members::NONE, |all| *all & blockers);
        let will_wake =
            occupant.is_none_or(|occupant| occupant.value.as_deref().is_some_and(record::is_ours));
        let ttl = occupant.and_then(|occupant| occupant.ttl);
        if will_wake && !listening.is_empty() {
            return Self::until_expiry(ttl).filter(|_| is_first);
        }
        let poll = self.poll_pause(earlier_refusals);
        Some(Self::until_expiry(ttl).map_or(poll, |expiry| expiry.min(poll)))
    }

    pub(in crate::engine) fn poll_pause(&mut self, earlier_refusals: u32) -> Duration {
        self.backoff.pause(earlier_refusals, &mut self.rng).min(MAX_PAUSE)
    }

    /// An expiry sends no wake-up, so it needs a timer if it may come before the next beat.
    pub(in crate::engine) fn until_expiry(ttl: Option<Duration>) -> Option<Duration> {
        ttl.filter(|ttl| *ttl <= NEAR).map(|ttl| ttl + Duration::from_millis(1))
    }
}
