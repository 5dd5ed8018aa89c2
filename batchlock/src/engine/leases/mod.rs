//! Tokens, and the keys that bear them in the store. A lease belongs to the locker, and requests
//! use it: first the one that took it, and then any that borrow its keys.
//!
//! **Invariant.** A lease is renewed until its taker's `max_hold` is up, and ends with its last
//! user. A token that has been released is never used again.

mod lease;
mod renewal;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use self::lease::Lease;
pub(super) use self::lease::Taken;
use self::renewal::Schedule;
use super::answer::Answer;
use super::request::{Options, RequestId};
use super::slots::Slots;
use super::timers::{Timer, Timers};
use crate::input::keys::{Key, Keys};
use crate::store::record::Identity;
use crate::store::{Action, Admin, Op, ServerId, Token, Verdict};
use crate::{Error, Holder};

pub(super) struct Leases {
    live: HashMap<Token, Box<(Lease, Timer)>>,
    users: BTreeSet<(Token, RequestId)>,
    timers: Timers<Token>,
    tokens_issued: u64,
    identity: Arc<Identity>,
    epoch: Instant,
}

pub(super) enum Due {
    Renewal(RenewalId, Op),
    /// The server that held a lease back has none of its keys left, so these users are safer.
    Extension(Vec<RequestId>),
    Loss(Loss),
}

/// One server's part of a lease.
#[derive(Clone, Copy)]
pub(super) struct RenewalId(Token, usize);

/// A lease has just been lost.
pub(super) struct Loss {
    pub(super) token: Token,
    pub(super) keys: Keys,
    pub(super) users: Vec<RequestId>,
    pub(super) error: Error,
}

impl Leases {
    pub(super) fn new(identity: Arc<Identity>, epoch: Instant) -> Self {
        let (live, users, timers) = Default::default();
        Self { live, users, timers, tokens_issued: 0, identity, epoch }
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
        let (token, schedule) = (taken.token, Schedule { epoch: self.epoch, cutoff });
        let (lease, mut timer) = (Lease::new(taken, options, schedule), Timer::default());
        self.timers.set(&token, &mut timer, lease.deadline());
        self.live.insert(token, Box::new((lease, timer)));
        self.join(token, taker);
    }

    /// Adds a user, whose attempt has claimed some of the lease's keys.
    pub(super) fn join(&mut self, token: Token, user: RequestId) {
        self.users.insert((token, user));
    }

    /// Removes a user, and returns the release of the keys that it leaves `unused`.
    pub(super) fn leave(&mut self, token: Token, user: RequestId, unused: Keys) -> Option<Op> {
        self.users.remove(&(token, user));
        if self.users(token).next().is_some() {
            self.change(token, |lease| lease.release(&unused));
        } else {
            self.timers.set(&token, &mut self.live.remove(&token).expect(LIVE).1, None);
        }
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
        Holder::new(key.clone(), &self.live[&token].0.occupant(key, &self.identity, now))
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

    /// Ends a renewal, and returns the users that are now safe for longer. The lease may have ended
    /// while it was in flight.
    pub(super) fn finish_renewal(
        &mut self,
        RenewalId(token, position): RenewalId,
        is_confirmed: bool,
        now: Instant,
    ) -> Vec<RequestId> {
        if !self.live.contains_key(&token) {
            return Vec::new();
        }
        let finish = |lease: &mut Lease| lease.finish_renewal(position, is_confirmed, now);
        self.change_safety(token, finish).1
    }

    /// Checks the leases on a server now, since it may have lost keys.
    pub(super) fn renew_all(&mut self, server: Option<ServerId>, slots: &Slots, now: Instant) {
        for (token, live) in &mut self.live {
            let (lease, timer) = &mut **live;
            lease.renew_early(server, slots, now);
            self.timers.set(token, timer, lease.deadline());
        }
    }

    pub(super) fn pop_due(&mut self, slots: &Slots, now: Instant) -> Option<Due> {
        loop {
            let token = self.timers.due(now)?;
            if let Some(error) = self.live[&token].0.expiry(now) {
                return self.lose(token, error).map(Due::Loss);
            }
            match self.change_safety(token, |lease| lease.start_renewal(slots, now)) {
                (Some((position, op)), _) => {
                    return Some(Due::Renewal(RenewalId(token, position), op));
                }
                (None, users) if !users.is_empty() => return Some(Due::Extension(users)),
                (None, _) => {}
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// `None` if it was lost already.
    fn lose(&mut self, token: Token, error: Error) -> Option<Loss> {
        let keys = self.change(token, |lease| lease.lose(&error))?;
        Some(Loss { token, keys, users: self.users(token).collect(), error })
    }

    fn users(&self, token: Token) -> impl Iterator<Item = RequestId> {
        let range = (token, RequestId(0))..=(token, RequestId(u64::MAX));
        self.users.range(range).map(|(_, user)| *user)
    }

    /// Also returns the lease's users, if the change has moved the time until which it is safe.
    fn change_safety<T>(
        &mut self,
        token: Token,
        change: impl FnOnce(&mut Lease) -> T,
    ) -> (T, Vec<RequestId>) {
        let (before, value) = (self.safe_until(token), self.change(token, change));
        let has_moved = self.safe_until(token) != before;
        (value, if has_moved { self.users(token).collect() } else { Vec::new() })
    }

    /// Changes a live lease, and keeps its timer right.
    fn change<T>(&mut self, token: Token, change: impl FnOnce(&mut Lease) -> T) -> T {
        let (lease, timer) = &mut **self.live.get_mut(&token).expect(LIVE);
        let value = change(lease);
        self.timers.set(&token, timer, lease.deadline());
        value
    }
}

#[cfg(test)]
impl Leases {
    /// Checks the invariant. The lock table's `uses` must name exactly each lease's users and keys.
    pub(super) fn check(&self, uses: &BTreeSet<(Token, RequestId, Key)>, now: Instant) {
        let mut keys = BTreeSet::new();
        for (token, live) in &self.live {
            live.0.check(now);
            keys.extend(live.0.keys().iter().map(|key| (*token, key.clone())));
        }
        assert_eq!(self.users, uses.iter().map(|(token, user, _)| (*token, *user)).collect());
        assert_eq!(keys, uses.iter().map(|(token, _, key)| (*token, key.clone())).collect());
        self.timers.check(self.live.iter().map(|(token, live)| (token, &live.1)));
    }
}

const LIVE: &str = "a lease outlives its users";
