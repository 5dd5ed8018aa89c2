//! One try for a whole batch. On a cluster it is several calls, granted together or given back.

use std::time::{Duration, Instant};

use super::hold::Lease;
use super::outbox::{Outcome, Parcel, Sender};
use super::renewal::{safe_until, ttl_for};
use super::table::{Claim, Refusal};
use super::ticket::Ticket;
use super::waiter::{Notice, Waiter};
use super::{Engine, Id, lend};
use crate::input::keys::{Key, Keys, without};
use crate::store::{Action, Occupant, Op, Reply, record};
use crate::{Error, Holder, Result};

pub(super) struct Attempt {
    /// The keys asked of the store. The rest of the batch is borrowed.
    pub(super) fresh: Keys,
    ttl: Duration,
    began: Instant,
    unanswered_keys: usize,
    /// The parts that took keys.
    granted: Vec<Outcome>,
    refusal: Option<(Key, Option<Occupant>)>,
    /// Waiters whose answer or warning is due, and depends on this attempt.
    watchers: Vec<Ticket>,
}

impl Engine {
    pub(super) fn begin_attempt(&mut self, id: Id) {
        let (now, timeout) = (self.now, self.settings.response_timeout);
        self.step_forward(id);
        let fresh = self.claim(id);
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let terms = &waiter.ask.terms;
        let ttl = ttl_for(terms.lease, terms.max_hold);
        let action = Action::Acquire {
            token: waiter.token,
            ttl,
            rank: waiter.ticket.rank,
            queue: !waiter.is_overdue(now),
            label: terms.label.clone(),
        };
        waiter.attempt = Some(Attempt {
            fresh: fresh.clone(),
            ttl,
            began: now,
            unanswered_keys: fresh.len(),
            granted: Vec::with_capacity(1),
            refusal: None,
            watchers: Vec::new(),
        });
        if fresh.is_empty() {
            return self.conclude(id);
        }
        let answer_by = *waiter.unanswered_since.get_or_insert(now) + timeout;
        self.staged.push(Parcel::new(Op { keys: fresh, action }, Sender::Waiter(id), answer_by));
        self.arm_waiter(id);
    }

    /// Claims the waiter's keys, and returns those that it cannot borrow.
    fn claim(&mut self, id: Id) -> Keys {
        let Some(ask) = self.waiters.get(&id).map(|waiter| &waiter.ask) else { return [].into() };
        let mut borrowed = Vec::new();
        for key in ask.keys.iter() {
            let entry = self.table.entry(key);
            let lender = lend::user(entry, &self.holds);
            entry.claims.push(Claim { request: id, owner: lender.map_or(id, |claim| claim.owner) });
            entry.woken = false;
            borrowed.extend(lender.map(|_| key.clone()));
        }
        without(&ask.keys, &borrowed)
    }

    pub(super) fn watch_attempt(&mut self, id: Id, watcher: Ticket) {
        if let Some(attempt) = self.waiters.get_mut(&id).and_then(|waiter| waiter.attempt.as_mut())
        {
            attempt.watchers.push(watcher);
        }
    }

