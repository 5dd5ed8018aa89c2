//! Presents all of a locker's stores to the lock manager as one.
//!
//! The methods here face the manager, and speak only of keys, leases and attempts.

mod fast_path;
mod network;

#[cfg(test)]
use std::collections::BTreeSet;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::answer::{Answer, OpResult, Outcome};
use super::attempt::{Attempt, Conclusion, EndedAttempt, Terms};
use super::bid::Bid;
use super::clock::StoreClock;
use super::direct::DirectAnswer;
use super::dispatch::{Dispatch, DispatchSettings};
use super::message::Message;
use super::notice::Notice;
use super::pending::ResendPolicy;
use super::quorum::Members;
use super::refusal::{Origin, Refusal};
use super::survey::Survey;
use crate::protocol::{
    Acquire, Action, Admin, Holder, Identity, Key, Keys, LeaseSummary, Op, Priority, QueueEntry,
    REPOST_INTERVAL, RequestId, Result, ServerId, Slot, Verdict,
};
use crate::stores::record;
use crate::support::earliest;
use crate::transport::{BacklogPlace, Head, KEYS_PER_CALL, Rows, Sequence};

/// Each operation is submitted with a purpose of type `P`, which comes back with its result.
pub(crate) struct ReplicatedStore<P> {
    dispatch: Dispatch<Task<P>>,
    rows: Rows,
    clock: StoreClock,
    /// For each server, the members from which wake-ups are arriving.
    listening: HashMap<ServerId, Members>,
    notices: VecDeque<Notice>,
    identity: Arc<Identity>,
}

enum Task<P> {
    Submitted(P),
    Heartbeat(Option<Slot>),
    Probe,
    /// Nothing depends on its result. It is pending only so that closing waits for it.
    Background,
}

/// An operation that has ended.
pub(crate) enum Finished<P> {
    Operation(P, OpResult),
    /// It has simply succeeded, in a direct call.
    Direct(P, DirectAnswer),
    /// A heartbeat has failed, so nothing will make up for a lost wake-up of these keys.
    FailedHeartbeat(Vec<Key>),
    FailedProbe,
}

impl<P> ReplicatedStore<P> {
    pub(crate) fn new(
        dispatch: DispatchSettings,
        heartbeat_interval: Duration,
        clock: StoreClock,
        identity: Arc<Identity>,
    ) -> Self {
        let (listening, notices) = Default::default();
        Self {
            dispatch: Dispatch::new(dispatch),
            rows: Rows::new(heartbeat_interval),
            clock,
            listening,
            notices,
            identity,
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn response_timeout(&self) -> Duration {
        self.dispatch.response_timeout()
    }

    /// The store's time since 1970.
    pub(crate) fn time(&self, now: Instant) -> Duration {
        self.clock.time(now)
    }

    /// Whether a key becomes free, or is granted, at one moment. Copies on several members do not.
    pub(crate) fn changes_atomically(&self) -> bool {
        !self.dispatch.quorum().has_several()
    }

    /// Whether every attempt is granted or refused by one call.
    pub(crate) fn decides_in_one_call(&self) -> bool {
        self.changes_atomically() && !self.dispatch.slots().is_split()
    }

    /// The key whose server has been silent for longest, or else the first. There must be a key.
    pub(crate) fn least_reachable<'a>(&self, keys: &'a [Key]) -> &'a Key {
        let silent = keys.iter().filter_map(|key| Some((self.dispatch.silent_since(key)?, key)));
        silent.min().map_or(&keys[0], |(_, key)| key)
    }

    /// Splits `keys` into groups that can each be renewed even if the others cannot be reached.
    pub(crate) fn partition(&self, keys: &Keys) -> Vec<Keys> {
        self.dispatch.slots().by_server(keys).into_iter().map(|(_, keys)| keys).collect()
    }

    /// Describes one of this locker's leases as the store would.
    pub(crate) fn own_holder(&self, key: &Key, lease: LeaseSummary) -> Holder {
        record::own_holder(&self.identity, key, lease)
    }

    /// Sends `messages` as one operation with one result. If there are none, it succeeds at once.
    pub(crate) fn submit(
        &mut self,
        purpose: P,
        messages: impl IntoIterator<Item: Into<Message>>,
        policy: ResendPolicy,
        now: Instant,
    ) {
        self.dispatch.submit(
            Task::Submitted(purpose),
            messages.into_iter().map(Into::into),
            policy,
            now,
        );
    }

    /// Sends administrative operations, which no later change of a row may pass.
    pub(crate) fn submit_admin(&mut self, purpose: P, ops: Vec<Op>, now: Instant) {
        // A forced release must also reach a member that the majority does not wait for. A question
        // would only pile up there.
        let policy = match ops.iter().any(|op| matches!(op.action, Action::Admin(Admin::Free(_)))) {
            true => ResendPolicy::Persist(now, self.response_timeout()),
            false => ResendPolicy::Since(now),
        };
        self.submit(purpose, ops, policy, now);
        self.dispatch.fix_order(now);
    }

