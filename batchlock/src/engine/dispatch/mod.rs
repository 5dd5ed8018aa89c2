//! Gets operations to the store and their answers back: splitting by slot, order, batching, resends
//! and timeouts.
//!
//! **Invariant.** Each pending operation has exactly one result: all its answers, its first
//! failure, or a timeout. Whatever comes for it after that is dropped.

mod outbox;
mod part;
mod resend;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::outbox::Outbox;
pub(crate) use self::part::SentCall;
use self::part::{Part, PendingId};
use super::answer::{Answer, Answers};
use super::timers::{Timer, Timers, earliest};
use crate::Error;
use crate::store::{Fault, Op, Reply};

/// A pending operation's `Purpose` is handed back with its result.
pub(super) struct Dispatch<Purpose> {
    pending: HashMap<PendingId, Pending<Purpose>>,
    issued: u64,
    timeouts: Timers<PendingId>,
    results: VecDeque<(Purpose, Result<Answers, Failure>)>,
    /// Held back until the next poll, so that other operations can still go before them.
    staged: Vec<Part>,
    outbox: Outbox,
    response_timeout: Duration,
    /// The latest trouble with the store, to explain a timeout.
    trouble: Option<Error>,
}

struct Pending<Purpose> {
    purpose: Purpose,
    /// Counted in keys, because an operation may be split on its way.
    unanswered_keys: usize,
    /// Those of its parts but the last, so usually none.
    answers: Vec<Answer>,
    timeout: Timer,
}

#[derive(Clone, Copy)]
pub(super) enum Patience {
    /// It is resent until the response timeout, counted from this time.
    Since(Instant),
    /// It times out likewise, but is resent for this long even if nobody waits for it any more.
    Persist(Instant, Duration),
    /// It lasts as long as its call does. For a renewal, which is replaced and not resent.
    OneCall,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) is_timeout: bool,
}

impl<Purpose> Dispatch<Purpose> {
    pub(super) fn new(response_timeout: Duration, prefix: String) -> Self {
        let (pending, timeouts, results, staged) = Default::default();
        let outbox = Outbox::new(prefix);
        Self {
            pending,
            issued: 0,
            timeouts,
            results,
            staged,
            outbox,
            response_timeout,
            trouble: None,
        }
    }

    /// Makes one pending operation of `ops`. With none, its result is ready at once.
    pub(super) fn submit(
        &mut self,
        purpose: Purpose,
        ops: impl IntoIterator<Item = Op>,
        patience: Patience,
    ) {
        let timeout = self.response_timeout;
        let (answer_by, resend_until) = match patience {
            Patience::Since(since) => (Some(since + timeout), Some(since + timeout)),
            Patience::Persist(since, span) => {
                (Some(since + timeout), Some(since + timeout.max(span)))
            }
            Patience::OneCall => (None, None),
        };
        self.issued += 1;
        let (id, mut unanswered_keys) = (PendingId(self.issued), 0);
        for op in ops {
            unanswered_keys += op.keys.len();
            self.staged.push(Part::new(op, id, resend_until));
        }
        if unanswered_keys == 0 {
            return self.results.push_back((purpose, Ok(Answers::new())));
        }
        let mut timeout = Timer::default();
        self.timeouts.set(&id, &mut timeout, answer_by);
        self.pending.insert(id, Pending { purpose, unanswered_keys, answers: Vec::new(), timeout });
    }

    /// As `submit`, but ahead of all that was submitted since the last poll.
    pub(super) fn submit_first(&mut self, purpose: Purpose, ops: Vec<Op>, patience: Patience) {
        let count = ops.len();
        self.submit(purpose, ops, patience);
        self.staged.rotate_right(count);
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.staged.is_empty() || self.outbox.has_changed()
    }

    /// Everything that can go now, in as few calls as the order allows.
    pub(super) fn poll_calls(&mut self, now: Instant) -> Vec<SentCall> {
        self.staged.drain(..).for_each(|part| self.outbox.push(part));
        self.outbox.pack(now)
    }

    /// Splits a reply into answers. Each must then be passed to [`record`](Self::record).
    pub(super) fn handle_reply(
        &mut self,
        sent: SentCall,
        Reply { verdicts, fence, clock, is_replicated }: Reply,
    ) -> impl Iterator<Item = (PendingId, Answer)> + use<Purpose> {
        self.trouble = None;
        let sent_at = sent.sent_at();
        self.outbox.finish(sent).zip(verdicts).map(move |(Part { op, tag }, verdict)| {
            let is_repeat = tag.may_have_run;
            (
                tag.pending,
                Answer { op, verdict, is_repeat, is_replicated, fence, clock, sent: sent_at },
            )
        })
    }

    /// The operation may have had its result while this part was in flight.
    pub(super) fn record(&mut self, id: PendingId, answer: Answer) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        pending.unanswered_keys -= answer.op.keys.len();
        match pending.unanswered_keys {
            0 => self.finish(id, Ok(answer)),
            _ => pending.answers.push(answer),
        }
    }

    /// Sends a failed call's operations again where that is safe, and fails the rest.
    pub(super) fn handle_fault(&mut self, sent: SentCall, fault: &Fault, now: Instant) {
        if !matches!(fault, Fault::CrossSlot | Fault::Rejected(_)) {
            self.trouble = Some(fault.error());
        }
        for id in self.outbox.requeue(sent, fault, now) {
            if self.pending.contains_key(&id) {
                self.finish(id, Err(Failure { error: fault.error(), is_timeout: false }));
            }
        }
    }

    pub(super) fn poll_result(
        &mut self,
        now: Instant,
    ) -> Option<(Purpose, Result<Answers, Failure>)> {
        self.outbox.handle_timers(now);
        while let Some(id) = self.timeouts.due(now) {
            let timeout = self.response_timeout;
            let silence = || Error::unavailable(format_args!("no answer within {timeout:?}"));
            let error = self.trouble.clone().unwrap_or_else(silence);
            self.finish(id, Err(Failure { error, is_timeout: true }));
            // What was held back behind it may go now.
            self.outbox.recheck();
        }
        self.results.pop_front()
    }

    /// Whether nothing is pending but renewals, which nobody waits for.
    pub(super) fn is_idle(&self) -> bool {
        self.timeouts.next().is_none() && self.results.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest([self.timeouts.next(), self.outbox.deadline()])
    }

    fn finish(&mut self, id: PendingId, last: Result<Answer, Failure>) {
        let Pending { purpose, answers, mut timeout, .. } =
            self.pending.remove(&id).expect("an operation is finished once");
        self.timeouts.set(&id, &mut timeout, None);
        let all = |last| match answers.is_empty() {
            true => Answers::from_buf([last]),
            false => answers.into_iter().chain([last]).collect(),
        };
        self.results.push_back((purpose, last.map(all)));
    }
}

#[cfg(test)]
impl<Purpose> Dispatch<Purpose> {
    pub(super) fn check(&self) {
        assert!(self.pending.values().all(|pending| pending.unanswered_keys > 0));
        self.timeouts.check(self.pending.iter().map(|(id, pending)| (id, &pending.timeout)));
        self.outbox.check();
    }
}
