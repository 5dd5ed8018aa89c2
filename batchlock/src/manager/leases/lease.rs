//! One lease: its keys, and how long they are safe.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::renewal::{Renewal, Schedule};
use crate::manager::request::Options;
use crate::protocol::{
    Action, Error, Expiry, Generation, Key, Keys, Label, LeaseFences, LeaseRecord, LeaseSummary,
    Mode, MoveKind, Op, Owner, Provenance, Release, Renew, Source, Token, keys, ttl_for,
};
use crate::replication::{Copies, LeaseReport, Message, NewLease};
use crate::support::earliest;
use crate::transport::Partition;

pub(super) struct Lease {
    token: Token,
    mode: Mode,
    weight: u32,
    /// The keys as they were granted. Those that are released early are only listed in `released`,
    /// which is cheaper than a copy.
    keys: Keys,
    released: BTreeSet<Key>,
    /// One for each partition of the keys, from the first renewal on. Their positions never change.
    renewals: SmallVec<[Renewal; 1]>,
    copies: Copies,
    schedule: Schedule,
    length: Duration,
    label: Label,
    acquired_ms: u64,
    fences: LeaseFences,
    /// The operation that makes this lease out of an exclusive one, until the store has answered it. It
    /// counts as the first renewal.
    downgrade: Option<Box<Op>>,
    loss: Option<Error>,
}

impl Lease {
    pub(super) fn new(taken: NewLease, options: &Options, schedule: Schedule) -> Self {
        let NewLease {
            token,
            keys,
            mode,
            weight,
            sent,
            ttl,
            acquired_ms,
            fences,
            generation,
            copies,
        } = taken;
        let mut renewal = Renewal::new(keys.clone(), (sent, generation), ttl, schedule);
        if let Some(delay) = copies.early_renewal() {
            renewal.set_due_by(sent + delay);
        }
        Self {
            token,
            mode,
            weight,
            renewals: [renewal].into(),
            copies,
            keys,
            released: BTreeSet::new(),
            schedule,
            length: options.lease,
            label: options.label.clone(),
            acquired_ms,
            fences,
            downgrade: None,
            loss: None,
        }
    }

    /// Makes a share out of one of this exclusive lease's keys. Until the store answers, it has the key in
    /// one form or the other, so the share is safe for as long as the key was.
    pub(super) fn downgrade(
        &self,
        key: &Key,
        owner: Owner,
        (token, label): (Token, Label),
        now: Instant,
    ) -> Self {
        let keys = Keys::from([key.clone()]);
        let mut renewal = self.renewal_of(key).expect("each key is in a renewal").clone();
        renewal.keys = keys.clone();
        renewal.start(self.length, now);
        let fences = LeaseFences::Same(self.fences.highest(&keys));
        let provenance =
            Some(Provenance { confirmed_in: renewal.confirmed_in, fences: fences.clone() });
        let source = Source { owner, provenance, kind: MoveKind::Downgrade };
        let op =
            Op::hand_over(keys.clone(), Mode::Shared, source, (token, self.length), label.clone());
        Self {
            token,
            mode: Mode::Shared,
            weight: 1,
            keys,
            released: BTreeSet::new(),
            renewals: [renewal].into(),
            copies: Copies::default(),
            schedule: Schedule { cutoff: None, ..self.schedule },
            length: self.length,
            label,
            acquired_ms: self.acquired_ms,
            fences,
            downgrade: Some(op.into()),
            loss: None,
        }
    }

    pub(super) fn unanswered_downgrade(&self) -> Option<Op> {
        self.downgrade.as_deref().cloned()
    }

    /// Records the store's answer to the downgrade. Returns whether it is the first.
    pub(super) fn finish_downgrade(&mut self, fence: Option<u64>) -> bool {
        let is_first = self.downgrade.take().is_some();
        if let Some(fence) = fence.filter(|_| is_first) {
            self.fences = LeaseFences::Same(fence);
        }
        is_first
    }

    pub(super) fn release(&mut self, keys: &[Key]) {
        self.released.extend(keys.iter().cloned());
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.keys.binary_search(key).is_ok() && !self.released.contains(key)
    }

