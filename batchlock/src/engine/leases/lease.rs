//! One lease: its keys, and how long they are safe.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::copies::Copies;
use super::renewal::{Renewal, Schedule};
use crate::engine::answer::Answer;
use crate::engine::request::Options;
use crate::engine::slots::Slots;
use crate::engine::ticket::Ticket;
use crate::engine::timers::earliest;
use crate::engine::ttl::{Expiry, ttl_for};
use crate::input::keys::{self, Key, Keys};
use crate::store::record::{Identity, Shares};
use crate::store::{
    Acquire, Action, Label, Members, Occupant, Op, Release, Renew, ServerId, Take, Token,
};
use crate::{Error, Mode};

/// How soon a lease that a bare majority has granted is renewed, and so taken on the other members.
const SPREAD: Duration = Duration::from_millis(100);

/// Keys that bear one token in the store: a batch's exclusive keys, or the row of one other key.
#[derive(Debug)]
pub(in crate::engine) struct Taken {
    pub(in crate::engine) token: Token,
    pub(in crate::engine) keys: Keys,
    pub(in crate::engine) mode: Mode,
    /// They are known to last for `ttl` from `sent`.
    pub(in crate::engine) sent: Instant,
    pub(in crate::engine) ttl: Duration,
    pub(in crate::engine) acquired_ms: u64,
    /// `None` with one member.
    pub(in crate::engine) copies: Option<Box<Copies>>,
}

pub(super) struct Lease {
    token: Token,
    mode: Mode,
    /// As they were taken. Those that go before the rest are only noted, so that each costs little.
    keys: Keys,
    released: BTreeSet<Key>,
    /// One for each server, once it has been renewed. Their positions never change.
    renewals: SmallVec<[Renewal; 1]>,
    copies: Option<Box<Copies>>,
    schedule: Schedule,
    length: Duration,
    label: Label,
    acquired_ms: u64,
    loss: Option<Error>,
}

impl Lease {
    pub(super) fn new(taken: Taken, options: &Options, schedule: Schedule) -> Self {
        let Taken { token, keys, mode, sent, ttl, acquired_ms, copies } = taken;
        let mut renewal = Renewal::new(keys.clone(), sent, ttl, schedule);
        if copies.as_ref().is_some_and(|copies| !copies.is_on_all()) {
            renewal.set_due_by(sent + SPREAD);
        }
        Self {
            token,
            mode,
            renewals: [renewal].into(),
            copies,
            keys,
            released: BTreeSet::new(),
            schedule,
            length: options.lease,
            label: options.label.clone(),
            acquired_ms,
            loss: None,
        }
    }

    pub(super) fn release(&mut self, keys: &[Key]) {
        self.released.extend(keys.iter().cloned());
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.keys.binary_search(key).is_ok() && !self.released.contains(key)
    }

    pub(super) fn occupant(&self, key: &Key, identity: &Identity, now: Instant) -> Occupant {
        let renewal = self.renewals.iter().find(|it| it.keys.binary_search(key).is_ok());
        let ttl = renewal.map(|renewal| renewal.expires() - now);
        let Self { token, acquired_ms, ref label, .. } = *self;
        let value = if self.mode == Mode::Exclusive {
            identity.record(token, acquired_ms, label)
        } else {
            let (owner, who) = (identity.owner(token), identity.who_in_a_row(acquired_ms, label));
            let expiry = Duration::from_millis(acquired_ms) + ttl.unwrap_or_default();
            Shares::write(self.mode, [(&*owner, &*who, expiry)].into_iter()).into()
        };
        Occupant { value: Some(value), ttl }
    }

    pub(super) fn release_of(&self, keys: Keys) -> Op {
        let copies = self.copies.as_deref();
        let (members, lives) = copies.map_or((Members::ALL, None), |it| (it.reached(), it.lives()));
        let (token, is_share) = (self.token, self.mode != Mode::Exclusive);
        Op { keys, action: Action::Release(Release { token, is_share, members, lives }) }
    }

    /// What a member has said of its keys: that one is `missing`, or that none is. Returns whether
    /// that loses it.
    pub(super) fn note(&mut self, answer: &Answer, missing: Option<&Key>, now: Instant) -> bool {
        let Some(copies) = &mut self.copies else { return missing.is_some() };
        if missing.is_some() {
            return copies.note_missing(answer, now);
        }
        // A borrower's last renewal names only its own.
        let is_named = |key| answer.op.keys.binary_search(key).is_ok();
        if self.keys.iter().all(|key| is_named(key) || self.released.contains(key)) {
            copies.note_present(answer, now);
        }
        false
    }

    /// Takes its keys on the members that lack them, ahead of any waiter there.
    pub(super) fn start_retake(&mut self, now: Instant) -> Option<Op> {
        let members = self.copies.as_mut().filter(|_| self.loss.is_none())?.start_retake()?;
        let (Renew { token, ttl, .. }, label) = (self.renew(now), self.label.clone());
        let (rank, take) = (Ticket::FOREMOST_RANK, Take::EXCLUSIVE);
        let acquire = Acquire { token, ttl, label, rank, enqueue: false, take, members };
        Some(Op { keys: self.keys(), action: Action::Acquire(acquire) })
    }

    pub(super) fn is_forgotten(&self) -> bool {
        self.copies.as_ref().is_some_and(|copies| copies.is_forgotten())
    }

