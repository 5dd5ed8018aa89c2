//! Tracks each operation from its submission to its result. It hands a copy to each member's
//! outbox, times the members out, and counts their votes.
//!
//! **Invariant.** Each pending operation has exactly one result, unless it is cancelled: the
//! answers that decided it, or a failure. Whatever arrives for it later is dropped.

mod bypass;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::answer::{Answer, OpResult, Outcome, ReleasedLease, find_lost_key};
use super::direct::{DirectAnswer, DirectCalls};
use super::message::Message;
use super::outboxes::Outboxes;
use super::pending::{Pending, ResendPolicy};
use super::quorum::{Members, Quorum};
use super::vote::{Decision, Rule, Vote};
use crate::protocol::{
    Acquire, Action, Error, Fault, Key, Keys, Op, Release, Reply, RequestId, Result, ServerId,
    StoreId,
};
use crate::support::{Timers, earliest};
use crate::transport::{
    Admission, BacklogPlace, Fragment, Load, PendingId, SentCall, Sequence, Slots, Stages, resend,
};

/// Each operation has a purpose of type `P`, which is handed back with its result.
pub(crate) struct Dispatch<P> {
    pending: HashMap<PendingId, Box<Pending<P>>>,
    issued: u64,
    timers: Timers<PendingId>,
    results: VecDeque<(P, OpResult)>,
    direct: DirectCalls<P>,
    direct_results: VecDeque<(P, DirectAnswer)>,
    admission: Admission,
    outboxes: Outboxes,
}

pub(crate) struct DispatchSettings {
    pub(crate) quorum: Quorum,
    /// The prefix of every key, which affects its slot.
    pub(crate) prefix: String,
    /// How many keys may be in flight to one server.
    pub(crate) window: usize,
    pub(crate) response_timeout: Duration,
}

impl<P> Dispatch<P> {
    pub(crate) fn new(settings: DispatchSettings) -> Self {
        let DispatchSettings { quorum, prefix, window, response_timeout } = settings;
        let (pending, timers, results, direct, direct_results, admission) = Default::default();
        let outboxes = Outboxes::new(quorum, &Slots::new(prefix), window, response_timeout);
        Self { pending, issued: 0, timers, results, direct, direct_results, admission, outboxes }
    }

    pub(crate) fn quorum(&self) -> Quorum {
        self.outboxes.quorum()
    }

    pub(crate) fn slots(&self) -> &Slots {
        self.outboxes.slots()
    }

    pub(crate) fn response_timeout(&self) -> Duration {
        self.outboxes.response_timeout()
    }

    /// Since when the server of `key` has owed an answer, if it does.
    pub(crate) fn silent_since(&self, key: &str) -> Option<Instant> {
        self.outboxes.silent_since(self.slots().server(key))
    }

    pub(crate) fn set_owners(&mut self, owners: Arc<[ServerId]>, now: Instant) {
        if self.outboxes.of(StoreId(0)).set_owners(owners, now) {
            self.admission.reroute(self.outboxes.slots());
        }
    }

    /// Whether any attempt may start now, without [waiting for room](Self::await_room).
    pub(crate) fn has_room(&self) -> bool {
        self.admission.is_empty() && self.outboxes.has_room_everywhere()
    }

    /// Puts a request in a backlog. Silence before `since` does not count towards its timeout.
    pub(crate) fn await_room(&mut self, place: BacklogPlace, keys: Keys, since: Instant) {
        self.admission.push(place, keys, since, self.outboxes.slots());
    }

    pub(crate) fn leave_backlog(&mut self, place: BacklogPlace, has_given_up: bool) {
        self.admission.remove(place, has_given_up);
    }

    /// A request that may make its attempt now, or whose server has been silent for too long.
    pub(crate) fn poll_admitted(&mut self, now: Instant) -> Option<(RequestId, Result<()>)> {
        self.admission.pop(&self.outboxes, now)
    }

    /// Makes one pending operation of `messages`. If there are none, its result is ready at once.
    pub(crate) fn submit(
        &mut self,
        purpose: P,
        messages: impl IntoIterator<Item = Message>,
        policy: ResendPolicy,
        now: Instant,
    ) {
        let mut messages = messages.into_iter().peekable();
        let rule = match messages.peek().map(|message| &message.op.action) {
            Some(Action::Admin(_) | Action::Heartbeat(_)) => Rule::Survey,
            _ => Rule::Majority,
        };
        let (id, mut pending) = self.begin(purpose, policy, rule);
        for Message { op, members, incarnations } in messages {
            if let (Action::Release(Release { token, .. }), Some(incarnations)) =
                (&op.action, incarnations)
            {
                pending.released.push(ReleasedLease { token: *token, members, incarnations });
            }
            pending.keys.push(op.keys.clone());
            pending.send(Fragment::new(op, id), members, &mut self.outboxes, now);
        }
        pending.released.sort_by_key(|lease| lease.token);
        self.insert(id, pending, now);
    }