    /// What the store would say about one of its keys.
    pub(super) fn summary(&self, key: &Key, now: Instant) -> LeaseSummary<'_> {
        let ttl = self.renewal_of(key).map(|it| it.expires() - now);
        let Self { token, mode, weight, acquired_ms, ref label, .. } = *self;
        LeaseSummary { token, mode, weight, label, acquired_ms, ttl }
    }

    fn renewal_of(&self, key: &Key) -> Option<&Renewal> {
        self.renewals.iter().find(|renewal| renewal.keys.binary_search(key).is_ok())
    }

    pub(super) fn release_of(&self, keys: Keys) -> Message {
        let provenance = self.provenance();
        let action = Action::Release(Release { token: self.token, mode: self.mode, provenance });
        self.copies.address_release(Op { keys, action })
    }

    /// What lets the store restore the lease. One that is lost must stay lost.
    pub(super) fn provenance(&self) -> Option<Provenance> {
        let held = self.renewals.iter().filter(|it| self.loss.is_none() && !it.keys.is_empty());
        let confirmed_in = held.map(|renewal| renewal.confirmed_in).min()?;
        Some(Provenance { confirmed_in, fences: self.fences.clone() })
    }

    /// Takes in a report from the store. Returns the error if the report shows that the lease is
    /// lost.
    pub(super) fn note(&mut self, report: &LeaseReport, now: Instant) -> Option<Error> {
        // A key that was released while the call was in flight is missing, but not lost.
        if let Some(key) = report.missing.iter().find(|key| self.has(key)) {
            return self.copies.note_missing(report, now).then(|| report.loss(key));
        }
        // A hold that uses only some of the keys verifies only those.
        let is_covered =
            |key| report.named.binary_search(key).is_ok() || self.released.contains(key);
        self.copies.note_present(report, || self.keys.iter().all(is_covered), now);
        None
    }

    /// The message that puts its keys back where the store has forgotten them, if that is due.
    pub(super) fn start_restore(&mut self, now: Instant) -> Option<Message> {
        let (ttl, Self { copies, keys, released, label, token, loss: None, .. }) =
            (self.ttl(now), self)
        else {
            return None;
        };
        copies.start_restore(|| {
            (keys::filter(keys, |key| !released.contains(key)), label.clone(), *token, ttl)
        })
    }

    /// Whether the latest renewal has shown that the store no longer has the lease.
    pub(super) fn is_forgotten(&self) -> bool {
        self.copies.are_gone()
    }

    pub(super) fn label(&self) -> &Label {
        &self.label
    }

    /// Sets the length for its next renewals. A longer one is sent at once.
    pub(super) fn set_length(&mut self, length: Duration, now: Instant) {
        if std::mem::replace(&mut self.length, length) < length {
            self.renewals.iter_mut().for_each(|renewal| renewal.hasten(now));
        }
    }

    /// Whether a request that wants `ttl` would be worse off under this lease than under its own.
    /// Its own would never have less than two thirds of `ttl` left.
    pub(super) fn is_too_short_for(&self, ttl: Duration, now: Instant) -> bool {
        self.renewals.iter().any(|it| it.ttl() < ttl || it.expires() < now + ttl * 2 / 3)
    }

    /// A call that was sent at `sent` has made all its keys last for `ttl`.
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

    /// The error for a lease that has run out and is not yet marked as lost.
    pub(super) fn expiry(&self, now: Instant) -> Option<Error> {
        let end = self.safe_until();
        (self.loss.is_none() && end.at <= now).then(|| end.loss(&self.keys()))
    }

    /// Marks it as lost, and returns its keys unless it already was. It is still renewed, so that
    /// the keys which it has left stay held until their bodies stop.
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

    /// Starts a renewal that is due, and returns its position. A renewal that is no longer needed
    /// is stopped instead.
    pub(super) fn start_renewal(
        &mut self,
        partition: impl Fn(&Keys) -> Vec<Keys>,
        now: Instant,
    ) -> Option<(usize, Op)> {
        let is_due = |renewal: &Renewal| renewal.due_at().is_some_and(|at| at <= now);
        let position = self.renewals.iter().position(is_due)?;
        self.split(position, partition);
        let (renew, renewal) = (self.renew(now), &mut self.renewals[position]);
        if renewal.keys.is_empty() || self.schedule.cutoff.is_some_and(|cutoff| cutoff <= now) {
            renewal.stop();
            return None;
        }
        renewal.start(renew.ttl, now);
        self.copies.begin_renewal(now);
        Some((position, Op { keys: renewal.keys.clone(), action: Action::Renew(renew) }))
    }

    pub(super) fn renew(&self, now: Instant) -> Renew {
        let Self { token, mode, weight, acquired_ms, ref label, .. } = *self;
        let record = |provenance| {
            LeaseRecord { provenance, weight, acquired_ms, label: label.clone() }.into()
        };
        Renew {
            token,
            ttl: self.ttl(now),
            mode,
            fence: self.copies.fence(),
            record: self.provenance().map(record),
        }
    }

    /// The TTL for a renewal that is sent now.
    fn ttl(&self, now: Instant) -> Duration {
        ttl_for(self.length, self.schedule.cutoff.map(|cutoff| cutoff - now))
    }

    pub(super) fn finish_renewal(
        &mut self,
        position: usize,
        confirmed_in: Option<Generation>,
        now: Instant,
    ) {
        let confirmed_in = confirmed_in.filter(|_| self.copies.is_renewed());
        self.renewals[position].finish(confirmed_in, now, self.schedule);
    }

    pub(super) fn renew_early(&mut self, partition: &Partition, now: Instant) {
        let is_there = |it: &&mut Renewal| it.keys.iter().any(|key| partition.contains(key));
        self.renewals.iter_mut().filter(is_there).for_each(|renewal| renewal.hasten(now));
    }

    pub(super) fn keys(&self) -> Keys {
        keys::filter(&self.keys, |key| !self.released.contains(key))
    }

    /// Drops a renewal's released keys, and splits it so that each renewal covers one partition.
    fn split(&mut self, position: usize, partition: impl Fn(&Keys) -> Vec<Keys>) {
        let held = keys::filter(&self.renewals[position].keys, |key| !self.released.contains(key));
        let mut groups = partition(&held).into_iter();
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
