//! Where attempts wait until their servers have room. Until then they claim and send nothing, so
//! a backlog costs little to keep or to give up, and no lease runs down in it.
//!
//! Each server has a backlog, oldest first. An attempt that needs several servers is in one of
//! theirs, and starts only when all have room. No room is kept for one whose server has stalled.

use std::collections::BTreeMap;
use std::time::Instant;

use smallvec::SmallVec;

use super::outboxes::{Outboxes, STALL};
use crate::Result;
use crate::engine::request::RequestId;
use crate::engine::slots::{Servers, Slots};
use crate::engine::timers::earliest;
use crate::input::keys::Keys;
use crate::store::ServerId;

/// Where a request stands in a backlog. The earliest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) struct Place(pub(in crate::engine) Instant, pub(in crate::engine) RequestId);

#[derive(Default)]
pub(super) struct Admission {
    /// None is empty.
    backlogs: BTreeMap<ServerId, Backlog>,
    /// When a server that something waits for will have been silent for too long.
    deadline: Option<Instant>,
}

#[derive(Default)]
struct Backlog {
    attempts: BTreeMap<Place, Attempt>,
    /// While callers give up at the front, whoever is admitted from there will give up too, and
    /// nothing would get done. So each that does lets one in from the back.
    passes: usize,
}

struct Attempt {
    keys: Keys,
    servers: Servers,
    /// No silence before this counts against it.
    since: Instant,
}

impl Admission {
    pub(super) fn is_empty(&self) -> bool {
        self.backlogs.is_empty()
    }

    /// It joins the backlog that reaches back furthest, and so passes nobody older.
    pub(super) fn push(&mut self, place: Place, keys: Keys, since: Instant, slots: &Slots) {
        let servers = slots.servers(keys.iter());
        let oldest = |server: &&ServerId| {
            let first = self.backlogs.get(server).and_then(|it| it.attempts.keys().next());
            (first.is_none(), first)
        };
        let server = servers.iter().min_by_key(oldest).copied().unwrap_or_default();
        self.insert(server, place, Attempt { keys, servers, since });
    }

    pub(super) fn remove(&mut self, place: Place, has_given_up: bool) {
        self.backlogs.retain(|_, Backlog { attempts, passes }| {
            *passes += usize::from(has_given_up && attempts.keys().next() == Some(&place));
            attempts.remove(&place);
            *passes = attempts.len().min(*passes);
            !attempts.is_empty()
        });
    }

    /// Sorts every attempt anew, for a new map of the slots.
    pub(super) fn reroute(&mut self, slots: &Slots) {
        for backlog in std::mem::take(&mut self.backlogs).into_values() {
            for (place, Attempt { keys, since, .. }) in backlog.attempts {
                self.push(place, keys, since, slots);
            }
        }
    }

    /// The next attempt that may start, or has timed out. One that starts must be in the outbox
    /// before the next is asked for.
    pub(super) fn pop(
        &mut self,
        outboxes: &Outboxes,
        now: Instant,
    ) -> Option<(RequestId, Result<()>)> {
        self.deadline = None;
        if self.is_empty() {
            return None;
        }
        self.pop_timed_out(outboxes, now)
            .or_else(|| Some((self.pop_admitted(outboxes, now)?, Ok(()))))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Only the oldest of each backlog is timed, so a long one costs no more than a short one.
    fn pop_timed_out(
        &mut self,
        outboxes: &Outboxes,
        now: Instant,
    ) -> Option<(RequestId, Result<()>)> {
        for (&server, backlog) in &self.backlogs {
            let (&place, oldest) = backlog.attempts.first_key_value()?;
            match outboxes.check_silence(server, oldest.since, now) {
                Ok(next_check) => self.deadline = earliest([self.deadline, Some(next_check)]),
                Err(error) => {
                    self.take(server, place);
                    return Some((place.1, Err(error)));
                }
            }
        }
        None
    }

    fn pop_admitted(&mut self, outboxes: &Outboxes, now: Instant) -> Option<RequestId> {
        let (mut fronts, mut reserved) = (self.fronts(), Servers::new());
        while let Some((place, own)) = fronts.pop() {
            let servers = &self.backlogs[&own].attempts[&place].servers;
            let full = servers.iter().copied().filter(|server| !outboxes.has_room(*server));
            let stalls_at = |server| Some((outboxes.silent_since(server)? + STALL, server));
            match full.filter_map(stalls_at).min_by_key(|(at, it)| (now.max(*at), *it != own)) {
                None if !servers.iter().any(|server| reserved.contains(server)) => {
                    self.take(own, place);
                    return Some(place.1);
                }
                Some((at, stalled)) if at <= now && stalled != own => {
                    let attempt = self.take(own, place);
                    self.insert(stalled, place, attempt);
                    (fronts, reserved) = (self.fronts(), Servers::new());
                    // It may be the oldest there now, so that backlog is timed again.
                    self.deadline = earliest([self.deadline, Some(now + STALL)]);
                }
                Some((at, _)) if at <= now => {}
                // Younger attempts must not use up the room that it has on its other servers.
                full => {
                    let stall_at = full.filter(|_| servers.len() > 1).map(|(at, _)| at);
                    self.deadline = earliest([self.deadline, stall_at]);
                    reserved.extend_from_slice(servers);
                }
            }
        }
        None
    }

    /// Whose turn it is in each backlog, oldest last.
    fn fronts(&self) -> SmallVec<[(Place, ServerId); 4]> {
        let front = |(server, Backlog { attempts, passes }): (&ServerId, &Backlog)| {
            let mut places = attempts.keys();
            Some((*if *passes > 0 { places.next_back() } else { places.next() }?, *server))
        };
        let mut fronts: SmallVec<[_; 4]> = self.backlogs.iter().filter_map(front).collect();
        fronts.sort_unstable_by(|a, b| b.cmp(a));
        fronts
    }

    fn insert(&mut self, server: ServerId, place: Place, attempt: Attempt) {
        self.backlogs.entry(server).or_default().attempts.insert(place, attempt);
    }

    fn take(&mut self, server: ServerId, place: Place) -> Attempt {
        let backlog = self.backlogs.get_mut(&server).expect(LISTED);
        let attempt = backlog.attempts.remove(&place).expect(LISTED);
        backlog.passes = backlog.passes.saturating_sub(1);
        if backlog.attempts.is_empty() {
            self.backlogs.remove(&server);
        }
        attempt
    }

    #[cfg(test)]
    pub(super) fn places(&self) -> std::collections::BTreeSet<Place> {
        self.backlogs.values().flat_map(|backlog| backlog.attempts.keys().copied()).collect()
    }
}

const LISTED: &str = "a front is in its backlog";