    pub(super) fn on_acquire_reply(&mut self, id: Id, result: Result<Outcome>) {
        let Some(attempt) = self.waiters.get_mut(&id).and_then(|waiter| waiter.attempt.as_mut())
        else {
            return;
        };
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(error) => return self.dismiss(id, Some(error)),
        };
        attempt.unanswered_keys -= outcome.op.keys.len();
        if let Reply::Refused { index, occupant, .. } = &outcome.answer.reply {
            attempt
                .refusal
                .get_or_insert_with(|| (outcome.op.keys[*index].clone(), occupant.clone()));
        }
        if !matches!(outcome.answer.reply, Reply::Refused { owns_some: false, .. }) {
            attempt.granted.push(outcome);
        }
        if attempt.unanswered_keys == 0 {
            self.conclude(id);
        }
    }

    fn conclude(&mut self, id: Id) {
        let Some(mut attempt) = self.waiters.get_mut(&id).and_then(|waiter| waiter.attempt.take())
        else {
            return;
        };
        if let Some((key, occupant)) = attempt.refusal.take() {
            return self.refuse(id, attempt, key, occupant);
        }
        let answers = || attempt.granted.iter().map(|outcome| &outcome.answer);
        let sent = answers().map(|answer| answer.sent).min().unwrap_or(self.now);
        if !answers().all(|answer| answer.replicated) {
            let cause = "fewer than min_replicas replicas confirmed the lock in time";
            return self.start_over(id, attempt, Error::unavailable(cause));
        }
        if safe_until(sent, attempt.ttl) <= self.now {
            let cause = "its answer took longer than the lease; raise the lease";
            return self.start_over(id, attempt, Error::unavailable(cause));
        }
        let acquired_ms = answers().find_map(|answer| answer.clock).unwrap_or(0) / 1000;
        let Some(waiter) = self.remove_waiter(id) else { return };
        self.recheck.extend(attempt.watchers);
        let lease =
            Lease { token: waiter.token, keys: attempt.fresh, sent, ttl: attempt.ttl, acquired_ms };
        self.begin_hold(waiter.ask, lease, &attempt.granted);
    }

    fn refuse(&mut self, id: Id, attempt: Attempt, key: Key, occupant: Option<Occupant>) {
        let Some(waiter) = self.waiters.get(&id) else { return };
        let (ticket, overdue) = (waiter.ticket, waiter.is_overdue(self.now));
        let holder = occupant.as_ref().map(|occupant| Holder::new(key.clone(), occupant));
        // A wake-up that overtook this refusal was sent after it, so the key may be free already.
        let pause = if self.table.entry(&key).woken {
            Duration::ZERO
        } else {
            self.pause(waiter.refusals, occupant.as_ref())
        };
        self.table.line(&key).refusal = Some(Refusal {
            rank: ticket.rank,
            holder: holder.clone(),
            asked_at: attempt.began,
            retry_at: self.now + pause,
        });
        self.count_refusal(id, &key);
        self.warn_if_due(id, &key);
        if !overdue {
            self.retreat(id, attempt);
            return self.stand(id, key);
        }
        if let Some(waiter) = self.remove_waiter(id) {
            let granted = attempt.granted_keys();
            self.give_back(&waiter, attempt, granted, Some(Error::busy(&key, holder)));
        }
    }

    /// How long a refusal stands if no wake-up ends it.
    fn pause(&mut self, earlier_refusals: u32, occupant: Option<&Occupant>) -> Duration {
        let will_wake =
            occupant.is_none_or(|occupant| occupant.value.as_deref().is_some_and(record::is_ours));
        let mut pause = self.settings.refresh;
        if !(will_wake && self.listening) {
            pause = pause.min(self.settings.backoff.pause(earlier_refusals, &mut self.rng));
        }
        let expiry = occupant.and_then(|occupant| occupant.ttl);
        expiry.map_or(pause, |ttl| pause.min(ttl.saturating_add(Duration::from_millis(1))))
    }

    /// Gives back a grant that cannot be trusted, and tries again until the response timeout.
    fn start_over(&mut self, id: Id, attempt: Attempt, trouble: Error) {
        self.retreat(id, attempt);
        if let Some(waiter) = self.waiters.get_mut(&id) {
            waiter.trouble = Some(trouble);
            self.recheck.insert(waiter.ticket);
        }
    }

    /// Undoes an answered attempt, for a waiter that goes on waiting.
    fn retreat(&mut self, id: Id, attempt: Attempt) {
        let Some(mut waiter) = self.waiters.remove(&id) else { return };
        let granted = attempt.granted_keys();
        let is_token_spent = !granted.is_empty();
        self.give_back(&waiter, attempt, granted, None);
        // The release may run again, late, so its token must never acquire again.
        if is_token_spent {
            waiter.token = self.new_token();
        }
        self.waiters.insert(id, waiter);
    }

    /// Drops an attempt's claims and releases `granted`. Only then is the caller told `error`, so
    /// that it never sees a failed batch still holding keys.
    pub(super) fn give_back(
        &mut self,
        waiter: &Waiter,
        attempt: Attempt,
        granted: Vec<Keys>,
        error: Option<Error>,
    ) {
        self.recheck.extend(attempt.watchers);
        let mut ops = self.unclaim(waiter.ask.id, &waiter.ask.keys);
        let action = Action::Release { token: waiter.token };
        ops.extend(granted.into_iter().map(|keys| Op { keys, action: action.clone() }));
        let notices = waiter.ask.notices.clone();
        self.release(ops, &waiter.ask.terms, move |_| {
            if let Some(error) = error {
                let _ = notices.unbounded_send(Notice::Done(Err(error)));
            }
        });
    }

    /// Fails an unanswered attempt. Those next in line have been waiting for the same answer, so
    /// their response timeouts are already running.
    pub(super) fn time_out(&mut self, id: Id) {
        let Some(waiter) = self.waiters.get(&id) else { return };
        let (keys, since) = (waiter.ask.keys.clone(), waiter.unanswered_since);
        let error = waiter.trouble.clone().unwrap_or_else(|| self.timeout_error());
        self.dismiss(id, Some(error));
        for key in keys.iter() {
            if let Some(next) =
                self.next_in_line(key).and_then(|next| self.waiters.get_mut(&next.id))
            {
                next.unanswered_since = since.max(Some(next.started));
            }
        }
    }
}

impl Attempt {
    fn granted_keys(&self) -> Vec<Keys> {
        self.granted.iter().map(|outcome| outcome.op.keys.clone()).collect()
    }
}
