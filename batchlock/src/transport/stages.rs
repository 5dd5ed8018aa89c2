//! Asks a cluster for a batch in stages, so that an attempt which fails has taken few keys.

use std::collections::VecDeque;

use super::fragment::{Fragment, KEYS_PER_CALL};
use super::slots::Slots;
use crate::protocol::{Acquire, Action, Key, Take, Verdict};

/// After the first slot, a batch with up to this many slots asks for all the rest at once.
const SECOND_STAGE: usize = 32;

/// The order in which an acquire's slots are asked. Each stage is sent only if the previous one was
/// granted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Sequence {
    Together,
    /// First the slot of this key, which stopped the batch before. Then the slots of the batch's
    /// first and last keys, which are the best to wait for. Then the rest, lowest first.
    StartingWith(Key),
    /// The lowest slot, and then the rest. Of several requests that race for the same keys, one
    /// then wins.
    LowestFirst,
    /// One slot at a time, lowest first. That also settles a race between batches that only
    /// overlap.
    InSlotOrder,
}

pub(crate) enum Stages {
    Slots {
        unasked: VecDeque<Fragment>,
        asked: usize,
        is_one_by_one: bool,
    },
    /// The candidates of a [`Take::Any`]. It stops once it has the number of keys that it `wanted`.
    Candidates {
        whole: Fragment,
        asked: usize,
        wanted: usize,
    },
}

/// Chooses the [`Sequence`] of a request's next attempt, from how its earlier attempts ended.
#[derive(Default)]
pub(crate) struct Staging {
    /// An earlier attempt was refused, or was not answered.
    has_failed: bool,
    /// The request's last attempt won only some slots, and it has been given one more.
    is_one_by_one: bool,
}

impl Staging {
    /// `blocked_by` is the key that the request last waited for.
    pub(crate) fn sequence(&self, blocked_by: Option<&Key>, is_last_attempt: bool) -> Sequence {
        match blocked_by {
            _ if self.is_one_by_one => Sequence::InSlotOrder,
            Some(key) if self.has_failed => Sequence::StartingWith(key.clone()),
            _ if is_last_attempt => Sequence::LowestFirst,
            _ => Sequence::Together,
        }
    }

    pub(crate) fn note_setback(&mut self) {
        self.has_failed = true;
    }

    /// Records a refusal, and returns whether the request deserves one more attempt before it
    /// fails. A last attempt that was partly granted may only have lost a race that nobody won.
    pub(crate) fn note_refusal(&mut self, was_partly_granted: bool, is_last_attempt: bool) -> bool {
        self.note_setback();
        was_partly_granted && is_last_attempt && !std::mem::replace(&mut self.is_one_by_one, true)
    }
}

impl Stages {
    /// Returns `None` if the whole acquire is sent at once.
    pub(crate) fn new(whole: &Fragment, sequence: Sequence, slots: &Slots) -> Option<Box<Self>> {
        if let Action::Acquire(Acquire { take: Take::Any(wanted), .. }) = whole.op.action {
            let whole = whole.with_keys(whole.op.keys.clone(), whole.tag);
            return Some(Box::new(Self::Candidates { whole, asked: 0, wanted }));
        }
        if sequence == Sequence::Together || !slots.is_split() {
            return None;
        }
        let mut fragments = whole.by_slot(slots);
        if let Sequence::StartingWith(key) = &sequence {
            let early = [Some(key), whole.op.keys.first(), whole.op.keys.last()];
            let early = early.map(|key| slots.slot(key?));
            fragments.sort_by_key(|fragment| early.map(|slot| fragment.tag.slot != slot));
        }
        let is_one_by_one = sequence == Sequence::InSlotOrder;
        Some(Box::new(Self::Slots { unasked: fragments.into(), asked: 0, is_one_by_one }))
    }

    /// Records a stage's verdict, and returns whether later stages are still needed.
    pub(crate) fn note(&mut self, verdict: &Verdict) -> bool {
        match (self, verdict) {
            (Self::Candidates { wanted, .. }, Verdict::Picked(picked)) => {
                *wanted = wanted.saturating_sub(picked.len());
                *wanted > 0
            }
            // The keys in the later stages must be taken too, so that all of them are freed.
            (_, Verdict::Revoked) => true,
            _ => verdict.is_done(),
        }
    }

    pub(crate) fn next(&mut self, slots: &Slots) -> Vec<Fragment> {
        match self {
            // Stages grow, so that thousands of slots take tens of round trips.
            Self::Slots { unasked, asked, is_one_by_one } => {
                let size = match *asked {
                    0 => 1,
                    asked if *is_one_by_one => (asked / 8).max(1),
                    asked => asked.max(SECOND_STAGE),
                };
                *asked += size;
                unasked.drain(..size.min(unasked.len())).collect()
            }
            // More keys than are wanted can be offered only within one call, where the store picks
            // them in order.
            Self::Candidates { whole, asked, wanted } => {
                let rest = &whole.op.keys[*asked..];
                let Some(slot) = rest.first().map(|key| slots.slot(key)) else { return Vec::new() };
                let run = rest.iter().take(KEYS_PER_CALL).take_while(|key| slots.slot(key) == slot);
                let keys = &rest[..run.count().max(*wanted).min(rest.len())];
                *asked += keys.len();
                let mut fragment = whole.with_keys(keys.into(), whole.tag);
                if let Action::Acquire(acquire) = &mut fragment.op.action {
                    acquire.take = Take::Any(*wanted);
                }
                vec![fragment]
            }
        }
    }
}