    /// Turns the outcome of administrative operations into a survey. `first_waiter` gives the
    /// priority of this locker's first waiter for a key.
    pub(crate) fn survey(
        &self,
        outcome: Outcome,
        first_waiter: impl Fn(&Key) -> Option<Priority>,
        now: Instant,
    ) -> Survey {
        let (mut answers, time, mut own) = (outcome.answers, self.time(now), None);
        for Answer { op, verdict, .. } in &mut answers {
            let Verdict::Queued(entries) = verdict else { continue };
            // Priorities follow the clock that is furthest ahead, which may not be this server's.
            for entry in entries.iter_mut().filter(|_| self.clock.has_been_read()) {
                entry.waited = entry.waited.max(entry.priority.age(time));
            }
            own = earliest([own, first_waiter(&op.keys[0])]);
        }
        let own_waiter = own
            .map(|priority| QueueEntry::new(priority, time, Some(self.identity.process.clone())));
        Survey { answers, quorum: self.dispatch.quorum(), own_waiter }
    }

    /// Sends a message from [`Copies::start_restore`](super::Copies::start_restore). Its answers
    /// come back as notices.
    pub(crate) fn restore(&mut self, message: Message, now: Instant) {
        self.dispatch.submit(Task::Background, [message], ResendPolicy::Since(now), now);
    }

    /// Sends a release whose result nobody needs.
    pub(crate) fn clean_up(&mut self, release: Op, now: Instant) {
        let patience = self.response_timeout();
        self.dispatch.submit(
            Task::Background,
            [release.into()],
            ResendPolicy::Persist(now, patience),
            now,
        );
    }

    /// Sends probes, once. Each of them may be lost.
    pub(crate) fn send_probes(&mut self, probes: Vec<Op>, now: Instant) {
        for op in probes {
            let piece = |keys: &[Key]| Op { keys: keys.into(), action: op.action.clone() }.into();
            let pieces = op.keys.chunks(KEYS_PER_CALL).map(piece);
            self.dispatch.submit(Task::Probe, pieces, ResendPolicy::OneTry, now);
        }
    }

    /// Whether an attempt may start now. Otherwise it must [wait for room](Self::await_room).
    pub(crate) fn has_room(&self) -> bool {
        self.dispatch.has_room()
    }

    /// Puts a request in a backlog, until [`poll_admitted`](Self::poll_admitted) names it. Silence
    /// before `patient_since` does not count towards its timeout.
    pub(crate) fn await_room(&mut self, place: BacklogPlace, keys: Keys, patient_since: Instant) {
        self.dispatch.await_room(place, keys, patient_since);
    }

    pub(crate) fn leave_backlog(&mut self, place: BacklogPlace, has_given_up: bool) {
        self.dispatch.leave_backlog(place, has_given_up);
    }

    /// A request that may now make its attempt, or that has timed out in the backlog.
    pub(crate) fn poll_admitted(&mut self, now: Instant) -> Option<(RequestId, Result<()>)> {
        self.dispatch.poll_admitted(now)
    }

    /// Sends an acquire. Each result for `purpose` must then go to [`advance`](Self::advance).
    pub(crate) fn begin_attempt(
        &mut self,
        purpose: P,
        op: Op<Acquire>,
        sequence: Sequence,
        patient_since: Instant,
        now: Instant,
    ) -> Attempt {
        let terms = Terms::of(&op, now);
        let step = (Op { keys: op.keys, action: Action::Acquire(op.action) }, sequence);
        let pending = self.dispatch.submit_grant(
            Task::Submitted(purpose),
            step,
            Members::ALL,
            patient_since,
            now,
        );
        Attempt { terms, pending, patient_since, unfenced: None }
    }

    /// Gives an attempt the result of its latest step. It either ends, or continues with another.
    pub(crate) fn advance(
        &mut self,
        purpose: P,
        mut attempt: Attempt,
        result: OpResult,
        now: Instant,
    ) -> ControlFlow<EndedAttempt, Attempt> {
        self.rows.unpin_rows(attempt.pending);
        match result {
            Ok(grant)
                if grant.is_won && attempt.unfenced.is_none() && !self.changes_atomically() =>
            {
                let ((renewal, voters), since) = (attempt.write_back(grant), attempt.patient_since);
                let (task, step) = (Task::Submitted(purpose), (renewal, Sequence::Together));
                attempt.pending = self.dispatch.submit_grant(task, step, voters, since, now);
                ControlFlow::Continue(attempt)
            }
            result => ControlFlow::Break(attempt.end(result)),
        }
    }

    pub(crate) fn conclude(&self, attempt: &EndedAttempt, now: Instant) -> Conclusion {
        attempt.conclude(self.dispatch.quorum(), self.dispatch.slots().is_split(), now)
    }

