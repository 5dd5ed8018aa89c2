//! An operation that has no result yet.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::outboxes::Outboxes;
use super::part::Part;
use super::stages::Stages;
use super::vote::Vote;
use crate::engine::answer::Answer;
use crate::engine::timers::{Timer, earliest};
use crate::input::keys::Keys;
use crate::store::{Action, Members};

pub(super) struct Pending<Purpose> {
    pub(super) purpose: Purpose,
    /// Their servers' silence is what times it out.
    pub(super) keys: SmallVec<[Keys; 1]>,
    pub(super) patience: Patience,
    /// When one of its servers may have been silent for too long.
    pub(super) check_at: Option<Instant>,
    pub(super) timer: Timer,
    pub(super) stages: Option<Box<Stages>>,
    pub(super) vote: Vote,
    /// Those of its parts but the last, so usually none.
    pub(super) answers: Vec<Answer>,
}

#[derive(Clone, Copy)]
pub(in crate::engine) enum Patience {
    /// It is resent until one of its servers has been silent for the response timeout, counted
    /// from this time at the earliest.
    Since(Instant),
    /// It times out likewise, but is resent for this long even if nobody waits for it any more.
    Persist(Instant, Duration),
    /// It lasts until each part has been tried once. For upkeep, which is replaced and not resent.
    OneTry,
}

impl<Purpose> Pending<Purpose> {
    pub(super) fn new(purpose: Purpose, patience: Patience, vote: Vote) -> Self {
        let (keys, check_at, timer, stages, answers) = Default::default();
        Self { purpose, keys, patience, check_at, timer, stages, vote, answers }
    }

    /// Sends a copy to each member that it is for.
    pub(super) fn send(&mut self, mut part: Part, outboxes: &mut Outboxes, now: Instant) {
        let members = part.op.action.members();
        let is_release = matches!(part.op.action, Action::Release(_));
        // A retake that its release had passed would strand its keys.
        part.tag.may_be_deferred =
            members == Members::ALL && !is_release && self.patience.since().is_some();
        if let Patience::Persist(since, span) = self.patience {
            part.tag.persists_until = Some(since + span);
        }
        let mut members = outboxes.quorum().each_of(members).peekable();
        while let Some(member) = members.next() {
            part.tag.member = member;
            self.vote.ask(member, part.op.keys.len());
            if members.peek().is_none() {
                return outboxes.of(member).push(part, now);
            }
            outboxes.of(member).push(part.with_keys(part.op.keys.clone(), part.tag), now);
        }
    }

    /// Returns whether there was one.
    pub(super) fn send_next_stage(&mut self, outboxes: &mut Outboxes, now: Instant) -> bool {
        let parts = self.stages.as_mut().map(|stages| stages.next(outboxes.slots()));
        parts.into_iter().flatten().map(|part| self.send(part, outboxes, now)).count() > 0
    }

    /// Fails each member that has been silent for too long.
    pub(super) fn check_silence(&mut self, outboxes: &Outboxes, now: Instant) {
        let Some(since) = self.patience.since() else { return };
        let servers = outboxes.slots().servers(self.keys.iter().flat_map(|keys| keys.iter()));
        self.check_at = None;
        for member in outboxes.quorum().each_of(self.vote.open()) {
            match outboxes.check_member(member, &servers, since, now) {
                Ok(next_check) => self.check_at = earliest([self.check_at, Some(next_check)]),
                Err(error) => self.vote.note_failure(member, None, (error, true)),
            }
        }
    }
}

impl Patience {
    pub(super) fn since(self) -> Option<Instant> {
        match self {
            Self::Since(since) | Self::Persist(since, _) => Some(since),
            Self::OneTry => None,
        }
    }
}
