//! After each input, does all the work that has become possible, in a fixed order.

use super::purpose::Purpose;
use super::state::Manager;
use super::waiting::Room;
use crate::manager::output::Output;
use crate::manager::waiter::Retry;
use crate::protocol::{Op, RequestId, keys};
use crate::replication::{Finished, Notice};

impl Manager {
    /// Losses come first, so that nothing is granted on the strength of a lease that has run out.
    pub(super) fn settle(&mut self) {
        let now = self.now;
        while let Some(notice) = self.store.poll_notice() {
            self.handle_notice(notice);
        }
        loop {
            if let Some(holds) = self.fast_path.pop_overdue(now) {
                holds.into_iter().for_each(|id| self.promote(id));
            } else if let Some(event) = self.leases.pop_due(|keys| self.store.partition(keys), now)
            {
                self.tend_lease(event);
            } else if let Some(overdue) = self.holds.pop_overdue(now) {
                self.enforce_max_hold(overdue);
            } else if let Some(keys) = self.table.pop_overkept(now) {
                self.stop_keeping(&keys);
            } else if let Some(finished) = self.store.poll_finished(now) {
                self.handle_finished(finished);
            } else if let Some((id, safe_until)) = self.holds.pop_extended(&self.leases) {
                self.output(id, Output::Extended { safe_until });
            } else if let Some((id, result)) = self.store.poll_admitted(now) {
                self.admit(id, result);
            } else if let Some(waiter) = self.waiters.take_due(now) {
                self.handle_waiter_timer(waiter);
            } else if let Some(id) = self.table.pop_ready(now).or_else(|| self.pickers.pop_ready())
            {
                let waiter = self.waiters.take(id);
                self.consider(waiter, Room::Unknown);
            } else if let Some(event) = self.pools.pop_event() {
                self.tend_pool(event);
            } else if let Some(held_back) = self.table.pop_held_back(now) {
                self.let_all_pass(held_back);
            } else if let Some(id) = self.deadlocks.pop_due(now) {
                self.search_for_deadlock(id, false);
            } else if let Some((probe, wants)) = self.probes.pop_front() {
                self.take_probe(probe, &wants);
            } else {
                break;
            }
        }
        self.store.send_heartbeats(now);
        if self.warn_of_slow_close_at.take_if(|at| *at <= now).is_some() && !self.holds.is_empty() {
            self.output(RequestId::LOCKER, Output::SlowClose(self.holds.labels()));
        }
    }

    fn handle_notice(&mut self, notice: Notice) {
        match &notice {
            Notice::WakeUp(key, _) | Notice::BidWon { key, .. } => {
                self.promote_users_of(std::slice::from_ref(key));
            }
            Notice::WakeUpAll(..) | Notice::MayHaveForgotten(_) => {
                self.promote_all();
                self.deadlocks.search_soon(self.now);
            }
            Notice::StillBusy { .. }
            | Notice::Restored(..)
            | Notice::Lease(_)
            | Notice::Downgraded { .. }
            | Notice::Probed(..) => {}
        }
        match notice {
            Notice::WakeUp(key, origin) => self.table.wake(&key, origin),
            Notice::BidWon { key, token, fence } => self.win_bid(&key, token, fence),
            Notice::Probed(probe, wants) => self.probes.push_back((probe, wants)),
            Notice::WakeUpAll(partition, origin) => self.table.wake_all(origin, &partition),
            Notice::StillBusy { key, origin, usage, expires_in } => {
                let retry_at = Retry::until_expiry(expires_in).map(|pause| self.now + pause);
                self.table.update_refusal(&key, origin, usage, retry_at);
            }
            Notice::MayHaveForgotten(partition) => self.leases.renew_all(&partition, self.now),
            Notice::Restored(token, mode, keys) => {
                let strays = keys::filter(&keys, |key| !self.leases.has_key(token, key));
                if !strays.is_empty() {
                    self.store.clean_up(Op::release(strays, token, mode), self.now);
                }
            }
            Notice::Downgraded { key, token, fence, confirmed_in } => {
                self.finish_downgrade((&key, token), fence, confirmed_in);
            }
            Notice::Lease(report) => {
                if let Some(event) = self.leases.note(&report, self.now) {
                    self.tend_lease(event);
                }
            }
        }
    }

    fn handle_finished(&mut self, finished: Finished<Purpose>) {
        let (purpose, result) = match finished {
            Finished::Operation(purpose, result) => (purpose, result),
            Finished::Direct(purpose, answer) => return self.finish_direct(purpose, answer),
            Finished::FailedProbe => return self.deadlocks.search_soon(self.now),
            // Ending the keys' refusals makes their waiters poll.
            Finished::FailedHeartbeat(keys) => {
                return keys.iter().for_each(|key| _ = self.table.lapse(key, self.now));
            }
        };
        match purpose {
            Purpose::Attempt(id) => {
                self.promote(id);
                self.finish_attempt(id, result);
            }
            Purpose::Rollback { id, label, then } => self.finish_rollback(id, label, then, result),
            Purpose::Release { guard, label, error } => {
                self.promote(guard.hold);
                let result = self.finish_release(guard.hold, label, error, result);
                self.output(guard.result, Output::Released(result.map(|()| None)));
            }
            Purpose::IdleRelease(label) => {
                _ = self.finish_release(RequestId::LOCKER, label, None, result)
            }
            Purpose::Detach(detachment) => self.finish_detach(*detachment, result),
            Purpose::Renewal(id) => {
                let confirmed = result.ok().filter(|outcome| outcome.confirmation().is_ok());
                let confirmed_in = confirmed.map(|outcome| outcome.generation());
                if let Some(event) = self.leases.finish_renewal(id, confirmed_in, self.now) {
                    self.tend_lease(event);
                }
            }
            Purpose::Verification(verification) => self.finish_verification(verification, result),
            Purpose::ProbeCheck(priority, probes) => {
                self.finish_probe_check(priority, probes, result)
            }
            Purpose::Admin(id) => {
                let survey = |outcome| {
                    self.store.survey(outcome, |key| self.table.first_priority(key), self.now)
                };
                let result = result.map(survey).map_err(|failure| failure.error);
                self.output(id, Output::AdminDone(result));
            }
        }
    }
}
