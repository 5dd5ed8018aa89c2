//! Runs one locker's calls on the model under the rules of recovery, as the Redis store runs them on
//! a server. The model answers at once, so the steps are simply taken in order.

use std::time::{Duration, Instant};

use super::model::Memory;
use super::queues::Wake;
use crate::protocol::{Call, Identity, Reply, Route};
use crate::stores::recovery::{Cause, Lookout, Sighting, Standing};

/// How errors and events name the store.
pub(super) const NAME: &str = "the memory store";

/// What a modelled server tells about itself, as Redis does by `INFO`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ServerFacts {
    pub(crate) run: u64,
    pub(crate) promotion: Option<u64>,
    /// When the server started, on its own clock.
    pub(crate) started: Duration,
    pub(crate) evictions: u64,
}

/// What one locker knows about one modelled server.
pub(crate) struct Session {
    lookout: Lookout,
    seen: Option<ServerFacts>,
}

/// What recovery did for one call.
#[derive(Default)]
pub(crate) struct RecoveryNews {
    /// A grace that the locker did not know of, and what is left of it.
    pub(crate) new_grace: Option<(Cause, Duration)>,
    pub(crate) restored_keys: usize,
}

impl Session {
    pub(crate) fn new(lookout: Lookout) -> Self {
        Self { lookout, seen: None }
    }

    /// `time` is the server's clock, and `now` the locker's.
    pub(crate) fn serve(
        &mut self,
        (memory, facts): (&mut Memory, ServerFacts),
        locker: &Identity,
        (call, route): (&Call, Route),
        (time, now): (Duration, Instant),
        news: &mut RecoveryNews,
    ) -> (Reply, Vec<Wake>) {
        if !Standing::matters_to(call) {
            return memory.run(locker, call, route, time);
        }
        let reviewed;
        let standing = match self.lookout.standing(now) {
            Some(standing) if self.seen == Some(facts) && !standing.is_old(now) => standing,
            _ => {
                let seen = facts.sighting(time);
                let marker = *memory.marker.insert(self.lookout.propose(memory.marker, &seen, now));
                reviewed = self.lookout.accept(marker, &seen, now);
                news.new_grace = reviewed.standing.grace(now).filter(|_| reviewed.is_new_grace);
                self.seen = Some(facts);
                &reviewed.standing
            }
        };
        if let Some(restoration) = standing.restoration(call, locker, now) {
            news.restored_keys = memory.restore(locker, &restoration, route.slot, time);
        }
        let (screened, route) =
            (standing.screen(call), Route { allows_bids: standing.allows_bids(now), ..route });
        let mut ran = memory.run(locker, screened.as_deref().unwrap_or(call), route, time);
        if screened.is_some() {
            standing.complete(call, &mut ran.0, &NAME, now);
        }
        ran.0.incarnation = Some(standing.incarnation(now));
        ran
    }
}

impl ServerFacts {
    fn sighting(self, time: Duration) -> Sighting {
        let Self { run, promotion, started, evictions } = self;
        let (run, uptime, evictions) = (Some(run), time.saturating_sub(started), Some(evictions));
        Sighting { time, run, promotion, uptime, evictions, ..Sighting::default() }
    }
}
