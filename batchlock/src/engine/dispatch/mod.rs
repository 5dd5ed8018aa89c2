//! Gets operations to the store and their answers back: admission, a copy for each member, splitting
//! by slot, order, batching, resends, timeouts and the vote.
//!
//! **Invariant.** Each pending operation has exactly one result, unless it is cancelled: the answers
//! that decided it, a failure, or a timeout. Whatever comes for it after that is dropped.

mod admission;
mod lane;
mod order;
mod outbox;
mod outboxes;
mod part;
mod pending;
mod resend;
mod stages;
#[cfg(test)]
mod tests;
mod vote;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::admission::Admission;
pub(super) use self::admission::Place;
pub(super) use self::outbox::KEYS_PER_CALL;
use self::outboxes::Outboxes;
use self::part::Part;
pub(super) use self::part::PendingId;
pub(crate) use self::part::SentCall;
pub(super) use self::pending::Patience;
use self::pending::Pending;
pub(super) use self::stages::Sequence;
use self::stages::Stages;
pub(super) use self::vote::Failure;
use self::vote::{Decision, Rule, Vote};
use super::answer::{Answer, Outcome};
use super::request::RequestId;
use super::slots::Slots;
use super::timers::{Timers, earliest};
use crate::input::keys::Keys;
use crate::store::{Acquire, Action, Fault, Members, Op, Quorum, Reply, ServerId};
use crate::{Error, Result};

/// No more goes to a server while this many keys are in flight. One batch may still be larger.
pub(crate) const WINDOW: usize = 4096;

/// A pending operation's `Purpose` is handed back with its result.
pub(super) struct Dispatch<Purpose> {
    pending: HashMap<PendingId, Pending<Purpose>>,
    issued: u64,
    timers: Timers<PendingId>,
    results: VecDeque<(Purpose, Result<Outcome, Failure>)>,
    admission: Admission,
    outboxes: Outboxes,
}

impl<Purpose> Dispatch<Purpose> {
    pub(super) fn new(quorum: Quorum, slots: &Slots, window: usize, timeout: Duration) -> Self {
        let (pending, timers, results, admission) = Default::default();
        let outboxes = Outboxes::new(quorum, slots, window, timeout);
        Self { pending, issued: 0, timers, results, admission, outboxes }
    }

    pub(super) fn quorum(&self) -> Quorum {
        self.outboxes.quorum()
    }

    pub(super) fn slots(&self) -> &Slots {
        self.outboxes.slots()
    }

    pub(super) fn response_timeout(&self) -> Duration {
        self.outboxes.response_timeout()
    }

