//! An outbox for each member, so that a slow member delays no other. Taken together, the members
//! have room, or are silent, when a majority of them is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::quorum::{Members, Quorum};
use crate::protocol::{Error, Result, ServerId, StoreId};
use crate::support::earliest;
use crate::transport::{Fragment, Load, Outbox, PendingId, STALL, SentCall, Silence, Slots};

pub(crate) struct Outboxes {
    quorum: Quorum,
    members: Vec<MemberOutbox>,
    response_timeout: Duration,
}

struct MemberOutbox {
    outbox: Outbox,
    /// Set while the member *lags*: it has been silent since this time, and a majority has gone on
    /// without it.
    lagging_since: Option<Instant>,
    /// What is held back while it lags. Most of this is decided before it can be sent, and is then
    /// dropped, so the member needs no release for it.
    deferred: VecDeque<Fragment>,
}

impl Outboxes {
    pub(crate) fn new(
        quorum: Quorum,
        slots: &Slots,
        window: usize,
        response_timeout: Duration,
    ) -> Self {
        let member = |store| MemberOutbox {
            outbox: Outbox::new(store, slots.clone(), window),
            lagging_since: None,
            deferred: VecDeque::new(),
        };
        Self { quorum, members: quorum.members().map(member).collect(), response_timeout }
    }

    pub(crate) fn quorum(&self) -> Quorum {
        self.quorum
    }

    pub(crate) fn response_timeout(&self) -> Duration {
        self.response_timeout
    }

    /// A cluster is always a locker's only member, so the first member's slots are all there are.
    pub(crate) fn slots(&self) -> &Slots {
        self.members[0].outbox.slots()
    }

    pub(crate) fn of(&mut self, member: StoreId) -> &mut Outbox {
        &mut self.members[member.index()].outbox
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Outbox> {
        self.members.iter().map(|member| &member.outbox)
    }

    /// Queues a fragment for one member. If it `may_be_deferred`, it waits while that member lags,
    /// and other fragments may pass it.
    pub(crate) fn push(
        &mut self,
        member: StoreId,
        fragment: Fragment,
        may_be_deferred: bool,
        now: Instant,
    ) {
        let MemberOutbox { outbox, lagging_since, deferred } = &mut self.members[member.index()];
        if may_be_deferred && lagging_since.is_some() {
            deferred.push_back(fragment);
        } else {
            outbox.push(fragment, now);
        }
    }

    /// The calls that may be sent now, to any member. `is_pending` says whether an operation still
    /// needs a member's answer.
    pub(crate) fn pack(
        &mut self,
        now: Instant,
        is_pending: impl Fn(PendingId, StoreId) -> bool,
    ) -> Vec<SentCall> {
        let mut calls = Vec::new();
        for (id, MemberOutbox { outbox, deferred, .. }) in
            self.quorum.members().zip(&mut self.members)
        {
            let is_pending = |fragment: &Fragment| is_pending(fragment.tag.pending, id);
            while deferred.front().is_some_and(|fragment| !is_pending(fragment)) {
                deferred.pop_front();
            }
            outbox.pack(&mut calls, now, is_pending);
        }
        calls
    }

    pub(crate) fn unstage(&mut self, now: Instant) {
        self.members.iter_mut().for_each(|member| member.outbox.unstage(now));
    }

    /// Also ends the lag of each member that has answered, or that owes nothing any more.
    pub(crate) fn handle_timers(&mut self, now: Instant) {
        for MemberOutbox { outbox, lagging_since, deferred } in &mut self.members {
            outbox.handle_timers(now);
            if lagging_since.take_if(|since| Some(*since) != outbox.owes_work_since()).is_some() {
                for fragment in deferred.drain(..) {
                    outbox.push(fragment, now);
                    // Rows are staged at the front, so a later row would otherwise pass this one.
                    outbox.unstage(now);
                }
            }
        }
    }

    pub(crate) fn lagging(&self) -> Members {
        self.quorum
            .members()
            .filter(|id| self.members[id.index()].lagging_since.is_some())
            .collect()
    }

    /// An operation has been decided without these members. Those that have stalled now lag.
    pub(crate) fn note_passed(&mut self, members: Members, now: Instant) {
        for id in self.quorum.each_of(members) {
            let member = &mut self.members[id.index()];
            if let Some(since) =
                member.outbox.owes_work_since().filter(|since| *since + STALL <= now)
            {
                member.lagging_since = Some(since);
            }
        }
    }

    /// Until when it is worth waiting for members to finish work that a majority has already done.
    pub(crate) fn stragglers_until(&self) -> Option<Instant> {
        let outboxes = self.iter().filter(|_| self.quorum.has_several());
        Some(outboxes.filter_map(Outbox::owes_work_since).max()? + STALL)
    }

    pub(crate) fn has_room_everywhere(&self) -> bool {
        self.is_true_of_a_majority(Outbox::has_room_everywhere)
    }

    /// Like [`Load::check_silence`], for one member and whichever of its `servers` has been silent
    /// for longest.
    pub(crate) fn check_member(
        &self,
        member: StoreId,
        servers: &[ServerId],
        since: Instant,
        now: Instant,
    ) -> Result<Instant> {
        let outbox = &self.members[member.index()].outbox;
        let silences = servers.iter().filter_map(|server| outbox.silence(*server));
        self.check_timeout(silences.min_by_key(|(began, _)| *began), since, now)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest(self.iter().map(Outbox::deadline))
    }

    fn is_true_of_a_majority(&self, test: impl Fn(&Outbox) -> bool) -> bool {
        let members =
            self.members.iter().filter(|it| it.lagging_since.is_none() && test(&it.outbox));
        members.count() >= self.quorum.majority()
    }

    /// The silence that left too few members for a majority, if there is one.
    fn silence(&self, server: ServerId) -> Option<Silence<'_>> {
        let mut all: SmallVec<[_; 5]> = self.iter().flat_map(|it| it.silence(server)).collect();
        all.sort_by_key(|(began, _)| *began);
        all.get(self.quorum.spare()).copied()
    }

    fn check_timeout(
        &self,
        silence: Option<Silence>,
        since: Instant,
        now: Instant,
    ) -> Result<Instant> {
        let ((began, trouble), timeout) = (silence.unwrap_or((now, None)), self.response_timeout);
        let give_up_at = began.max(since) + timeout;
        if now < give_up_at {
            return Ok(give_up_at);
        }
        let silence = || Error::unavailable(format_args!("no answer within {timeout:?}"));
        Err(trouble.cloned().unwrap_or_else(silence))
    }
}

impl Load for Outboxes {
    fn has_room(&self, server: ServerId) -> bool {
        self.is_true_of_a_majority(|outbox| outbox.has_room(server))
    }

    fn silent_since(&self, server: ServerId) -> Option<Instant> {
        self.silence(server).map(|(since, _)| since)
    }

    fn check_silence(&self, server: ServerId, since: Instant, now: Instant) -> Result<Instant> {
        let checked = self.check_timeout(self.silence(server), since, now);
        checked.map_err(|error| self.quorum.explain(error, self.quorum.spare() + 1))
    }
}
