//! A *lease* is a token and the keys that bear it in the store. This component owns whether each
//! lease is lost.
//!
//! A lease belongs to the locker, and requests *use* it. The first user is the request that took
//! it, its *taker*. Other requests can then borrow its keys or join it.
//!
//! **Invariant.** A lease ends with its last user. Unless it can be joined, it is renewed only
//! until its taker's `max_hold` is up. A token that has been released is never used again.

mod lease;
mod renewal;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::lease::Lease;
use self::renewal::Schedule;
use super::request::Options;
use crate::protocol::{
    Action, Error, Expiry, Generation, Key, Keys, Label, LeaseSummary, Op, Owner, Provenance,
    RequestId, Token,
};
use crate::replication::{LeaseReport, Message, NewLease};
use crate::support::{Timer, Timers};
use crate::transport::Partition;

pub(crate) struct Leases {
    live: HashMap<Token, Box<(Lease, Timer)>>,
    users: BTreeMap<(Token, RequestId), User>,
    timers: Timers<Token>,
    tokens_issued: u64,
    epoch: Instant,
}

#[derive(Default)]
struct User {
    claims: usize,
    /// The lease length that it asked for, unless it only borrows. A lease lasts for the longest
    /// that any user wants.
    length: Option<Duration>,
}

pub(super) enum LeaseEvent {
    Renewal(RenewalId, Op),
    Restore(Message),
    /// The lease of these users is now safe until a different time.
    Extension(Vec<RequestId>),
    Loss(LeaseLoss),
}

/// Names the renewal of one partition of a lease's keys.
#[derive(Clone, Copy)]
pub(crate) struct RenewalId(Token, usize);

/// A lease that has just been lost.
pub(super) struct LeaseLoss {
    pub(super) token: Token,
    pub(super) keys: Keys,
    pub(super) users: Vec<RequestId>,
    pub(super) error: Error,
}

impl Leases {
    pub(super) fn new(epoch: Instant) -> Self {
        let (live, users, timers) = Default::default();
        Self { live, users, timers, tokens_issued: 0, epoch }
    }

    /// Issues a token, and reserves this many more after it.
    pub(crate) fn new_token(&mut self, reserved: usize) -> Token {
        let token = Token(self.tokens_issued + 1);
        self.tokens_issued = token.reserved(reserved).0 - 1;
        token
    }

    /// Starts a lease that the store has granted to `taker`. The taker's `cutoff` binds its
    /// borrowers too, but not requests that join the lease.
    pub(crate) fn open(
        &mut self,
        taker: RequestId,
        taken: NewLease,
        options: &Options,
        cutoff: Option<Instant>,
    ) {
        let (token, cutoff) = (taken.token, cutoff.filter(|_| !taken.mode.is_joinable()));
        let user = User { claims: taken.keys.len(), length: Some(options.lease) };
        let schedule = Schedule { epoch: self.epoch, cutoff };
        let (lease, mut timer) = (Lease::new(taken, options, schedule), Timer::default());
        self.timers.set(&token, &mut timer, lease.deadline());
        self.live.insert(token, Box::new((lease, timer)));
        self.users.insert((token, taker), user);
    }

    /// Moves `key` and its `readers` from the exclusive lease `old`, whose owner is given, to a new share.
    /// Returns the operation that does the same in the store.
    pub(super) fn downgrade(
        &mut self,
        (old, owner): (Token, Owner),
        key: &Key,
        (token, label): (Token, Label),
        readers: &[RequestId],
        now: Instant,
    ) -> Op {
        let lease = self.live[&old].0.downgrade(key, owner, (token, label), now);
        let (op, length) = (lease.unanswered_downgrade().expect("it is new"), Some(lease.length()));
        let mut timer = Timer::default();
        self.timers.set(&token, &mut timer, lease.deadline());
        self.live.insert(token, Box::new((lease, timer)));
        for reader in readers {
            self.users.insert((token, *reader), User { claims: 1, length });
            // The downgrade takes the place of this release.
            self.leave(old, *reader, 1, [key.clone()].into());
        }
        op
    }

    /// Takes in the answer to a downgrade. Returns `None` if the lease has ended or has had an answer.
    pub(super) fn finish_downgrade(
        &mut self,
        token: Token,
        fence: Option<u64>,
        confirmed_in: Option<Generation>,
        now: Instant,
    ) -> Option<LeaseEvent> {
        let is_first = self.live.get_mut(&token)?.0.finish_downgrade(fence);
        is_first.then(|| self.finish_renewal(RenewalId(token, 0), confirmed_in, now))?
    }