    /// Asks for a grant, or asks the `voters` who gave one to confirm it. The result has answers
    /// only for the stages that were sent.
    pub(crate) fn submit_grant(
        &mut self,
        purpose: P,
        (op, sequence): (Op, Sequence),
        voters: Members,
        since: Instant,
        now: Instant,
    ) -> PendingId {
        let (id, mut pending) =
            self.begin(purpose, ResendPolicy::Since(since), Rule::Grant { voters });
        pending.keys.push(op.keys.clone());
        let whole = Fragment::new(op, id);
        pending.stages = Stages::new(&whole, sequence, self.slots());
        if !pending.send_next_stage(&mut self.outboxes, now) {
            pending.send(whole, Members::ALL, &mut self.outboxes, now);
        }
        self.insert(id, pending, now);
        id
    }

    /// Ends an operation with no result. Returns the members on which any of it may have run.
    pub(crate) fn cancel(&mut self, id: PendingId) -> Members {
        self.remove(id).vote.reached()
    }

    /// Fixes the order of what has been submitted so far, so that no later change of a row can pass
    /// it.
    pub(crate) fn fix_order(&mut self, now: Instant) {
        self.outboxes.unstage(now);
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.outboxes.iter().any(|outbox| outbox.can_send())
    }

    pub(crate) fn poll_calls(&mut self, now: Instant) -> Vec<SentCall> {
        let is_pending =
            |id, member| self.pending.get(&id).is_some_and(|it| it.vote.open().has(member));
        let mut calls = self.outboxes.pack(now, is_pending);
        for sent in &calls {
            for tag in sent.tags() {
                self.pending.entry(tag.pending).and_modify(|it| it.vote.note_sent(sent.store()));
            }
        }
        calls.append(&mut self.direct.take_unsent());
        calls
    }

    /// Splits a reply into answers. Each must then be passed to [`record`](Self::record).
    pub(crate) fn handle_reply(
        &mut self,
        sent: SentCall,
        reply: Reply,
        now: Instant,
    ) -> impl Iterator<Item = (PendingId, Answer)> + use<P> {
        let (member, sent_at) = (sent.store(), sent.sent_at());
        self.outboxes.of(member).note_reply(&sent, &reply, now);
        let Reply { verdicts, fence, lowest_fence, clock, confirmation, incarnation, .. } = reply;
        let answer = move |(Fragment { op, tag }, verdict)| {
            let confirmation = judge_confirmation(&op, &confirmation);
            let answer = Answer {
                op,
                verdict,
                is_repeat: tag.may_have_run,
                confirmation,
                fence,
                lowest_fence,
                clock,
                sent: sent_at,
                member,
                incarnation,
            };
            (tag.pending, answer)
        };
        sent.into_fragments().zip(verdicts).map(answer)
    }

    /// Whether the store has yet to answer a change of this locker's row for `key`. What it says
    /// about that row is then out of date. A quorum's members may differ, so this is never so there.
    pub(crate) fn has_row_change(&self, key: &Key) -> bool {
        !self.quorum().has_several() && self.outboxes.iter().any(|it| it.has_row_change(key))
    }

    pub(crate) fn is_pending(&self, id: PendingId) -> bool {
        self.pending.contains_key(&id)
    }

    /// Whether a majority has already decided the operation, so that a member's answer to it is out
    /// of date.
    pub(crate) fn is_outrun(&self, id: PendingId) -> bool {
        self.quorum().has_several() && !self.is_pending(id)
    }

    /// Counts an answer. Its operation may have ended while the answer was on its way.
    pub(crate) fn record(&mut self, id: PendingId, answer: Answer, now: Instant) {
        let pending = self.pending.get_mut(&id).filter(|it| it.vote.open().has(answer.member));
        let Some(pending) = pending else { return };
        pending.vote.note_answer(&answer);
        pending.stages.take_if(|stages| !stages.note(&answer.verdict));
        pending.answers.push(answer);
        if pending.vote.open().is_empty() {
            pending.send_next_stage(&mut self.outboxes, now);
        }
        self.count(id, now);
    }

    /// Resends a failed call's fragments where that is safe, and fails the rest.
    pub(crate) fn handle_fault(&mut self, sent: SentCall, fault: &Fault, now: Instant) {
        let member = sent.store();
        let failing_since = self.outboxes.of(member).note_fault(&sent, fault, now);
        let (was_with_others, timeout) = (sent.tags().len() > 1, self.response_timeout());
        for mut fragment in sent.into_fragments() {
            let (id, plan) =
                (fragment.tag.pending, resend::plan(&mut fragment, fault, was_with_others));
            let is_given_up = plan.is_none() && fragment.kind().is_upkeep();
            if let Some(Pending { vote, policy, .. }) = self.pending.get_mut(&id).map(Box::as_mut) {
                if !fault.may_have_run() {
                    vote.note_not_run(member);
                }
                let since = policy.since().unwrap_or(now).max(failing_since);
                if vote.open().has(member) && (plan.is_none() || since + timeout <= now) {
                    let keys = is_given_up.then(|| fragment.op.keys.len());
                    vote.note_failure(member, keys, (fault.error(), plan.is_some()));
                    self.count(id, now);
                }
            }
            // A fragment that must not be resent still keeps its place in the order, and is dropped
            // when its turn comes.
            fragment.tag.persists_until.take_if(|_| plan.is_none());
            let outbox = self.outboxes.of(member);
            match is_given_up {
                true => outbox.finish(&fragment, now),
                false => outbox.resend(fragment, plan.unwrap_or(resend::Resend::Whole), now),
            }
        }
    }

