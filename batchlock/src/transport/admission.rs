//! Holds attempts back until their servers have room. Until then an attempt claims nothing and
//! sends nothing. So a backlog is cheap to wait in and to give up, and no lease runs down in it.
//!
//! Each server has a backlog, oldest first. An attempt that needs several servers waits in one of
//! their backlogs, and starts only when all of them have room. Room is reserved for it on the
//! others, unless the server that it waits for has stalled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::slots::{Servers, Slots};
use crate::protocol::{Keys, RequestId, Result, ServerId};
use crate::support::earliest;

/// A server has *stalled* once it has owed an answer for this long. Work that can do without it
/// then goes on.
pub(crate) const STALL: Duration = Duration::from_millis(100);

/// No more is sent to a server while this many keys are in flight. A single batch may still be
/// larger.
pub(crate) const WINDOW: usize = 4096;

/// Where a request stands in a backlog. The earliest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BacklogPlace(pub(crate) Instant, pub(crate) RequestId);

/// How busy the servers are. Admission asks this before it lets an attempt start.
pub(crate) trait Load {
    /// Whether an attempt would be sent to the server without much delay.
    fn has_room(&self, server: ServerId) -> bool;

    /// Since when the server has owed an answer, if it does.
    fn silent_since(&self, server: ServerId) -> Option<Instant>;

    /// Fails if the server has been silent for the response timeout, counted from `since` at the
    /// earliest. Otherwise returns the first time at which that could be so.
    fn check_silence(&self, server: ServerId, since: Instant, now: Instant) -> Result<Instant>;
}

#[derive(Default)]
pub(crate) struct Admission {
    /// A backlog is removed when it becomes empty.
    backlogs: BTreeMap<ServerId, Backlog>,
    /// When the next server that an attempt waits for will stall or time out.
    deadline: Option<Instant>,
}

#[derive(Default)]
struct Backlog {
    attempts: BTreeMap<BacklogPlace, Backlogged>,
    /// How many attempts may be admitted from the back. If callers are giving up at the front, the
    /// next ones there are about to give up too, and serving them would be wasted. So each caller
    /// that gives up lets in one of the newest.
    passes: usize,
}

struct Backlogged {
    keys: Keys,
    servers: Servers,
    /// Silence before this time does not count towards its timeout.
    since: Instant,
}

impl Admission {
    pub(crate) fn is_empty(&self) -> bool {
        self.backlogs.is_empty()
    }

    /// Adds an attempt to whichever of its servers' backlogs has the oldest attempt, so that it
    /// passes nobody older.
    pub(crate) fn push(&mut self, place: BacklogPlace, keys: Keys, since: Instant, slots: &Slots) {
        let servers = slots.servers(keys.iter());
        let oldest = |server: &&ServerId| {
            let first = self.backlogs.get(server).and_then(|it| it.attempts.keys().next());
            (first.is_none(), first)
        };
        let server = servers.iter().min_by_key(oldest).copied().unwrap_or_default();
        self.insert(server, place, Backlogged { keys, servers, since });
    }

    pub(crate) fn remove(&mut self, place: BacklogPlace, has_given_up: bool) {
        self.backlogs.retain(|_, Backlog { attempts, passes }| {
            *passes += usize::from(has_given_up && attempts.keys().next() == Some(&place));
            attempts.remove(&place);
            *passes = attempts.len().min(*passes);
            !attempts.is_empty()
        });
    }

    /// Sorts every attempt into the backlogs again, after the map of slots has changed.
    pub(crate) fn reroute(&mut self, slots: &Slots) {
        for backlog in std::mem::take(&mut self.backlogs).into_values() {
            for (place, Backlogged { keys, since, .. }) in backlog.attempts {
                self.push(place, keys, since, slots);
            }
        }
    }