    pub(super) fn label(&self) -> &Label {
        &self.label
    }

    /// Sets the length of its next renewals. A longer one takes effect at once.
    pub(super) fn set_length(&mut self, length: Duration, now: Instant) {
        if std::mem::replace(&mut self.length, length) < length {
            self.renewals.iter_mut().for_each(|renewal| renewal.hasten(now));
        }
    }

    /// Whether a reader who asks for `ttl` would be worse off under this lease than under its own.
    /// Just before a renewal, its own would have two thirds of that left.
    pub(super) fn is_too_short_for(&self, ttl: Duration, now: Instant) -> bool {
        self.renewals.iter().any(|it| it.ttl() < ttl || it.expires() < now + ttl * 2 / 3)
    }

    /// A call that was `sent` has made all its keys last for `ttl`.
    pub(super) fn extend(&mut self, sent: Instant, ttl: Duration) {
        self.renewals.iter_mut().for_each(|renewal| renewal.extend(sent, ttl));
    }

    pub(super) fn length(&self) -> Duration {
        self.length
    }

    pub(super) fn safe_until(&self) -> Expiry {
        let renewed = self.renewals.iter().map(|it| it.safe_until().map(Expiry::of_the_lease));
        let cutoff = self.schedule.cutoff.map(Expiry::of_max_hold);
        earliest(renewed.chain([cutoff])).expect("a lease has a key")
    }

    pub(super) fn loss(&self) -> Option<&Error> {
        self.loss.as_ref()
    }

    /// The error for a lease that has run out, and is not yet known to be lost.
    pub(super) fn expiry(&self, now: Instant) -> Option<Error> {
        let end = self.safe_until();
        (self.loss.is_none() && end.at <= now).then(|| end.loss(&self.keys()))
    }

    /// Returns its keys, unless it was lost already. It is still renewed: the keys that it has left
    /// stay held until their bodies stop.
    pub(super) fn lose(&mut self, error: &Error) -> Option<Keys> {
        if self.loss.is_some() {
            return None;
        }
        self.loss = Some(error.clone());
        Some(self.keys())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let due = self.renewals.iter().map(Renewal::due_at);
        earliest(due.chain([self.loss.is_none().then(|| self.safe_until().at)]))
    }

    /// Starts a renewal that is due, unless it has become needless, and returns its position.
    pub(super) fn start_renewal(&mut self, slots: &Slots, now: Instant) -> Option<(usize, Op)> {
        let is_due = |renewal: &Renewal| renewal.due_at().is_some_and(|at| at <= now);
        let position = self.renewals.iter().position(is_due)?;
        self.split(position, slots);
        let (renew, renewal) = (self.renew(now), &mut self.renewals[position]);
        if renewal.keys.is_empty() || self.schedule.cutoff.is_some_and(|cutoff| cutoff <= now) {
            renewal.stop();
            return None;
        }
        renewal.start(renew.ttl, now);
        self.copies.iter_mut().for_each(|copies| copies.begin_round(now));
        Some((position, Op { keys: renewal.keys.clone(), action: Action::Renew(renew) }))
    }

    pub(super) fn renew(&self, now: Instant) -> Renew {
        let ttl = ttl_for(self.length, self.schedule.cutoff.map(|cutoff| cutoff - now));
        let fence = self.copies.as_ref().map_or(0, |copies| copies.fence());
        Renew { token: self.token, ttl, is_share: self.mode != Mode::Exclusive, fence }
    }

    pub(super) fn finish_renewal(&mut self, position: usize, is_confirmed: bool, now: Instant) {
        let is_confirmed = is_confirmed && self.copies.as_ref().is_none_or(|it| it.is_confirmed());
        self.renewals[position].finish(is_confirmed, now, self.schedule);
    }

    pub(super) fn renew_early(&mut self, server: Option<ServerId>, slots: &Slots, now: Instant) {
        let is_there = |it: &&mut Renewal| it.keys.iter().any(|key| slots.is_on(key, server));
        self.renewals.iter_mut().filter(is_there).for_each(|renewal| renewal.hasten(now));
    }

    pub(super) fn keys(&self) -> Keys {
        keys::filter(&self.keys, |key| !self.released.contains(key))
    }

    /// Leaves a renewal with the keys of one server that are still held, as far as the map says.
    fn split(&mut self, position: usize, slots: &Slots) {
        let held = keys::filter(&self.renewals[position].keys, |key| !self.released.contains(key));
        let mut groups = slots.by_server(&held).into_iter().map(|(_, keys)| keys);
        self.renewals[position].keys = groups.next().unwrap_or_default();
        for keys in groups {
            let mut other = self.renewals[position].clone();
            other.keys = keys;
            self.renewals.push(other);
        }
    }

    #[cfg(test)]
    pub(super) fn check(&self, now: Instant) {
        assert!(self.loss.is_some() || now < self.safe_until().at, "it ran out unnoticed");
        self.renewals.iter().for_each(|renewal| renewal.check(self.schedule.cutoff, now));
        let renewed = Vec::from_iter(self.renewals.iter().flat_map(|it| it.keys.iter()));
        assert!(!self.keys().is_empty() && self.keys().iter().all(|key| renewed.contains(&key)));
    }
}