    pub(crate) fn poll_result(&mut self, now: Instant) -> Option<(P, OpResult)> {
        self.outboxes.handle_timers(now);
        while let Some((first, since)) = self.direct.oldest()
            && since + self.response_timeout() <= now
        {
            self.adopt(first, now);
        }
        while self.results.is_empty()
            && let Some(id) = self.timers.due(now)
        {
            self.pending.get_mut(&id).expect(PENDING).check_silence(&self.outboxes, now);
            self.count(id, now);
        }
        self.results.pop_front()
    }

    /// Whether nothing is pending except upkeep, which nobody waits for.
    pub(crate) fn is_idle(&self) -> bool {
        self.timers.next().is_none() && self.results.is_empty()
    }

    /// Until when closing should wait for the members that a majority did not wait for.
    pub(crate) fn stragglers_until(&self) -> Option<Instant> {
        self.outboxes.stragglers_until()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let direct = self.direct.oldest().map(|(_, since)| since + self.response_timeout());
        earliest([self.timers.next(), direct, self.outboxes.deadline(), self.admission.deadline()])
    }

    /// Gives an operation its result, if its answers or the time have decided its vote.
    fn count(&mut self, id: PendingId, now: Instant) {
        let pending = self.pending.get_mut(&id).expect(PENDING);
        let Some(decision) = pending.vote.decide(self.outboxes.lagging(), now) else {
            let next = earliest([pending.check_at, pending.vote.closes_at()]);
            return self.timers.set(&id, &mut pending.timer, next);
        };
        let pending = self.remove(id);
        let Pending { purpose, ref vote, mut answers, ref released, .. } = *pending;
        let (counted, is_won) = match decision {
            Decision::Won(members) => (members, true),
            Decision::Defeated => (Members::ALL, false),
            Decision::Failed(failure) => return self.results.push_back((purpose, Err(failure))),
        };
        self.outboxes.note_passed(vote.open(), now);
        answers.retain(|it| counted.has(it.member));
        let lost_key = find_lost_key(&answers, released, self.quorum());
        let outcome = Outcome { answers, is_won, reached: vote.reached(), lost_key };
        self.results.push_back((purpose, Ok(outcome)));
    }

    fn begin(
        &mut self,
        purpose: P,
        policy: ResendPolicy,
        rule: Rule,
    ) -> (PendingId, Box<Pending<P>>) {
        self.issued += 1;
        (PendingId(self.issued), Pending::new(purpose, policy, Vote::new(self.quorum(), rule)))
    }

    fn insert(&mut self, id: PendingId, mut pending: Box<Pending<P>>, now: Instant) {
        if pending.vote.open().is_empty() {
            let (answers, reached, lost_key) = Default::default();
            let outcome = Outcome { answers, is_won: true, reached, lost_key };
            return self.results.push_back((pending.purpose, Ok(outcome)));
        }
        pending.check_at = pending.policy.since().map(|since| since + self.response_timeout());
        // Members that were not asked count as having answered, which may decide the vote already.
        let may_be_decided = pending.vote.open() != self.quorum().all();
        self.timers.set(&id, &mut pending.timer, pending.check_at);
        self.pending.insert(id, pending);
        if may_be_decided {
            self.count(id, now);
        }
    }

    fn remove(&mut self, id: PendingId) -> Box<Pending<P>> {
        let mut pending = self.pending.remove(&id).expect(PENDING);
        self.timers.set(&id, &mut pending.timer, None);
        pending
    }
}

/// A call waits for replicas as long as its longest lease allows. That may have been too long for a
/// shorter lease in the same call.
fn judge_confirmation(op: &Op, confirmation: &Result<Duration>) -> Result<()> {
    match (&op.action, confirmation.clone()?) {
        (Action::Acquire(acquire), took) if took > Acquire::time_to_replicate(acquire.ttl) => {
            Err(Error::unreplicated())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
impl<P> Dispatch<P> {
    /// Returns who waits for room.
    pub(crate) fn check(&self) -> std::collections::BTreeSet<BacklogPlace> {
        assert!(self.pending.values().all(|pending| !pending.vote.open().is_empty()));
        self.timers.check(self.pending.iter().map(|(id, pending)| (id, &pending.timer)));
        assert!(self.direct_results.is_empty(), "a result is unread");
        self.outboxes.iter().for_each(|outbox| outbox.check());
        self.admission.places()
    }
}

const PENDING: &str = "an operation is finished once";
