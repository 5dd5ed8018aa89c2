//! Gets operations to the store and their answers back: admission, splitting by slot, order,
//! batching, resends and timeouts.
//!
//! **Invariant.** Each pending operation has exactly one result, unless it is cancelled: all its
//! answers, a failure, or a timeout. Whatever comes for it after that is dropped.

mod admission;
mod lane;
mod order;
mod outbox;
mod part;
mod pending;
mod resend;
mod stages;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::admission::Admission;
pub(super) use self::admission::Place;
pub(super) use self::outbox::KEYS_PER_CALL;
use self::outbox::Outbox;
use self::part::Part;
pub(super) use self::part::PendingId;
pub(crate) use self::part::SentCall;
pub(super) use self::pending::Patience;
use self::pending::Pending;
pub(super) use self::stages::Sequence;
use self::stages::Stages;
use super::answer::{Answer, Answers};
use super::request::RequestId;
use super::slots::Slots;
use super::timers::{Timers, earliest};
use crate::input::keys::Keys;
use crate::store::{Fault, Op, Reply, ServerId};
use crate::{Error, Result};

/// No more goes to a server while this many keys are in flight. One batch may still be larger.
pub(crate) const WINDOW: usize = 4096;

/// A pending operation's `Purpose` is handed back with its result.
pub(super) struct Dispatch<Purpose> {
    pending: HashMap<PendingId, Pending<Purpose>>,
    issued: u64,
    timeouts: Timers<PendingId>,
    results: VecDeque<(Purpose, Result<Answers, Failure>)>,
    admission: Admission,
    outbox: Outbox,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) may_have_run: bool,
    /// It ran out of time, and was not refused.
    pub(super) is_timeout: bool,
}

impl<Purpose> Dispatch<Purpose> {
    pub(super) fn new(slots: Slots, window: usize, response_timeout: Duration) -> Self {
        let (pending, timeouts, results, admission) = Default::default();
        let outbox = Outbox::new(slots, window, response_timeout);
        Self { pending, issued: 0, timeouts, results, admission, outbox }
    }

    pub(super) fn slots(&self) -> &Slots {
        self.outbox.slots()
    }

    pub(super) fn response_timeout(&self) -> Duration {
        self.outbox.response_timeout()
    }

