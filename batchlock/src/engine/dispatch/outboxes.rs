//! An outbox for each member, so that one that is slow holds up no other. Together they have room,
//! or are silent, as their majority is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::outbox::{Outbox, Silence};
use crate::engine::slots::Slots;
use crate::engine::timers::earliest;
use crate::store::{Member, Members, Quorum, ServerId};
use crate::{Error, Result};

/// A server that has owed an answer for this long is not waited for, where it can be done without.
pub(super) const STALL: Duration = Duration::from_millis(100);

pub(super) struct Outboxes {
    quorum: Quorum,
    all: Vec<Outbox>,
    response_timeout: Duration,
}

impl Outboxes {
    pub(super) fn new(
        quorum: Quorum,
        slots: &Slots,
        window: usize,
        response_timeout: Duration,
    ) -> Self {
        let all = quorum.members().map(|_| Outbox::new(slots.clone(), window)).collect();
        Self { quorum, all, response_timeout }
    }

    pub(super) fn quorum(&self) -> Quorum {
        self.quorum
    }

    pub(super) fn response_timeout(&self) -> Duration {
        self.response_timeout
    }

    /// Only a lone member can be a cluster.
    pub(super) fn slots(&self) -> &Slots {
        self.all[0].slots()
    }

    /// Returns whether the map is news.
    pub(super) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) -> bool {
        self.all[0].set_owners(owners, now)
    }

    pub(super) fn of(&mut self, member: Member) -> &mut Outbox {
        &mut self.all[member.index()]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Outbox> {
        self.all.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Outbox> {
        self.all.iter_mut()
    }

    pub(super) fn lagging(&self) -> Members {
        self.quorum.members().filter(|it| self.all[it.index()].is_lagging()).collect()
    }

    /// An operation has been decided without these members.
    pub(super) fn note_passed(&mut self, members: Members, now: Instant) {
        for member in self.quorum.each_of(members) {
            if self.of(member).owes_work_since().is_some_and(|since| since + STALL <= now) {
                self.of(member).begin_lagging();
            }
        }
    }

    /// Until when it is worth waiting for the work that a majority has done without the rest.
    pub(super) fn stragglers_until(&self) -> Option<Instant> {
        let members = self.all.iter().filter(|_| self.quorum.has_several());
        Some(members.filter_map(Outbox::owes_work_since).max()? + STALL)
    }

    pub(super) fn has_room_everywhere(&self) -> bool {
        self.is_so_for_most(Outbox::has_room_everywhere)
    }

    pub(super) fn has_room(&self, server: ServerId) -> bool {
        self.is_so_for_most(|outbox| outbox.has_room(server))
    }

    /// Since when the server has owed an answer.
    pub(super) fn silent_since(&self, server: ServerId) -> Option<Instant> {
        self.silence(server).map(|(since, _)| since)
    }

    /// Fails if the server has been silent for the response timeout, counted from `since` at the
    /// earliest. Otherwise gives the first time at which it may have been.
    pub(super) fn check_silence(
        &self,
        server: ServerId,
        since: Instant,
        now: Instant,
    ) -> Result<Instant> {
        let checked = self.time(self.silence(server), since, now);
        checked.map_err(|error| error.of_a_quorum(self.quorum, self.quorum.spare() + 1))
    }

    /// Likewise for one member, and whichever of its `servers` has been silent for longest.
    pub(super) fn check_member(
        &self,
        member: Member,
        servers: &[ServerId],
        since: Instant,
        now: Instant,
    ) -> Result<Instant> {
        let silences = servers.iter().filter_map(|it| self.all[member.index()].silence(*it));
        self.time(silences.min_by_key(|(began, _)| *began), since, now)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.all.iter().map(Outbox::deadline))
    }

    fn is_so_for_most(&self, is_so: impl Fn(&Outbox) -> bool) -> bool {
        let members = self.all.iter().filter(|it| !it.is_lagging() && is_so(it));
        members.count() >= self.quorum.majority()
    }

    /// That of the member with which too few were left for a majority.
    fn silence(&self, server: ServerId) -> Option<Silence<'_>> {
        let mut all: SmallVec<[_; 5]> = self.all.iter().flat_map(|it| it.silence(server)).collect();
        all.sort_by_key(|(began, _)| *began);
        all.get(self.quorum.spare()).copied()
    }

    fn time(&self, silence: Option<Silence>, since: Instant, now: Instant) -> Result<Instant> {
        let ((began, trouble), timeout) = (silence.unwrap_or((now, None)), self.response_timeout);
        let give_up_at = began.max(since) + timeout;
        if now < give_up_at {
            return Ok(give_up_at);
        }
        let silence = || Error::unavailable(format_args!("no answer within {timeout:?}"));
        Err(trouble.cloned().unwrap_or_else(silence))
    }
}
