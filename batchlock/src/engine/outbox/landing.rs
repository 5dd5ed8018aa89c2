//! What becomes of a call's operations when it is answered, or fails.

use std::time::{Duration, Instant};

use super::parcel::{Packing, Tag};
use super::{Flight, Outbox, Parcel, Sender};
use crate::Result;
use crate::input::keys::Key;
use crate::store::{Action, Fault, Op, Reply, Response};

const RESEND_STEP: Duration = Duration::from_millis(10);
const MAX_RESEND_PAUSE: Duration = Duration::from_millis(100);

/// An operation, or the part of one that fell in one slot, and its answer.
pub(crate) struct Outcome {
    pub(crate) op: Op,
    pub(crate) answer: Answer,
}

pub(crate) struct Answer {
    pub(crate) reply: Reply,
    /// An earlier copy of the operation may have run too.
    pub(crate) repeated: bool,
    pub(crate) replicated: bool,
    pub(in crate::engine) fence: u64,
    pub(in crate::engine) clock: Option<u64>,
    pub(in crate::engine) sent: Instant,
}

impl Outcome {
    pub(in crate::engine) fn missing_keys(&self) -> impl Iterator<Item = &Key> {
        let positions =
            if let Reply::Missing(positions) = &self.answer.reply { &positions[..] } else { &[] };
        positions.iter().map(|position| &self.op.keys[*position])
    }
}

impl Outbox {
    /// Returns the operations that are over, for better or worse. The rest are queued again.
    pub(in crate::engine) fn land(
        &mut self,
        flight: Flight,
        result: Result<Response, Fault>,
        now: Instant,
    ) -> Vec<(Sender, Op, Result<Answer>)> {
        let Flight { call, tags, sent, .. } = flight;
        let parcels: Vec<_> =
            call.ops.into_iter().zip(tags).map(|(op, tag)| Parcel { op, tag }).collect();
        for key in parcels.iter().flat_map(Parcel::ordered_keys) {
            self.in_flight.remove(key);
        }
        let Response { replies, fence, clock, replicated } = match result {
            Ok(response) => response,
            Err(fault) => {
                let failed = self.requeue(parcels, &fault, now);
                return failed
                    .into_iter()
                    .map(|Parcel { op, tag }| (tag.sender, op, Err(fault.error())))
                    .collect();
            }
        };
        let answer = |(Parcel { op, tag }, reply)| {
            (
                tag.sender,
                op,
                Ok(Answer { reply, repeated: tag.may_have_run, replicated, fence, clock, sent }),
            )
        };
        parcels.into_iter().zip(replies).map(answer).collect()
    }

    /// Puts a failed call's operations first in the queue. Returns those that cannot go again.
    fn requeue(&mut self, parcels: Vec<Parcel>, fault: &Fault, now: Instant) -> Vec<Parcel> {
        let behind = std::mem::take(&mut self.queue);
        let was_shared = parcels.len() > 1;
        let mut failed = Vec::new();
        for mut parcel in parcels {
            let (action, tag) = (&parcel.op.action, &mut parcel.tag);
            // The store looks no different after an eviction that ran and a new foreign holder.
            let is_repeatable =
                !matches!(action, Action::Evict(_)) || matches!(fault, Fault::NotRun(_));
            tag.may_have_run |= !matches!(fault, Fault::NotRun(_) | Fault::CrossSlot);
            match fault {
                Fault::CrossSlot if tag.slot.is_none() => {
                    self.by_slot = true;
                    self.push(parcel);
                }
                Fault::Migrating if action.works_key_by_key() && tag.packing != Packing::Bare => {
                    let tag = Tag { packing: Packing::Bare, ..*tag };
                    self.queue.extend(
                        parcel.op.keys.iter().map(|key| parcel.part(vec![key.clone()], tag)),
                    );
                }
                // One caller's fault must not fail the others.
                Fault::Rejected(_) if was_shared && is_repeatable => {
                    tag.packing = Packing::Alone;
                    self.push(parcel);
                }
                Fault::NotRun(_) | Fault::Unanswered(_) | Fault::Migrating
                    if is_repeatable && !matches!(action, Action::Renew { .. }) =>
                {
                    tag.not_before =
                        Some(now + RESEND_STEP.saturating_mul(tag.failures).min(MAX_RESEND_PAUSE));
                    tag.failures = tag.failures.saturating_add(1);
                    self.push(parcel);
                }
                _ => failed.push(parcel),
            }
        }
        behind.into_iter().for_each(|parcel| self.push(parcel));
        failed
    }
}
