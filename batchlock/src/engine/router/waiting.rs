//! A request's way from its arrival to its attempt, and back to its queues.

use super::Engine;
use super::purpose::Purpose;
use crate::engine::answer::Answer;
use crate::engine::dispatch::Sequence;
use crate::engine::lock_table::Blocker;
use crate::engine::output::Output;
use crate::engine::request::{Caller, Request, RequestId};
use crate::engine::waiter::{Attempt, MAX_PAUSE, Phase, Retry, Waiter};
use crate::input::keys::Key;
use crate::store::{Members, Op, Sighting, Usage, Verdict};
use crate::{Error, Result};

/// Whether a waiter has just been given room for an attempt.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Room {
    Given,
    Unknown,
}

/// What follows a rollback, once the store has answered it.
pub(super) enum Then {
    Nothing,
    /// A request fails only afterwards, so that it is never seen to hold keys.
    Fail(Error),
    TryAgain,
}

impl Engine {
    /// Lets a waiter make an attempt if nothing known blocks it, and otherwise wait or fail.
    pub(super) fn consider(&mut self, mut waiter: Box<Waiter>, room: Room) {
        if waiter.awaits_the_store() {
            return self.park(waiter);
        }
        if waiter.is_picking() {
            return self.consider_picking(waiter, room);
        }
        if let Some(error) = self.holds.lost_ancestor(waiter.request()) {
            return self.abort(waiter, Some(error));
        }
        if waiter.blocked_by().is_some_and(|key| self.table.has_met_a_holder(key, waiter.way(key)))
        {
            waiter.note_holder();
        }
        let (now, is_overdue) = (self.now, waiter.is_overdue(self.now));
        if is_overdue {
            self.let_pass(&mut waiter);
        }
        let (ticket, applicant) = (waiter.ticket(), waiter.applicant(now));
        let blocked = |key: &Key| self.table.blocker(key, &applicant).map(|by| (key.clone(), by));
        let Some((key, blocker)) = waiter.keys_to_check().find_map(blocked) else {
            return self.attempt(waiter, room);
        };
        // A refusal can stand for hours, and the key change hands unseen.
        let fresh_since = waiter.report_due_since(now).and_then(|due| due.checked_sub(MAX_PAUSE));
        let patient_until = waiter.patient_since() + self.dispatch.response_timeout();
        match blocker {
            // During an attempt nobody knows who has the key, so there is nothing to report yet.
            Blocker::Attempt(_) => {}
            // Only another of its kind is ever ahead, and that will soon be decided.
            Blocker::Waiter(_) if waiter.is_resuming() => {}
            Blocker::Holder(_) if waiter.is_resuming() => {
                return self.abort(waiter, Some(Error::stale_ticket(&key)));
            }
            Blocker::Waiter(id)
                if is_overdue && room != Room::Given && self.waiters.is_awaiting_room(id) =>
            {
                return self.await_room(waiter, true);
            }
            // Nor does anybody know while too few members answer, and the first waiter asks again.
            Blocker::Waiter(_) | Blocker::Store
                if is_overdue && self.table.is_undecided(&key) && now < patient_until => {}
            _ if fresh_since.is_some_and(|since| self.table.lapse(&key, since)) => {
                return self.park_for_recheck(waiter);
            }
            _ => {
                let is_new = waiter.is_news(&key, now);
                if matches!(blocker, Blocker::Holder(_)) {
                    waiter.note_holder();
                }
                self.report_refusal(&mut waiter, &key, blocker, is_new);
                if is_overdue {
                    let outage =
                        self.table.outage(&key).filter(|_| !matches!(blocker, Blocker::Holder(_)));
                    let error = outage.unwrap_or_else(|| self.busy(&waiter, &key, blocker));
                    return self.abort(waiter, Some(error));
                }
            }
        }
        self.stop_asking(&mut waiter, false);
        waiter.wait_for(&key, self.least_stay, now);
        let must_watch = waiter.report_due_since(now).is_some();
        self.park(waiter);
        if must_watch {
            self.table.watch(&key, ticket);
        }
    }

    /// A waiter has left its backlog.
    pub(super) fn admit(&mut self, id: RequestId, result: Result<()>) {
        let mut waiter = self.waiters.take(id);
        waiter.enter(Phase::Idle);
        match result {
            Ok(()) => self.consider(waiter, Room::Given),
            Err(error) => self.wait_out(waiter, error),
        }
    }

    /// Ends a waiter without its keys. There is no error for a caller that has gone.
    pub(super) fn abort(&mut self, mut waiter: Box<Waiter>, error: Option<Error>) {
        self.stop_asking(&mut waiter, error.is_none());
        self.forget_waiter(&waiter);
        self.outputs.extend(error.map(|error| (waiter.id(), Output::Failed(error))));
    }

    /// It has been granted, or will not be.
    pub(super) fn forget_waiter(&mut self, waiter: &Waiter) {
        self.table.dequeue(waiter.ticket());
        self.deadlocks.remove(waiter.id());
        self.pickers.remove(waiter.id());
        self.pickers.note_decided(waiter.id());
        if let Caller::Blocks(executor) = waiter.request().caller {
            self.blocked_executors.remove(&executor);
        }
    }

    /// Gives a nested waiter the ticket that passes every queue.
    pub(super) fn let_pass(&mut self, waiter: &mut Waiter) {
        if waiter.may_pass() {
            self.table.dequeue(waiter.ticket());
            waiter.pass();
        }
    }

