//! Tokens, and the keys that bear them in the store. A lease belongs to the locker, and requests
//! use it: first the one that took it, and then any that borrow its keys.
//!
//! **Invariant.** A lease is renewed while some user is within its `max_hold`, and ends with its
//! last user. A token that has been released is never used again.

mod lease;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use self::lease::Lease;
pub(super) use self::lease::Taken;
use super::answer::Answer;
use super::request::{Options, RequestId};
use super::timers::{Timer, Timers};
use crate::input::keys::{Key, Keys};
use crate::store::record::Identity;
use crate::store::{Action, Admin, Op, Token, Verdict};
use crate::{Error, Holder};

pub(super) struct Leases {
    live: HashMap<Token, Box<(Lease, Timer)>>,
    timers: Timers<Token>,
    tokens_issued: u64,
    identity: Arc<Identity>,
    /// Renewals are timed in steps from this, so that they come due together and share calls.
    epoch: Instant,
}

pub(super) enum Due {
    Renewal(Token, Op),
    Loss(Loss),
}

/// A lease has just been lost.
pub(super) struct Loss {
    pub(super) token: Token,
    pub(super) keys: Keys,
    pub(super) holds: Vec<RequestId>,
    pub(super) error: Error,
}

impl Leases {
    pub(super) fn new(identity: Arc<Identity>, epoch: Instant) -> Self {
        let (live, timers) = Default::default();
        Self { live, timers, tokens_issued: 0, identity, epoch }
    }

    pub(super) fn new_token(&mut self) -> Token {
        self.tokens_issued += 1;
        Token(self.tokens_issued)
    }

    /// Starts the lease on keys that the store has granted to `taker`, its first user. The taker's
    /// `cutoff` binds every later user too.
    pub(super) fn open(
        &mut self,
        taker: RequestId,
        taken: Taken,
        options: &Options,
        cutoff: Option<Instant>,
    ) {
        let token = taken.token;
        let (mut lease, mut timer) =
            (Lease::new(taken, options, cutoff, self.epoch), Timer::default());
        lease.join(taker);
        self.timers.set(&token, &mut timer, lease.deadline());
        self.live.insert(token, Box::new((lease, timer)));
    }

    /// Adds a user, whose attempt has claimed some of the lease's keys.
    pub(super) fn join(&mut self, token: Token, user: RequestId) {
        self.change(token, |lease| lease.join(user));
    }

    /// A user's attempt was granted, and it may hold until `cutoff`.
    pub(super) fn grant(&mut self, token: Token, user: RequestId, cutoff: Option<Instant>) {
        self.change(token, |lease| lease.grant(user, cutoff));
    }

    /// Removes a user, and returns the release of the keys that it leaves `unused`.
    pub(super) fn leave(&mut self, token: Token, user: RequestId, unused: Keys) -> Option<Op> {
        self.change(token, |lease| lease.leave(user, &unused));
        (!unused.is_empty()).then(|| Op::release(unused, token))
    }

    /// When the lease is lost unless it is renewed.
    pub(super) fn safe_until(&self, token: Token) -> Instant {
        self.live[&token].0.safe_until()
    }

    pub(super) fn loss(&self, token: Token) -> Option<&Error> {
        self.live[&token].0.loss()
    }

    /// What the store would say of one of the lease's keys.
    pub(super) fn holder(&self, token: Token, key: &Key, now: Instant) -> Holder {
        Holder::new(key.clone(), &self.live[&token].0.occupant(&self.identity, now))
    }

    /// Looks for a loss in any answer. The lease that it speaks of may have ended since.
    pub(super) fn note(&mut self, answer: &Answer) -> Option<Loss> {
        // A key released while the call was in flight is gone, but not lost.
        let has = |token, key| self.live.get(&token).is_some_and(|live| live.0.has(key));
        let (token, error) = match (&answer.op.action, &answer.verdict) {
            (Action::Renew(renew), _) => {
                let key = answer.missing_keys().find(|key| has(renew.token, key))?;
                (renew.token, Error::taken_away(key))
            }
            // A key forced free by this locker need not wait for a renewal to find that out.
            (Action::Admin(Admin::Evict(Some(value))), Verdict::Done) => {
                let key = &answer.op.keys[0];
                let token = self.identity.token_in(value).filter(|token| has(*token, key))?;
                (token, Error::lost(key, "was freed by force_release"))
            }
            _ => return None,
        };
        self.lose(token, error)
    }

    /// Ends a renewal, and returns the holds that are now safe for longer. The lease may have ended
    /// while it was in flight.
    pub(super) fn finish_renewal(
        &mut self,
        token: Token,
        is_confirmed: bool,
        now: Instant,
    ) -> Vec<RequestId> {
        if !self.live.contains_key(&token) {
            return Vec::new();
        }
        let epoch = self.epoch;
        self.change(token, |lease| {
            lease.finish_renewal(is_confirmed, now, epoch);
            lease.holds().filter(|_| is_confirmed).collect()
        })
    }

    /// Checks every lease now, since the server may have lost keys.
    pub(super) fn renew_all(&mut self, now: Instant) {
        for (token, live) in &mut self.live {
            let (lease, timer) = &mut **live;
            lease.renew_early(now);
            self.timers.set(token, timer, lease.deadline());
        }
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Due> {
        loop {
            let token = self.timers.due(now)?;
            if let Some(error) = self.live[&token].0.expiry(now) {
                return self.lose(token, error).map(Due::Loss);
            }
            if let Some(op) = self.change(token, |lease| lease.start_renewal(now)) {
                return Some(Due::Renewal(token, op));
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// `None` if it was lost already.
    fn lose(&mut self, token: Token, error: Error) -> Option<Loss> {
        self.change(token, |lease| {
            let keys = lease.lose(&error)?;
            Some(Loss { token, keys, holds: lease.holds().collect(), error })
        })
    }

    /// Changes a live lease, and keeps its timer right. One that is left with no user ends.
    fn change<T>(&mut self, token: Token, change: impl FnOnce(&mut Lease) -> T) -> T {
        let (lease, timer) = &mut **self.live.get_mut(&token).expect("a lease outlives its users");
        let value = change(lease);
        if lease.has_users() {
            self.timers.set(&token, timer, lease.deadline());
        } else {
            self.timers.set(&token, timer, None);
            self.live.remove(&token);
        }
        value
    }
}

#[cfg(test)]
impl Leases {
    /// Checks the invariant. The lock table's `uses` must name exactly each lease's users and keys.
    pub(super) fn check(
        &self,
        uses: &std::collections::BTreeSet<(Token, RequestId, Key)>,
        now: Instant,
    ) {
        use std::collections::BTreeSet;
        let (mut users, mut keys) = (BTreeSet::new(), BTreeSet::new());
        for (token, live) in &self.live {
            live.0.check(now);
            let (own_keys, own_users) = live.0.uses();
            users.extend(own_users.into_iter().map(|user| (*token, user)));
            keys.extend(own_keys.into_iter().map(|key| (*token, key)));
        }
        assert_eq!(users, uses.iter().map(|(token, user, _)| (*token, *user)).collect());
        assert_eq!(keys, uses.iter().map(|(token, _, key)| (*token, key.clone())).collect());
        self.timers.check(self.live.iter().map(|(token, live)| (token, &live.1)));
    }
}