    /// Adds a user, whose attempt has claimed this many of the lease's keys.
    pub(super) fn join(&mut self, token: Token, user: RequestId, claims: usize) {
        self.users.entry((token, user)).or_default().claims += claims;
    }

    /// A user that has joined the lease has now been granted, and wants it to have this `length`.
    pub(super) fn admit(&mut self, token: Token, user: RequestId, length: Duration, now: Instant) {
        self.users.entry((token, user)).and_modify(|user| user.length = Some(length));
        self.change(token, |lease| lease.set_length(length.max(lease.length()), now));
    }

    /// Whether a request that joins the lease, and wants `ttl`, must also extend it.
    pub(super) fn is_too_short_for(&self, token: Token, ttl: Duration, now: Instant) -> bool {
        self.live[&token].0.is_too_short_for(ttl, now)
    }

    /// A join that was sent at `sent` has made the lease last for `ttl`.
    pub(super) fn extend(&mut self, token: Token, sent: Instant, ttl: Duration) -> LeaseEvent {
        LeaseEvent::Extension(self.change_safety(token, |lease| lease.extend(sent, ttl)).1)
    }

    /// Records that a request has dropped claims, and returns the release of the keys that are now
    /// `unused`. The token of an attempt that was not granted has no lease, and is ignored.
    pub(super) fn leave(
        &mut self,
        token: Token,
        user: RequestId,
        claims: usize,
        unused: Keys,
    ) -> Option<Message> {
        let Entry::Occupied(mut user) = self.users.entry((token, user)) else { return None };
        user.get_mut().claims -= claims;
        if user.get().claims == 0 {
            user.remove();
        }
        let release = if self.users(token).next().is_some() {
            self.change(token, |lease| lease.release(&unused));
            self.live[&token].0.release_of(unused)
        } else {
            let (lease, timer) = &mut *self.live.remove(&token).expect(LIVE);
            self.timers.set(&token, timer, None);
            lease.release_of(unused)
        };
        Some(release).filter(|release| !release.op.keys.is_empty())
    }

    pub(super) fn is_used_by(&self, token: Token, user: RequestId) -> bool {
        self.users.contains_key(&(token, user))
    }

    /// When the lease is lost unless it is renewed.
    pub(super) fn safe_until(&self, token: Token) -> Expiry {
        self.live[&token].0.safe_until()
    }

    /// The lease's label and its length.
    pub(super) fn terms(&self, token: Token) -> (Label, Duration) {
        let lease = &self.live[&token].0;
        (lease.label().clone(), lease.length())
    }

    pub(super) fn provenance(&self, token: Token) -> Option<Provenance> {
        self.live[&token].0.provenance()
    }

    pub(crate) fn loss(&self, token: Token) -> Option<&Error> {
        self.live[&token].0.loss()
    }