    pub(super) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) {
        if self.outboxes.set_owners(owners, now) {
            self.admission.reroute(self.outboxes.slots());
        }
    }

    /// Whether any attempt may start, with no need to [wait for room](Self::await_room).
    pub(super) fn has_room(&self) -> bool {
        self.admission.is_empty() && self.outboxes.has_room_everywhere()
    }

    /// Puts a request in a backlog, until [`poll_admitted`](Self::poll_admitted) names it. No silence
    /// before `since` counts against it.
    pub(super) fn await_room(&mut self, place: Place, keys: Keys, since: Instant) {
        self.admission.push(place, keys, since, self.outboxes.slots());
    }

    pub(super) fn leave_backlog(&mut self, place: Place, has_given_up: bool) {
        self.admission.remove(place, has_given_up);
    }

    /// A request that may make its attempt now, or whose server has been silent for too long.
    pub(super) fn poll_admitted(&mut self, now: Instant) -> Option<(RequestId, Result<()>)> {
        self.admission.pop(&self.outboxes, now)
    }

    /// Makes one pending operation of `ops`. With none, its result is ready at once.
    pub(super) fn submit(
        &mut self,
        purpose: Purpose,
        ops: impl IntoIterator<Item = Op>,
        patience: Patience,
        now: Instant,
    ) {
        let mut ops = ops.into_iter().peekable();
        let rule = match ops.peek().map(|op| &op.action) {
            Some(Action::Admin(_) | Action::Beat(_)) => Rule::Survey,
            _ => Rule::Majority,
        };
        let (id, mut pending) = self.begin(purpose, patience, rule);
        for op in ops {
            pending.keys.push(op.keys.clone());
            pending.send(Part::new(op, id), &mut self.outboxes, now);
        }
        self.insert(id, pending, now);
    }

    /// Asks for a grant, or has the `voters` who gave one confirm it. The result has answers only
    /// for the stages that were asked.
    pub(super) fn submit_grant(
        &mut self,
        purpose: Purpose,
        (op, sequence): (Op, Sequence),
        voters: Members,
        since: Instant,
        now: Instant,
    ) -> PendingId {
        let (id, mut pending) = self.begin(purpose, Patience::Since(since), Rule::Grant { voters });
        pending.keys.push(op.keys.clone());
        let whole = Part::new(op, id);
        pending.stages = Stages::new(&whole, sequence, self.slots());
        if !pending.send_next_stage(&mut self.outboxes, now) {
            pending.send(whole, &mut self.outboxes, now);
        }
        self.insert(id, pending, now);
        id
    }

    /// Ends an operation with no result, and returns where any of it may have run.
    pub(super) fn cancel(&mut self, id: PendingId) -> Members {
        self.remove(id).vote.reached()
    }

    /// No row that comes later goes before what has been submitted so far.
    pub(super) fn fix_order(&mut self, now: Instant) {
        self.outboxes.iter_mut().for_each(|outbox| outbox.unstage(now));
    }

    pub(super) fn has_calls(&self) -> bool {
        self.outboxes.iter().any(|outbox| outbox.can_send())
    }

    pub(super) fn poll_calls(&mut self, now: Instant) -> Vec<SentCall> {
        let is_pending = |Part { tag, .. }: &Part| {
            self.pending.get(&tag.pending).is_some_and(|it| it.vote.open().has(tag.member))
        };
        let each = self.outboxes.iter_mut().map(|outbox| outbox.pack(now, is_pending));
        let calls = each.reduce(|mut all, more| {
            all.extend(more);
            all
        });
        for tag in calls.iter().flatten().flat_map(SentCall::tags) {
            self.pending.entry(tag.pending).and_modify(|it| it.vote.note_sent(tag.member));
        }
        calls.unwrap_or_default()
    }

    /// Splits a reply into answers. Each must then be passed to [`record`](Self::record).
    pub(super) fn handle_reply(
        &mut self,
        sent: SentCall,
        reply: Reply,
        now: Instant,
    ) -> impl Iterator<Item = (PendingId, Answer)> + use<Purpose> {
        let (member, sent_at) = (sent.route().member, sent.sent_at());
        self.outboxes.of(member).note_reply(&sent, &reply, now);
        let Reply { verdicts, fence, lowest_fence, clock, replication, life } = reply;
        let answer = move |(Part { op, tag }, verdict)| {
            let replication = judge_replication(&op, &replication);
            let answer = Answer {
                op,
                verdict,
                is_repeat: tag.may_have_run,
                replication,
                fence,
                lowest_fence,
                clock,
                sent: sent_at,
                member,
                life,
            };
            (tag.pending, answer)
        };
        sent.into_parts().zip(verdicts).map(answer)
    }

    pub(super) fn is_pending(&self, id: PendingId) -> bool {
        self.pending.contains_key(&id)
    }

    /// Whether a majority has decided the operation, so that other members have gone on from it.
    pub(super) fn is_outrun(&self, id: PendingId) -> bool {
        self.quorum().has_several() && !self.is_pending(id)
    }

    /// The operation may have had its result while this part was in flight.
    pub(super) fn record(&mut self, id: PendingId, answer: Answer, now: Instant) {
        let pending = self.pending.get_mut(&id).filter(|it| it.vote.open().has(answer.member));
        let Some(pending) = pending else { return };
        pending.vote.note_answer(&answer);
        pending.stages.take_if(|stages| !stages.note(&answer.verdict));
        if pending.vote.open().is_empty() {
            pending.send_next_stage(&mut self.outboxes, now);
        }
        self.count(id, Some(answer), now);
    }

    /// Sends a failed call's operations again where that is safe, and fails the rest.
    pub(super) fn handle_fault(&mut self, sent: SentCall, fault: &Fault, now: Instant) {
        let member = sent.route().member;
        let failing_since = self.outboxes.of(member).note_fault(&sent, fault, now);
        let (was_shared, timeout) = (sent.tags().len() > 1, self.response_timeout());
        for mut part in sent.into_parts() {
            let (id, plan) = (part.tag.pending, resend::plan(&mut part, fault, was_shared));
            let is_given_up = plan.is_none() && part.kind().is_upkeep();
            if let Some(Pending { vote, patience, .. }) = self.pending.get_mut(&id) {
                if !fault.may_have_run() {
                    vote.note_not_run(member);
                }
                let since = patience.since().unwrap_or(now).max(failing_since);
                if vote.open().has(member) && (plan.is_none() || since + timeout <= now) {
                    let keys = is_given_up.then(|| part.op.keys.len());
                    vote.note_failure(member, keys, (fault.error(), plan.is_some()));
                    self.count(id, None, now);
                }
            }
            // One that must not go again still keeps its turn, and is dropped when that comes.
            part.tag.persists_until.take_if(|_| plan.is_none());
            let outbox = self.outboxes.of(member);
            match is_given_up {
                true => outbox.finish(&part, now),
                false => outbox.resend(part, plan.unwrap_or(resend::Resend::Whole), now),
            }
        }
    }

    pub(super) fn poll_result(
        &mut self,
        now: Instant,
    ) -> Option<(Purpose, Result<Outcome, Failure>)> {
        self.outboxes.iter_mut().for_each(|outbox| outbox.handle_timers(now));
        while self.results.is_empty()
            && let Some(id) = self.timers.due(now)
        {
            self.pending.get_mut(&id).expect(PENDING).check_silence(&self.outboxes, now);
            self.count(id, None, now);
        }
        self.results.pop_front()
    }

    /// Whether nothing is pending but upkeep, which nobody waits for.
    pub(super) fn is_idle(&self) -> bool {
        self.timers.next().is_none() && self.results.is_empty()
    }

    /// Until when closing should wait for the members that a majority did not wait for.
    pub(super) fn stragglers_until(&self) -> Option<Instant> {
        self.outboxes.stragglers_until()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.timers.next(), self.outboxes.deadline(), self.admission.deadline()])
    }

    /// Gives an operation its result, if its vote is decided now that it has the `latest` answer.
    fn count(&mut self, id: PendingId, latest: Option<Answer>, now: Instant) {
        let pending = self.pending.get_mut(&id).expect(PENDING);
        let Some(decision) = pending.vote.decide(self.outboxes.lagging(), now) else {
            pending.answers.extend(latest);
            let next = earliest([pending.check_at, pending.vote.grace_ends()]);
            return self.timers.set(&id, &mut pending.timer, next);
        };
        let Pending { purpose, vote, answers, .. } = self.remove(id);
        let (counted, is_carried) = match decision {
            Decision::Carried(members) => (members, true),
            Decision::Defeated => (Members::ALL, false),
            Decision::Failed(failure) => return self.results.push_back((purpose, Err(failure))),
        };
        self.outboxes.note_passed(vote.open(), now);
        let answers = answers.into_iter().chain(latest).filter(|it| counted.has(it.member));
        let outcome = Outcome { answers: answers.collect(), is_carried, reached: vote.reached() };
        self.results.push_back((purpose, Ok(outcome)));
    }

    fn begin(
        &mut self,
        purpose: Purpose,
        patience: Patience,
        rule: Rule,
    ) -> (PendingId, Pending<Purpose>) {
        self.issued += 1;
        (PendingId(self.issued), Pending::new(purpose, patience, Vote::new(self.quorum(), rule)))
    }

    fn insert(&mut self, id: PendingId, mut pending: Pending<Purpose>, now: Instant) {
        if pending.vote.open().is_empty() {
            let (answers, reached) = Default::default();
            let outcome = Outcome { answers, is_carried: true, reached };
            return self.results.push_back((pending.purpose, Ok(outcome)));
        }
        pending.check_at = pending.patience.since().map(|since| since + self.response_timeout());
        self.pending.insert(id, pending);
        self.count(id, None, now);
    }

    fn remove(&mut self, id: PendingId) -> Pending<Purpose> {
        let mut pending = self.pending.remove(&id).expect(PENDING);
        self.timers.set(&id, &mut pending.timer, None);
        pending
    }
}

/// Replicas that were in time for a call may still have been too slow for a short lease in it.
fn judge_replication(op: &Op, replication: &Result<Duration>) -> Result<()> {
    match (&op.action, replication.clone()?) {
        (Action::Acquire(acquire), took) if took > Acquire::time_to_replicate(acquire.ttl) => {
            Err(Error::unreplicated())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
impl<Purpose> Dispatch<Purpose> {
    /// Returns who waits for room.
    pub(super) fn check(&self) -> std::collections::BTreeSet<Place> {
        assert!(self.pending.values().all(|pending| !pending.vote.open().is_empty()));
        self.timers.check(self.pending.iter().map(|(id, pending)| (id, &pending.timer)));
        self.outboxes.iter().for_each(|outbox| outbox.check());
        self.admission.places()
    }
}

const PENDING: &str = "an operation is finished once";