    /// Turns a bid into the attempt that the store has granted with this `fence`.
    pub(crate) fn win(&mut self, bid: Bid, fence: u64, now: Instant) -> EndedAttempt {
        self.rows.note_won_bid(bid.key(), self.dispatch.slots(), now);
        bid.won(fence)
    }

    /// Ends an attempt with no result. Returns the releases for whatever it may have taken.
    pub(crate) fn abandon(&mut self, attempt: Attempt) -> Vec<Message> {
        self.rows.unpin_rows(attempt.pending);
        let reached = self.dispatch.cancel(attempt.pending);
        attempt.abandon(reached)
    }

    /// Whether a wake-up is sure to arrive before the refused key could be granted.
    pub(crate) fn will_wake(&self, refusal: &Refusal) -> bool {
        let listening = self.listening.get(&self.dispatch.slots().server(&refusal.key));
        self.is_decisive(refusal)
            && listening.is_some_and(|members| refusal.origin.overlaps(Origin(*members)))
    }

    /// Makes sure that a request which is to wait after this refusal has its row. The row is posted
    /// again if it is on too few members, or if a wake-up overtook the refusal: the row may then be
    /// about to be withdrawn.
    pub(crate) fn secure_row(&mut self, refusal: &Refusal, was_overtaken: bool) {
        if was_overtaken || !self.is_decisive(refusal) {
            self.rows.repost(&refusal.key);
        }
    }

    /// Records who is first in a key's local queue, which decides this locker's row in the store.
    pub(crate) fn set_head(&mut self, key: &Key, head: Option<Head>) {
        self.rows.set_head(key, head);
    }

    /// Sends the changes of rows. Each goes ahead of the acquires that have not left yet, so that
    /// it can share a call with the acquire of its key.
    pub(crate) fn post_rows(&mut self, now: Instant) {
        let ops = self.rows.poll_ops(self.dispatch.slots(), now);
        if !ops.is_empty() {
            let policy = ResendPolicy::Persist(now, REPOST_INTERVAL);
            self.dispatch.submit(Task::Background, ops.into_iter().map(Message::from), policy, now);
        }
    }

    /// Sends the heartbeats that are due.
    pub(crate) fn send_heartbeats(&mut self, now: Instant) {
        if self.rows.deadline().is_none_or(|due| now < due) {
            return;
        }
        for (slot, ops) in self.rows.poll_heartbeats(self.clock.time(now), now) {
            self.dispatch.submit(
                Task::Heartbeat(slot),
                ops.into_iter().map(Message::from),
                ResendPolicy::OneTry,
                now,
            );
        }
    }

    pub(crate) fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub(crate) fn poll_finished(&mut self, now: Instant) -> Option<Finished<P>> {
        if let Some((Task::Submitted(purpose), answer)) = self.dispatch.poll_direct_result() {
            return Some(Finished::Direct(purpose, answer));
        }
        loop {
            match self.dispatch.poll_result(now)? {
                (Task::Submitted(purpose), result) => {
                    return Some(Finished::Operation(purpose, result));
                }
                (Task::Heartbeat(slot), result) => {
                    let says_alive = |it: &Answer| {
                        matches!(it.verdict, Verdict::Observed { was_alive: true, .. })
                    };
                    let was_alive =
                        result.ok().map(|outcome| outcome.answers.iter().all(says_alive));
                    let unchecked = self.rows.finish_heartbeat(slot, was_alive, now);
                    if !unchecked.is_empty() {
                        return Some(Finished::FailedHeartbeat(unchecked));
                    }
                }
                (Task::Probe, Err(_)) => return Some(Finished::FailedProbe),
                (Task::Probe | Task::Background, _) => {}
            }
        }
    }

    /// Whether there may be something to send.
    pub(crate) fn has_work(&self) -> bool {
        self.dispatch.has_calls() || self.rows.has_work()
    }

    /// Whether no operation is pending, apart from renewals and heartbeats.
    pub(crate) fn is_idle(&self) -> bool {
        self.dispatch.is_idle()
    }

    /// Until when a locker that is closing should wait for the slower members to catch up.
    pub(crate) fn linger_until(&self) -> Option<Instant> {
        self.dispatch.stragglers_until()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.rows.deadline(), self.dispatch.deadline()])
    }

    /// Whether there can be no grant until one of the members that refused changes its answer.
    fn is_decisive(&self, refusal: &Refusal) -> bool {
        self.dispatch.quorum().needs_one_of(refusal.origin.0)
    }
}

#[cfg(test)]
impl<P> ReplicatedStore<P> {
    /// Checks the invariants of this layer and of the transport. Returns who waits for room.
    pub(crate) fn check(&self) -> BTreeSet<BacklogPlace> {
        assert!(self.notices.is_empty(), "a notice is unread");
        assert!(self.rows.check().into_iter().all(|attempt| self.dispatch.is_pending(attempt)));
        self.dispatch.check()
    }
}