    pub(super) fn summary(&self, token: Token, key: &Key, now: Instant) -> LeaseSummary<'_> {
        self.live[&token].0.summary(key, now)
    }

    pub(super) fn contains(&self, token: Token) -> bool {
        self.live.contains_key(&token)
    }

    pub(super) fn has_key(&self, token: Token, key: &Key) -> bool {
        self.live.get(&token).is_some_and(|live| live.0.has(key))
    }

    /// Takes in a report from the store. Its lease may have ended since.
    pub(super) fn note(&mut self, report: &LeaseReport, now: Instant) -> Option<LeaseEvent> {
        let (lease, _) = &mut **self.live.get_mut(&report.token)?;
        match lease.note(report, now) {
            Some(error) => self.lose(report.token, error).map(LeaseEvent::Loss),
            None => lease.start_restore(now).map(LeaseEvent::Restore),
        }
    }

    /// An extra renewal. It can find a loss, but is not counted as extending the lease. A renewal could
    /// pass a downgrade that is still on its way, so that is repeated instead.
    pub(super) fn renewal(&self, token: Token, keys: Keys, now: Instant) -> Op {
        let lease = &self.live[&token].0;
        lease
            .unanswered_downgrade()
            .unwrap_or_else(|| Op { keys, action: Action::Renew(lease.renew(now)) })
    }

    /// Ends a renewal, which was confirmed in this generation or else failed. The lease may have
    /// ended while it was in flight.
    pub(super) fn finish_renewal(
        &mut self,
        RenewalId(token, position): RenewalId,
        confirmed_in: Option<Generation>,
        now: Instant,
    ) -> Option<LeaseEvent> {
        let is_forgotten = self.live.get(&token)?.0.is_forgotten();
        let finish = |lease: &mut Lease| lease.finish_renewal(position, confirmed_in, now);
        let ((), users) = self.change_safety(token, finish);
        if is_forgotten {
            let error = Error::taken_away(&self.live[&token].0.keys()[0]);
            return self.lose(token, error).map(LeaseEvent::Loss);
        }
        Some(LeaseEvent::Extension(users))
    }

    /// Renews the leases in a partition now, to find out whether the store still has them.
    pub(super) fn renew_all(&mut self, partition: &Partition, now: Instant) {
        for (token, live) in &mut self.live {
            let (lease, timer) = &mut **live;
            lease.renew_early(partition, now);
            self.timers.set(token, timer, lease.deadline());
        }
    }

    pub(super) fn pop_due(
        &mut self,
        partition: impl Fn(&Keys) -> Vec<Keys>,
        now: Instant,
    ) -> Option<LeaseEvent> {
        loop {
            let token = self.timers.due(now)?;
            if let Some(error) = self.live[&token].0.expiry(now) {
                return self.lose(token, error).map(LeaseEvent::Loss);
            }
            let longest = self.users.range(all_of(token)).filter_map(|(_, it)| it.length).max();
            let start = |lease: &mut Lease| {
                if let Some(length) = longest {
                    lease.set_length(length, now);
                }
                lease.start_renewal(&partition, now)
            };
            match self.change_safety(token, start) {
                (Some((position, op)), _) => {
                    return Some(LeaseEvent::Renewal(RenewalId(token, position), op));
                }
                (None, users) if !users.is_empty() => return Some(LeaseEvent::Extension(users)),
                (None, _) => {}
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// Marks a lease as lost. Returns `None` if it already was.
    fn lose(&mut self, token: Token, error: Error) -> Option<LeaseLoss> {
        let keys = self.change(token, |lease| lease.lose(&error))?;
        Some(LeaseLoss { token, keys, users: self.users(token).collect(), error })
    }

    fn users(&self, token: Token) -> impl Iterator<Item = RequestId> {
        self.users.range(all_of(token)).map(|((_, user), _)| *user)
    }

    /// Changes a lease. Also returns its users, if the change has moved the time until which it is
    /// safe.
    fn change_safety<T>(
        &mut self,
        token: Token,
        change: impl FnOnce(&mut Lease) -> T,
    ) -> (T, Vec<RequestId>) {
        let (before, value) = (self.safe_until(token), self.change(token, change));
        let has_moved = self.safe_until(token) != before;
        (value, if has_moved { self.users(token).collect() } else { Vec::new() })
    }

    /// Changes a lease, and updates its timer.
    fn change<T>(&mut self, token: Token, change: impl FnOnce(&mut Lease) -> T) -> T {
        let (lease, timer) = &mut **self.live.get_mut(&token).expect(LIVE);
        let value = change(lease);
        self.timers.set(&token, timer, lease.deadline());
        value
    }
}

#[cfg(test)]
impl Leases {
    pub(super) fn uses(&self) -> impl Iterator<Item = (Token, RequestId)> {
        self.users.keys().copied()
    }

    /// Checks the invariant. The lock table's `uses` must name exactly each lease's users and keys.
    pub(super) fn check(
        &self,
        uses: &std::collections::BTreeSet<(Token, RequestId, Key)>,
        now: Instant,
    ) {
        let mut keys = std::collections::BTreeSet::new();
        for (token, live) in &self.live {
            live.0.check(now);
            keys.extend(live.0.keys().iter().map(|key| (*token, key.clone())));
        }
        let claims = self.users.iter().flat_map(|(id, user)| std::iter::repeat_n(*id, user.claims));
        assert!(claims.eq(uses.iter().map(|(token, user, _)| (*token, *user))), "users differ");
        assert_eq!(keys, uses.iter().map(|(token, _, key)| (*token, key.clone())).collect());
        self.timers.check(self.live.iter().map(|(token, live)| (token, &live.1)));
    }
}

fn all_of(token: Token) -> std::ops::RangeInclusive<(Token, RequestId)> {
    (token, RequestId(0))..=(token, RequestId(u64::MAX))
}

const LIVE: &str = "a lease outlives its users";
