//! One try for a whole batch. On a cluster it is several calls, granted together or rolled back.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use smallvec::SmallVec;

use crate::engine::answer::Answer;
use crate::engine::leases::Taken;
use crate::engine::lock_table::{Refusal, Tokens};
use crate::engine::ttl::safe_until;
use crate::input::keys::{self, Key, Keys};
use crate::store::{Acquire, Occupant, Op, Rank, Take, Token, Verdict, Way};
use crate::{Error, Holder, Mode};

pub(in crate::engine) struct Attempt {
    token: Token,
    rank: Rank,
    /// The keys asked of the store. The rest of the batch is borrowed, or from the `kept` leases.
    keys: Keys,
    kept: Tokens,
    take: Take,
    ttl: Duration,
    began: Instant,
}

pub(in crate::engine) enum Conclusion<'a> {
    /// The new leases. There is none for a row that it joined.
    Granted(SmallVec<[Taken; 1]>),
    Refused {
        key: &'a Key,
        /// `None` if only the key's queue was in the way.
        occupant: Option<&'a Occupant>,
        is_first: bool,
        refusal: Refusal,
    },
    /// The key does not bear the token that it was to join or take over.
    Missing(&'a Key),
    /// The store granted it, but its replicas did not confirm that in this time.
    Unconfirmed(Error, Duration),
    /// The store granted it, but it may have expired since.
    TooLate(Error),
}

impl Attempt {
    pub(super) fn new(keys: Keys, kept: Tokens, acquire: &Acquire, began: Instant) -> Self {
        let Acquire { token, rank, ttl, ref take, .. } = *acquire;
        Self { token, rank, keys, kept, take: take.clone(), ttl, began }
    }

    pub(in crate::engine) fn conclude<'a>(
        &self,
        answers: &'a [Answer],
        now: Instant,
    ) -> Conclusion<'a> {
        if let Some(no) = answers.iter().find_map(|answer| self.refusal(answer)) {
            return no;
        }
        let took_keys = answers.iter().filter(|answer| answer.taken_keys().next().is_some());
        let sent = took_keys.clone().map(|answer| answer.sent).min().unwrap_or(now);
        if let Some(error) = took_keys.clone().find_map(|it| it.replication.clone().err()) {
            return Conclusion::Unconfirmed(error, now - sent);
        }
        if safe_until(sent, self.ttl) <= now {
            let cause = "its answer took longer than the lease; raise the lease";
            return Conclusion::TooLate(Error::unavailable(cause));
        }
        let acquired_ms = answers.iter().find_map(|answer| answer.clock).unwrap_or(0) / 1000;
        let taken =
            |(keys, token, mode)| Taken { token, keys, mode, sent, ttl: self.ttl, acquired_ms };
        let keys = match self.take {
            Take::Any(at_most) => self.first_picked(at_most, answers),
            Take::All(_) | Take::From(_) => self.keys.clone(),
        };
        Conclusion::Granted(self.leases(&keys).map(taken).collect())
    }

    /// The leases that it has kept keys from, and those whose readers it asks to join.
    pub(in crate::engine) fn joins(&self) -> impl Iterator<Item = Token> {
        let shares = if let Take::All(shares) = &self.take { shares.pairs() } else { &[] };
        let joined = shares.iter().filter(|(_, share)| share.is_join).map(|(_, share)| share.token);
        self.kept.iter().copied().chain(joined)
    }

    /// The releases for whatever the `answers` may have taken, but for the `kept` keys.
    pub(in crate::engine) fn rollback(&self, answers: &[Answer], kept: &[Key]) -> Vec<Op> {
        let mut releases = Vec::new();
        for answer in answers {
            let taken = match answer.verdict {
                Verdict::Refused { owns_some: false, .. } => continue,
                // An earlier copy may yet run, and take others.
                Verdict::Picked(_) if !answer.is_repeat => answer.taken_keys().cloned().collect(),
                _ => answer.op.keys.clone(),
            };
            let unkept = keys::filter(&taken, |key| kept.binary_search(key).is_err());
            releases.extend(self.releases(&unkept));
        }
        releases
    }

    /// The releases for an attempt with no clear answer, which may have taken any of its keys.
    /// What never left needs none.
    pub(in crate::engine) fn abort(self, may_have_run: bool) -> Vec<Op> {
        if may_have_run { self.releases(&self.keys).collect() } else { Vec::new() }
    }

    fn refusal<'a>(&self, answer: &'a Answer) -> Option<Conclusion<'a>> {
        let Verdict::Refused { index, ref occupant, usage, is_first, .. } = answer.verdict else {
            return answer.missing_keys().next().map(Conclusion::Missing);
        };
        let key = &answer.op.keys[index];
        let way = self.take.share(key).map_or(Way::Exclusive, |share| share.way);
        let holder = occupant.as_ref().and_then(|occupant| Holder::all(key, occupant).pop());
        let (rank, asked_at) = (self.rank, self.began);
        let refusal = Refusal { rank, way, holder, usage, asked_at, outage: None };
        let occupant = occupant.as_ref().filter(|_| !way.fits(usage));
        Some(Conclusion::Refused { key, occupant, is_first, refusal })
    }

    /// There may be more than it wants, if a call had to be split on its way.
    fn first_picked(&self, at_most: usize, answers: &[Answer]) -> Keys {
        let picked = HashSet::from_iter(answers.iter().flat_map(Answer::taken_keys));
        let in_order = self.keys.iter().filter(|key| picked.contains(key));
        let mut first = Vec::from_iter(in_order.take(at_most.min(picked.len())).cloned());
        first.sort_unstable();
        first.into()
    }

    fn releases(&self, keys: &Keys) -> impl Iterator<Item = Op> {
        self.leases(keys).map(|(keys, token, mode)| Op::release(keys, token, mode))
    }

    /// `keys`, by the new token that each would bear.
    fn leases(&self, keys: &Keys) -> impl Iterator<Item = (Keys, Token, Mode)> {
        let exclusive = keys::filter(keys, |key| self.take.share(key).is_none());
        let rows = keys.iter().take_while(|_| self.take.has_shares()).filter_map(|key| {
            let share = self.take.share(key).filter(|share| !share.is_join)?;
            Some(([key.clone()].into(), share.token, share.way.mode()))
        });
        (!exclusive.is_empty())
            .then_some((exclusive, self.token, Mode::Exclusive))
            .into_iter()
            .chain(rows)
    }
}
