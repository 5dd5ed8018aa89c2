//! The rules for a waiter whose refused attempt has left a *bid*. The store may then grant it the key
//! with no further call, which saves a round trip each time that a hot key changes lockers.
//!
//! **Invariant.** Every bid ends in a grant or in a release, and its token is never used again. So no
//! stale news can be taken for a grant, and a bid that wins unheard leaves no key behind.

use super::purpose::{AfterRollback, Purpose};
use super::state::Manager;
use crate::manager::waiter::{LocalWaiter, Phase};
use crate::protocol::{HEARTBEAT_INTERVAL, Key, Token};
use crate::replication::{Bid, EndedAttempt, Origin};

impl Manager {
    /// Rolls back the attempt of a waiter that goes on waiting, but keeps any bid that it has left.
    pub(super) fn roll_back_to_bid(&mut self, waiter: &mut LocalWaiter, attempt: EndedAttempt) {
        let releases = Bid::of(attempt).map(|bid| {
            self.bidders.insert(waiter.token, waiter.id());
            // News of a win can be lost, and must cost no more than a lost wake-up does.
            waiter.bid = Some((bid, self.now + HEARTBEAT_INTERVAL));
        });
        self.roll_back(waiter, releases.err().unwrap_or_default(), AfterRollback::Nothing);
    }

    /// The store has granted `key` to a bid. Its waiter gets the key if the rule for granting still
    /// allows that here.
    pub(super) fn win_bid(&mut self, key: &Key, token: Token, fence: u64) {
        // If this news has overtaken the refusal, it works as a wake-up.
        self.table.wake(key, Origin::ANY);
        let Some(&id) = self.bidders.get(&token) else { return };
        let mut waiter = self.waiters.take(id);
        let may_claim = matches!(waiter.phase(), Phase::Idle)
            && self.table.blocker(key, &waiter.applicant(self.now)).is_none()
            && self.table.needs_the_store(&waiter.request);
        let Some((bid, _)) = waiter.bid.take_if(|(bid, _)| may_claim && bid.key() == key) else {
            self.withdraw_bid(&mut waiter);
            return self.park(waiter);
        };
        self.bidders.remove(&token);
        let plan = self.table.claim(id, &waiter.request, token, |_| false);
        let attempt = self.store.win(bid, fence, self.now);
        self.conclude(waiter, attempt, plan.joined);
    }

    /// Gives up a waiter's bid, if it has one. A bid that has won unheard has lost its row, so the key
    /// must be asked for again.
    pub(super) fn withdraw_bid(&mut self, waiter: &mut LocalWaiter) {
        let Some((bid, _)) = waiter.bid.take() else { return };
        self.bidders.remove(&std::mem::replace(&mut waiter.token, self.leases.new_token(0)));
        let (id, options) = (waiter.id(), &waiter.request.options);
        let purpose =
            Purpose::Rollback { id, label: options.label.clone(), then: AfterRollback::Nothing };
        self.send_releases(purpose, bid.withdrawal(), options.lease);
        self.table.wake(bid.key(), Origin::ANY);
    }
}
