//! Where attempts wait until their servers have room. Until then they claim and send nothing, so
//! a backlog costs little to keep or to give up, and no lease runs down in it.
//!
//! Each server has a backlog, oldest first. An attempt that needs several servers is in one of
//! theirs, and starts only when all have room.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::outbox::Outbox;
use super::part::PendingId;
use crate::engine::slots::Servers;
use crate::engine::timers::earliest;
use crate::store::ServerId;

/// No room is kept on other servers for an attempt whose own has been silent for this long.
pub(super) const STALL: Duration = Duration::from_millis(100);

pub(super) type Place = (Instant, PendingId);

#[derive(Default)]
pub(super) struct Admission {
    /// None is empty.
    backlogs: BTreeMap<ServerId, Backlog>,
    /// When a server that something waits for will count as stalled.
    stall_at: Option<Instant>,
}

#[derive(Default)]
struct Backlog {
    attempts: BTreeMap<Place, Servers>,
    /// While callers give up at the front, whoever is admitted from there will give up too, and
    /// nothing would get done. So each that does lets one in from the back.
    passes: usize,
}

impl Admission {
    pub(super) fn is_empty(&self) -> bool {
        self.backlogs.is_empty()
    }

    /// It joins the backlog that reaches back furthest, and so passes nobody older.
    pub(super) fn push(&mut self, place: Place, servers: Servers) {
        let oldest = |server: &&ServerId| {
            let first = self.backlogs.get(server).and_then(|it| it.attempts.keys().next());
            (first.is_none(), first)
        };
        let server = servers.iter().min_by_key(oldest).copied().unwrap_or_default();
        self.backlogs.entry(server).or_default().attempts.insert(place, servers);
    }

    pub(super) fn remove(&mut self, place: Place, has_given_up: bool) {
        self.backlogs.retain(|_, Backlog { attempts, passes }| {
            *passes += usize::from(has_given_up && attempts.keys().next() == Some(&place));
            attempts.remove(&place);
            *passes = attempts.len().min(*passes);
            !attempts.is_empty()
        });
    }

    /// Empties it, for a new map of the slots.
    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Place> + use<> {
        std::mem::take(&mut self.backlogs).into_values().flat_map(|it| it.attempts.into_keys())
    }

    /// The next attempt that may start. Its load must be in the outbox before the next is asked for.
    pub(super) fn pop(&mut self, outbox: &Outbox, now: Instant) -> Option<PendingId> {
        self.stall_at = None;
        let (mut fronts, mut reserved) = (self.fronts(), Servers::new());
        while let Some((place, own)) = fronts.pop() {
            let servers = &self.backlogs[&own].attempts[&place];
            let full = servers.iter().copied().filter(|server| !outbox.has_room(*server));
            let stalls_at = |server| Some((outbox.silence(server)?.0 + STALL, server));
            match full.filter_map(stalls_at).min_by_key(|(at, it)| (now.max(*at), *it != own)) {
                None if !servers.iter().any(|server| reserved.contains(server)) => {
                    self.take(own, place);
                    return Some(place.1);
                }
                Some((at, stalled)) if at <= now && stalled != own => {
                    let servers = self.take(own, place);
                    self.backlogs.entry(stalled).or_default().attempts.insert(place, servers);
                    (fronts, reserved) = (self.fronts(), Servers::new());
                }
                Some((at, _)) if at <= now => {}
                // Younger attempts must not use up the room that it has on its other servers.
                full => {
                    let stall_at = full.filter(|_| servers.len() > 1).map(|(at, _)| at);
                    self.stall_at = earliest([self.stall_at, stall_at]);
                    reserved.extend_from_slice(servers);
                }
            }
        }
        None
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.stall_at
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

    fn take(&mut self, server: ServerId, place: Place) -> Servers {
        let backlog = self.backlogs.get_mut(&server).expect(LISTED);
        let servers = backlog.attempts.remove(&place).expect(LISTED);
        backlog.passes = backlog.passes.saturating_sub(1);
        if backlog.attempts.is_empty() {
            self.backlogs.remove(&server);
        }
        servers
    }

    #[cfg(test)]
    pub(super) fn places(&self) -> std::collections::BTreeSet<Place> {
        self.backlogs.values().flat_map(|backlog| backlog.attempts.keys().copied()).collect()
    }
}

const LISTED: &str = "a front is in its backlog";