    /// The next attempt that may start, or that has timed out. One that starts must be submitted
    /// before this is called again, so that its load counts.
    pub(crate) fn pop(
        &mut self,
        load: &impl Load,
        now: Instant,
    ) -> Option<(RequestId, Result<()>)> {
        self.deadline = None;
        if self.is_empty() {
            return None;
        }
        self.pop_timed_out(load, now).or_else(|| Some((self.pop_admitted(load, now)?, Ok(()))))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Only the oldest attempt of each backlog is timed, so a long backlog costs no more than a
    /// short one.
    fn pop_timed_out(&mut self, load: &impl Load, now: Instant) -> Option<(RequestId, Result<()>)> {
        for (&server, backlog) in &self.backlogs {
            let (&place, oldest) = backlog.attempts.first_key_value()?;
            match load.check_silence(server, oldest.since, now) {
                Ok(next_check) => self.deadline = earliest([self.deadline, Some(next_check)]),
                Err(error) => {
                    self.take(server, place);
                    return Some((place.1, Err(error)));
                }
            }
        }
        None
    }

    fn pop_admitted(&mut self, load: &impl Load, now: Instant) -> Option<RequestId> {
        let (mut fronts, mut reserved) = (self.fronts(), Servers::new());
        while let Some((place, own)) = fronts.pop() {
            let servers = &self.backlogs[&own].attempts[&place].servers;
            let full = servers.iter().copied().filter(|server| !load.has_room(*server));
            let stalls_at = |server| Some((load.silent_since(server)? + STALL, server));
            match full.filter_map(stalls_at).min_by_key(|(at, it)| (now.max(*at), *it != own)) {
                None if !servers.iter().any(|server| reserved.contains(server)) => {
                    self.take(own, place);
                    return Some(place.1);
                }
                Some((at, stalled)) if at <= now && stalled != own => {
                    let attempt = self.take(own, place);
                    self.insert(stalled, place, attempt);
                    (fronts, reserved) = (self.fronts(), Servers::new());
                    // The attempt may be the oldest in its new backlog, so that must be timed
                    // again.
                    self.deadline = earliest([self.deadline, Some(now + STALL)]);
                }
                Some((at, _)) if at <= now => {}
                // Younger attempts must not use up the room that this one has on its other servers.
                full => {
                    let stall_at = full.filter(|_| servers.len() > 1).map(|(at, _)| at);
                    self.deadline = earliest([self.deadline, stall_at]);
                    reserved.extend_from_slice(servers);
                }
            }
        }
        None
    }

    /// The next attempt of each backlog, with the oldest last.
    fn fronts(&self) -> SmallVec<[(BacklogPlace, ServerId); 4]> {
        let front = |(server, Backlog { attempts, passes }): (&ServerId, &Backlog)| {
            let mut places = attempts.keys();
            Some((*if *passes > 0 { places.next_back() } else { places.next() }?, *server))
        };
        let mut fronts: SmallVec<[_; 4]> = self.backlogs.iter().filter_map(front).collect();
        fronts.sort_unstable_by(|a, b| b.cmp(a));
        fronts
    }

    fn insert(&mut self, server: ServerId, place: BacklogPlace, attempt: Backlogged) {
        self.backlogs.entry(server).or_default().attempts.insert(place, attempt);
    }

    fn take(&mut self, server: ServerId, place: BacklogPlace) -> Backlogged {
        let backlog = self.backlogs.get_mut(&server).expect(LISTED);
        let attempt = backlog.attempts.remove(&place).expect(LISTED);
        backlog.passes = backlog.passes.saturating_sub(1);
        if backlog.attempts.is_empty() {
            self.backlogs.remove(&server);
        }
        attempt
    }

    #[cfg(test)]
    pub(crate) fn places(&self) -> std::collections::BTreeSet<BacklogPlace> {
        self.backlogs.values().flat_map(|backlog| backlog.attempts.keys().copied()).collect()
    }
}

const LISTED: &str = "a front is in its backlog";