    pub(super) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) {
        if self.outbox.set_owners(owners, now) {
            self.admission.reroute(self.outbox.slots());
        }
    }

    /// Whether any attempt may start, with no need to [wait for room](Self::await_room).
    pub(super) fn has_room(&self) -> bool {
        self.admission.is_empty() && self.outbox.has_room_everywhere()
    }

    /// Puts a request in a backlog, until [`poll_admitted`](Self::poll_admitted) names it. No silence
    /// before `since` counts against it.
    pub(super) fn await_room(&mut self, place: Place, keys: Keys, since: Instant) {
        self.admission.push(place, keys, since, self.outbox.slots());
    }

    pub(super) fn leave_backlog(&mut self, place: Place, has_given_up: bool) {
        self.admission.remove(place, has_given_up);
    }

    /// A request that may make its attempt now, or whose server has been silent for too long.
    pub(super) fn poll_admitted(&mut self, now: Instant) -> Option<(RequestId, Result<()>)> {
        self.admission.pop(&self.outbox, now)
    }

    /// Makes one pending operation of `ops`. With none, its result is ready at once.
    pub(super) fn submit(
        &mut self,
        purpose: Purpose,
        ops: impl IntoIterator<Item = Op>,
        patience: Patience,
        now: Instant,
    ) {
        let (id, mut pending) = (self.new_id(), Pending::new(purpose, patience));
        let persists_until = match patience {
            Patience::Persist(since, span) => Some(since + span),
            Patience::Since(_) | Patience::OneTry => None,
        };
        for op in ops {
            pending.keys.push(op.keys.clone());
            pending.send(Part::new(op, id, persists_until), &mut self.outbox, now);
        }
        match pending.unanswered_keys {
            0 => self.results.push_back((pending.purpose, Ok(Answers::new()))),
            _ => self.insert(id, pending),
        }
    }

    /// Its result has answers only for the stages that were asked.
    pub(super) fn submit_acquire(
        &mut self,
        purpose: Purpose,
        (acquire, sequence): (Op, Sequence),
        since: Instant,
        now: Instant,
    ) -> PendingId {
        let (id, mut pending) = (self.new_id(), Pending::new(purpose, Patience::Since(since)));
        pending.keys.push(acquire.keys.clone());
        let whole = Part::new(acquire, id, None);
        pending.stages = Stages::new(&whole, sequence, self.slots());
        if !pending.send_next_stage(&mut self.outbox, now) {
            pending.send(whole, &mut self.outbox, now);
        }
        self.insert(id, pending);
        id
    }

    /// Ends an operation with no result, and returns whether any of it may have run.
    pub(super) fn cancel(&mut self, id: PendingId) -> bool {
        self.remove(id).parts_out > 0
    }

    /// No row that comes later goes before what has been submitted so far.
    pub(super) fn fix_order(&mut self, now: Instant) {
        self.outbox.unstage(now);
    }

    pub(super) fn has_calls(&self) -> bool {
        self.outbox.can_send()
    }

    pub(super) fn poll_calls(&mut self, now: Instant) -> Vec<SentCall> {
        let calls = self.outbox.pack(now, |Part { tag, .. }| {
            self.pending.contains_key(&tag.pending) || tag.persists_until.is_some_and(|at| now < at)
        });
        for tag in calls.iter().flat_map(SentCall::tags) {
            self.pending.entry(tag.pending).and_modify(|pending| pending.parts_out += 1);
        }
        calls
    }

    /// Splits a reply into answers. Each must then be passed to [`record`](Self::record).
    pub(super) fn handle_reply(
        &mut self,
        sent: SentCall,
        reply: Reply,
        now: Instant,
    ) -> impl Iterator<Item = (PendingId, Answer)> + use<Purpose> {
        self.outbox.note_reply(&sent, &reply, now);
        let (Reply { verdicts, fence, lowest_fence, clock, replication }, sent_at) =
            (reply, sent.sent_at());
        let answer = move |(part, verdict): (Part, _)| {
            let (op, is_repeat, sent) = (part.op, part.tag.may_have_run, sent_at);
            let replication = replication.clone();
            (
                part.tag.pending,
                Answer { op, verdict, is_repeat, replication, fence, lowest_fence, clock, sent },
            )
        };
        sent.into_parts().zip(verdicts).map(answer)
    }

    /// The operation may have had its result while this part was in flight.
    pub(super) fn record(&mut self, id: PendingId, answer: Answer, now: Instant) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        pending.unanswered_keys -= answer.op.keys.len();
        pending.stages.take_if(|stages| !stages.note(&answer.verdict));
        if pending.unanswered_keys > 0 || pending.send_next_stage(&mut self.outbox, now) {
            return pending.answers.push(answer);
        }
        if let Some(error) = pending.failure.take() {
            return self.fail(id, error, false);
        }
        let Pending { purpose, answers, .. } = self.remove(id);
        let all = match answers.is_empty() {
            true => Answers::from_buf([answer]),
            false => answers.into_iter().chain([answer]).collect(),
        };
        self.results.push_back((purpose, Ok(all)));
    }

    /// Sends a failed call's operations again where that is safe, and fails the rest.
    pub(super) fn handle_fault(&mut self, sent: SentCall, fault: &Fault, now: Instant) {
        let failing_since = self.outbox.note_fault(&sent, fault, now);
        let (was_shared, timeout) = (sent.tags().len() > 1, self.response_timeout());
        for mut part in sent.into_parts() {
            let (id, plan) = (part.tag.pending, resend::plan(&mut part, fault, was_shared));
            if let Some(pending) = self.pending.get_mut(&id) {
                pending.parts_out -= usize::from(!fault.may_have_run());
                let since = pending.patience.since().unwrap_or(now).max(failing_since);
                if plan.is_none() && part.kind().is_upkeep() {
                    pending.unanswered_keys -= part.op.keys.len();
                    pending.failure = Some(fault.error());
                    (pending.unanswered_keys == 0).then(|| self.fail(id, fault.error(), false));
                } else if plan.is_none() || since + timeout <= now {
                    self.fail(id, fault.error(), plan.is_some());
                }
            }
            // One that must not go again still keeps its turn, and is dropped when that comes.
            part.tag.persists_until.take_if(|_| plan.is_none());
            match plan {
                None if part.kind().is_upkeep() => self.outbox.finish(&part, now),
                plan => self.outbox.resend(part, plan.unwrap_or(resend::Resend::Whole), now),
            }
        }
    }

    pub(super) fn poll_result(
        &mut self,
        now: Instant,
    ) -> Option<(Purpose, Result<Answers, Failure>)> {
        self.outbox.handle_timers(now);
        while self.results.is_empty()
            && let Some(id) = self.timeouts.due(now)
        {
            self.check_silence(id, now);
        }
        self.results.pop_front()
    }

    /// Whether nothing is pending but upkeep, which nobody waits for.
    pub(super) fn is_idle(&self) -> bool {
        self.timeouts.next().is_none() && self.results.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.timeouts.next(), self.outbox.deadline(), self.admission.deadline()])
    }

    /// Times an operation out, unless all its servers have answered something meanwhile.
    fn check_silence(&mut self, id: PendingId, now: Instant) {
        let pending = self.pending.get_mut(&id).expect(PENDING);
        let servers = self.outbox.slots().servers(pending.keys.iter().flat_map(|keys| keys.iter()));
        match self.outbox.check_silence(&servers, pending.patience.since().unwrap_or(now), now) {
            Ok(next_check) => self.timeouts.set(&id, &mut pending.timeout, Some(next_check)),
            Err(error) => self.fail(id, error, true),
        }
    }

    fn fail(&mut self, id: PendingId, error: Error, is_timeout: bool) {
        let Pending { purpose, parts_out, .. } = self.remove(id);
        let failure = Failure { error, may_have_run: parts_out > 0, is_timeout };
        self.results.push_back((purpose, Err(failure)));
    }

    fn new_id(&mut self) -> PendingId {
        self.issued += 1;
        PendingId(self.issued)
    }

    fn insert(&mut self, id: PendingId, mut pending: Pending<Purpose>) {
        let answer_by = pending.patience.since().map(|since| since + self.response_timeout());
        self.timeouts.set(&id, &mut pending.timeout, answer_by);
        self.pending.insert(id, pending);
    }

    fn remove(&mut self, id: PendingId) -> Pending<Purpose> {
        let mut pending = self.pending.remove(&id).expect(PENDING);
        self.timeouts.set(&id, &mut pending.timeout, None);
        pending
    }
}

#[cfg(test)]
impl<Purpose> Dispatch<Purpose> {
    /// Returns who waits for room.
    pub(super) fn check(&self) -> std::collections::BTreeSet<Place> {
        assert!(self.pending.values().all(|pending| pending.unanswered_keys > 0));
        self.timeouts.check(self.pending.iter().map(|(id, pending)| (id, &pending.timeout)));
        self.outbox.check();
        self.admission.places()
    }
}

const PENDING: &str = "an operation is finished once";
