//! An operation that has no result yet.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::outbox::Outbox;
use super::part::Part;
use super::stages::Stages;
use crate::Error;
use crate::engine::answer::Answer;
use crate::engine::timers::Timer;
use crate::input::keys::Keys;

pub(super) struct Pending<Purpose> {
    pub(super) purpose: Purpose,
    /// Their servers' silence is what times it out.
    pub(super) keys: SmallVec<[Keys; 1]>,
    pub(super) patience: Patience,
    pub(super) timeout: Timer,
    pub(super) stages: Option<Box<Stages>>,
    /// Counted in keys, because an operation may be split on its way.
    pub(super) unanswered_keys: usize,
    /// Those of its parts but the last, so usually none.
    pub(super) answers: Vec<Answer>,
    /// The fault of an upkeep part, which must not keep the other parts from going.
    pub(super) failure: Option<Error>,
    /// How many of its parts have left, less those that are known not to have run.
    pub(super) parts_out: usize,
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
    pub(super) fn new(purpose: Purpose, patience: Patience) -> Self {
        let (keys, timeout, stages, answers, failure) = Default::default();
        let (unanswered_keys, parts_out) = (0, 0);
        Self {
            purpose,
            keys,
            patience,
            timeout,
            stages,
            unanswered_keys,
            answers,
            failure,
            parts_out,
        }
    }

    pub(super) fn send(&mut self, part: Part, outbox: &mut Outbox, now: Instant) {
        self.unanswered_keys += part.op.keys.len();
        outbox.push(part, now);
    }

    /// Returns whether there was one.
    pub(super) fn send_next_stage(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        let parts = self.stages.as_mut().map(|stages| stages.next(outbox.slots()));
        parts.into_iter().flatten().map(|part| self.send(part, outbox, now)).count() > 0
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