    pub(super) fn park_for_recheck(&mut self, waiter: Box<Waiter>) {
        let ticket = waiter.ticket();
        self.park(waiter);
        self.table.recheck(ticket);
    }

    /// Acts on what a beat has seen of the keys that refused us.
    pub(super) fn note_sightings(&mut self, &Answer { ref op, ref verdict, member, .. }: &Answer) {
        let Verdict::Beaten { sightings, .. } = verdict else { return };
        let mut sightings = sightings.iter().peekable();
        for (index, key) in op.keys.iter().enumerate() {
            match sightings.next_if(|it| it.index == index) {
                Some(Sighting { ttl: None, is_next: true, .. }) => self.table.wake(key, member),
                Some(&Sighting { usage, ttl, is_next, .. }) => {
                    let pause = Retry::until_expiry(ttl).filter(|_| is_next);
                    let retry_at = pause.map(|pause| self.now + pause);
                    self.table.update_refusal(key, member, usage, retry_at);
                }
                None => self.table.update_refusal(key, member, Usage::Exclusive, None),
            }
        }
    }

    /// Claims all the waiter's keys, and asks the store for those that are not lent or kept.
    pub(super) fn attempt(&mut self, mut waiter: Box<Waiter>, room: Room) {
        let (id, now) = (waiter.id(), self.now);
        let is_poll = !waiter.is_overdue(now)
            && waiter.blocked_by().is_some_and(|it| self.table.has_lapsed(it));
        let needs_the_store = || self.table.needs_the_store(waiter.request());
        if room != Room::Given && !self.dispatch.has_room() && needs_the_store() {
            return self.await_room(waiter, is_poll);
        }
        self.stop_asking(&mut waiter, false);
        self.pickers.remove(id);
        if let Some(keys) = self.table.kept_in_vain(waiter.request()) {
            self.stop_keeping(&keys);
        }
        let is_too_short = |lease| self.leases.is_too_short_for(lease, waiter.ttl(), now);
        let asked = self.table.claim(id, waiter.request(), waiter.token(), is_too_short);
        asked.leases.iter().for_each(|(token, claims)| self.leases.join(*token, id, *claims));
        if asked.keys.is_empty() {
            return self.grant(waiter, [], asked.kept, &[]);
        }
        // A poll should write nothing. And a quorum's members free a key at different moments, so a
        // waiter that left their queues for its attempt could be passed.
        let stays_queued = is_poll || self.dispatch.quorum().has_several();
        let (attempt, acquire) = waiter.plan_attempt(asked, stays_queued, now);
        self.ask(waiter, attempt, acquire, Members::ALL);
    }

    pub(super) fn ask(
        &mut self,
        mut waiter: Box<Waiter>,
        attempt: Attempt,
        op: (Op, Sequence),
        voters: Members,
    ) {
        let (purpose, since) = (Purpose::Attempt(waiter.id()), waiter.patient_since());
        let pending = self.dispatch.submit_grant(purpose, op, voters, since, self.now);
        waiter.enter(Phase::Attempting(attempt, pending));
        self.park(waiter);
    }

    /// It stays in its queues meanwhile, and so keeps its place among other lockers.
    fn await_room(&mut self, mut waiter: Box<Waiter>, goes_last: bool) {
        if matches!(waiter.phase(), Phase::Idle | Phase::AwaitingTurn) {
            let place = waiter.place(goes_last, self.now);
            self.dispatch.await_room(place, waiter.request().keys.clone(), waiter.patient_since());
            waiter.enter(Phase::AwaitingRoom(place));
        }
        self.park(waiter);
    }

    /// Ends its attempt, or its wait for room.
    pub(super) fn stop_asking(&mut self, waiter: &mut Waiter, has_given_up: bool) {
        match waiter.enter(Phase::Idle) {
            Phase::Attempting(attempt, pending) => {
                let reached = self.dispatch.cancel(pending);
                self.queues.unpin_rows(pending);
                self.roll_back(waiter, attempt.abort(reached), Then::Nothing);
            }
            Phase::AwaitingRoom(place) => self.dispatch.leave_backlog(place, has_given_up),
            Phase::Idle | Phase::AwaitingTurn | Phase::RollingBack => {}
        }
    }

    /// Drops an attempt's claims, and sends the `releases` of what it took. Its kept keys go too, or
    /// two lockers that each keep half of a batch would both wait.
    pub(super) fn roll_back(&mut self, waiter: &mut Waiter, releases: Vec<Op>, then: Then) {
        let (id, Request { keys, options, .. }) = (waiter.id(), waiter.request());
        self.stop_keeping(keys);
        let borrowed = self.unclaim(id, keys);
        self.pickers.note_decided(id);
        let purpose = Purpose::Rollback { id, label: options.label.clone(), then };
        let lease = options.lease;
        if !releases.is_empty() {
            waiter.replace_token(self.leases.new_token(waiter.request().ways.len()));
        }
        self.send_releases(purpose, borrowed.into_iter().chain(releases), lease);
    }

    pub(super) fn park(&mut self, waiter: Box<Waiter>) {
        match waiter.queues() {
            Some(keys) => {
                self.table.enqueue(&waiter.applicant(self.now), keys);
                self.watch_waiter(&waiter);
            }
            None => self.table.dequeue(waiter.ticket()),
        }
        self.waiters.park(waiter, self.now);
    }
}
