//! Stops an old primary from granting locks after a failover.
//!
//! Sentinels do not stop the primary that they replace, and a locker may still reach it. So a grant
//! counts only if that primary was *endorsed*, which is to say shown to be the current one, at most
//! [`HANDOVER`] earlier. Two primaries are never endorsed at once.
//!
//! It would not be enough to let the old primary grant until the new one's grace has ended. A holder
//! that has moved to the new primary no longer renews its keys on the old one, and they expire
//! there. So a locker also waits for one `HANDOVER` before it uses a new primary. If its lease is
//! still good then, its keys have stayed on the old primary for as long as that could grant them.

use std::time::{Duration, Instant};

use crate::protocol::Call;

pub(crate) const HANDOVER: Duration = Duration::from_millis(250);

/// The primary that was endorsed last.
#[derive(Clone, Debug)]
pub(crate) struct Endorsement<Server> {
    pub(crate) server: Server,
    /// When the question was sent whose answers endorsed it.
    pub(crate) asked_at: Instant,
    /// The locker sends it nothing before this time.
    pub(crate) usable_at: Instant,
}

impl<Server: PartialEq> Endorsement<Server> {
    /// The endorsement that follows `previous`, by answers that were complete at `now`.
    pub(crate) fn after(
        previous: Option<Self>,
        server: Server,
        asked_at: Instant,
        now: Instant,
    ) -> Self {
        let usable_at = match previous {
            Some(previous) if previous.server == server => previous.usable_at,
            Some(_) => now + HANDOVER,
            None => now,
        };
        Self { server, asked_at, usable_at }
    }

    /// Whether `server` was endorsed at most `age` before `at`.
    pub(crate) fn covers(&self, server: &Server, age: Duration, at: Instant) -> bool {
        self.server == *server && at <= self.asked_at + age
    }
}

/// How old an endorsement may be when `call` runs, or `None` if it needs none. A renewal gives no
/// key to anyone new, so its lease need only end within the next primary's `grace`.
pub(crate) fn oldest_endorsement(call: &Call, grace: Duration) -> Option<Duration> {
    match call {
        Call::Lock { .. } if call.has_acquires() => Some(HANDOVER),
        Call::Renew(_) => Some(HANDOVER + grace.saturating_sub(call.longest_ttl()?)),
        _ => None,
    }
}
