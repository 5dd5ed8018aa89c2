//! One attempt to acquire a whole batch. On a cluster or a quorum it takes several calls, which are
//! granted together or else rolled back.
//!
//! On a quorum, a grant has a second step. Its fence is the highest that any member gave, and the
//! next majority might not include that member. So the fence is *written back* to the voters, by a
//! renewal, before the grant counts. That renewal also proves that they had the keys all at once.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::answer::{Answer, Failure, OpResult, Outcome};
use super::copies::Copies;
use super::message::Message;
use super::quorum::{Members, Quorum};
use super::refusal::Refusal;
use crate::protocol::{
    Acquire, Action, Error, Generation, Key, KeyMap, Keys, LeaseFences, Mode, Op, Renew, Take,
    Token, Verdict, keys, safe_until,
};
use crate::transport::PendingId;

/// One fence for each key of a batch.
pub(crate) type Fences = SmallVec<[u64; 2]>;
pub(crate) type NewLeases = SmallVec<[NewLease; 1]>;

/// An attempt that is in flight.
pub(crate) struct Attempt {
    pub(super) terms: Terms,
    pub(super) pending: PendingId,
    /// Silence before this time does not count towards the attempt's timeout.
    pub(super) patient_since: Instant,
    /// A quorum's grant, while its fence is being written back.
    pub(super) unfenced: Option<Box<Outcome>>,
}

/// An attempt that has its final result.
pub(crate) struct EndedAttempt {
    pub(super) terms: Terms,
    pub(super) result: OpResult,
}

/// What an attempt asked the store for.
pub(super) struct Terms {
    pub(super) token: Token,
    pub(super) keys: Keys,
    pub(super) take: Take,
    pub(super) ttl: Duration,
    pub(super) began: Instant,
}

/// What an attempt came to. After anything but `Granted`, it must be rolled back.
pub(crate) enum Conclusion {
    /// These are the new leases. A share that the attempt joined is not among them, and nor is a rate's.
    Granted(NewLeases),
    Refused(Refusal),
    /// The store neither granted nor refused this key, for the reason given.
    Undecided(Key, Error),
    /// This key does not bear the token that the attempt was to join or take over.
    Missing(Key),
    /// This key bears the attempt's ticket, which is from an earlier incarnation.
    Revoked(Key),
    /// The store granted the batch, but its replicas did not confirm that within this time.
    Unconfirmed(Error, Duration),
    /// The store granted the batch, but the answer came so late that the keys may have expired.
    TooLate(Error),
    /// The store gave no usable answer within the response timeout.
    TimedOut(Error),
    Rejected(Error),
}

/// Keys that the store has just granted under one token: a batch's exclusive keys, or one share.
pub(crate) struct NewLease {
    pub(crate) token: Token,
    pub(crate) keys: Keys,
    pub(crate) mode: Mode,
    pub(crate) weight: u32,
    /// The keys are known to last for `ttl` from this time.
    pub(crate) sent: Instant,
    pub(crate) ttl: Duration,
    pub(crate) acquired_ms: u64,
    pub(crate) fences: LeaseFences,
    pub(crate) generation: Generation,
    pub(crate) copies: Copies,
}

/// The fences that the store gave with a grant. The default is for a grant that needed no store.
#[derive(Clone, Copy, Default)]
pub(crate) struct Receipt<'a>(&'a [Answer]);

impl Terms {
    pub(super) fn of(Op { keys, action }: &Op<Acquire>, began: Instant) -> Self {
        Self {
            token: action.token,
            keys: keys.clone(),
            take: action.take.clone(),
            ttl: action.ttl,
            began,
        }
    }

    /// The releases that undo the attempt for `keys`, on these members.
    pub(super) fn releases(&self, keys: &Keys, members: Members) -> impl Iterator<Item = Message> {
        let leases = (!members.is_empty()).then(|| self.leases(keys)).into_iter().flatten();
        leases.map(move |(keys, token, mode)| Message::to(members, Op::release(keys, token, mode)))
    }

    /// Groups `keys` by the new lease that each would be in.
    fn leases(&self, keys: &Keys) -> impl Iterator<Item = (Keys, Token, Mode)> {
        let exclusive = keys::filter(keys, |key| self.take.share(key).is_none());
        let shares = keys.iter().take_while(|_| self.take.has_shares()).filter_map(|key| {
            let share = self.take.share(key).filter(|share| !share.is_join)?;
            Some(([key.clone()].into(), share.token, share.wanted.mode()))
        });
        (!exclusive.is_empty())
            .then_some((exclusive, self.token, Mode::Exclusive))
            .into_iter()
            .chain(shares)
    }

    /// The first `at_most` keys that were picked, sorted. The store may have picked more, if a call
    /// had to be split.
    fn first_picked(&self, at_most: usize, answers: &[Answer]) -> Keys {
        let picked = HashSet::from_iter(answers.iter().flat_map(Answer::taken_keys));
        let in_order = self.keys.iter().filter(|key| picked.contains(key));
        let mut first = Vec::from_iter(in_order.take(at_most.min(picked.len())).cloned());
        first.sort_unstable();
        first.into()
    }
}

impl Attempt {
    /// Begins the write-back of a quorum's grant. Returns the renewal, and who must confirm it.
    pub(super) fn write_back(&mut self, mut grant: Outcome) -> (Op, Members) {
        let fence = grant.answers.iter().map(|answer| answer.fence).max().unwrap_or(0);
        grant.answers.iter_mut().for_each(|answer| answer.fence = fence);
        let voters = grant.answers.iter().map(|answer| answer.member).collect();
        let Terms { token, ttl, ref keys, .. } = self.terms;
        let renew = Renew { token, ttl, mode: Mode::Exclusive, fence, record: None };
        self.unfenced = Some(grant.into());
        (Op { keys: keys.clone(), action: Action::Renew(renew) }, voters)
    }

    /// Ends the attempt with the result of its last step.
    pub(super) fn end(self, result: OpResult) -> EndedAttempt {
        let result = match (self.unfenced, result) {
            (None, result) => result,
            (Some(grant), Err(failure)) if failure.is_timeout => {
                Err(Failure { reached: grant.reached, ..failure })
            }
            (Some(grant), result) => {
                Ok(Outcome { is_won: result.is_ok_and(|it| it.is_won), ..*grant })
            }
        };
        EndedAttempt { terms: self.terms, result }
    }

    /// The releases for an attempt that is abandoned. Its latest step may have run on the members
    /// that it `reached`. An attempt that was never sent needs none.
    pub(super) fn abandon(self, reached: Members) -> Vec<Message> {
        let reached = self.unfenced.map_or(reached, |grant| grant.reached);
        self.terms.releases(&self.terms.keys, reached).collect()
    }
}

impl EndedAttempt {
    pub(crate) fn began(&self) -> Instant {
        self.terms.began
    }

    pub(crate) fn receipt(&self) -> Receipt<'_> {
        Receipt(self.result.as_ref().map_or(&[], |outcome| &outcome.answers))
    }

    /// The joined leases that a grant has extended. Each now lasts for the TTL, from the time
    /// given.
    pub(crate) fn extensions(&self) -> impl Iterator<Item = (Token, Instant, Duration)> {
        let Terms { take, began, ttl, .. } = &self.terms;
        take.shares().filter(|share| share.extends).map(|share| (share.token, *began, *ttl))
    }

    /// The releases for every key that the attempt may have taken, except the sorted keys `spared`.
    pub(crate) fn rollback(&self, spared: &[Key]) -> Vec<Message> {
        let (terms, Receipt(answers)) = (&self.terms, self.receipt());
        let reached =
            self.result.as_ref().map_or_else(|failure| failure.reached, |outcome| outcome.reached);
        let answered = Members::from_iter(answers.iter().map(|answer| answer.member));
        let mut releases = Vec::from_iter(terms.releases(&terms.keys, reached - answered));
        for answer in answers {
            let taken = match answer.verdict {
                Verdict::Refused { owns_some: false, .. } if !answer.may_have_bid() => continue,
                Verdict::Paused { has_run: false, .. } if !answer.is_repeat => continue,
                // If it was resent, the first copy may still run, and pick other keys.
                Verdict::Picked(_) if !answer.is_repeat => answer.taken_keys().cloned().collect(),
                _ => answer.op.keys.clone(),
            };
            let unwanted = keys::filter(&taken, |key| spared.binary_search(key).is_err());
            releases.extend(terms.releases(&unwanted, answer.member.into()));
        }
        releases
    }

    /// `is_split` says whether the store takes one slot at a time.
    pub(super) fn conclude(&self, quorum: Quorum, is_split: bool, now: Instant) -> Conclusion {
        match &self.result {
            Ok(outcome) if outcome.is_won => self.conclude_win(outcome, quorum, now),
            Ok(outcome) => self.conclude_defeat(&outcome.answers, quorum, is_split),
            Err(failure) if failure.is_timeout => Conclusion::TimedOut(failure.error.clone()),
            Err(failure) => Conclusion::Rejected(failure.error.clone()),
        }
    }

    fn conclude_win(&self, outcome: &Outcome, quorum: Quorum, now: Instant) -> Conclusion {
        let (answers, terms @ &Terms { ttl, .. }) = (&outcome.answers, &self.terms);
        if let Some(revoked) = answers.iter().find(|it| matches!(it.verdict, Verdict::Revoked)) {
            return Conclusion::Revoked(revoked.op.keys[0].clone());
        }
        let took_keys = answers.iter().filter(|answer| answer.taken_keys().next().is_some());
        let sent = took_keys.clone().map(|answer| answer.sent).min().unwrap_or(now);
        if let Some(error) = took_keys.clone().find_map(|it| it.confirmation.clone().err()) {
            return Conclusion::Unconfirmed(error, now - sent);
        }
        if safe_until(sent, ttl) <= now {
            let cause = "its answer took longer than the lease; raise the lease";
            return Conclusion::TooLate(Error::unavailable(cause));
        }
        let acquired_ms = answers.iter().find_map(|answer| answer.clock).unwrap_or(0) / 1000;
        let keys = match terms.take {
            Take::Any(at_most) => terms.first_picked(at_most, answers),
            _ => terms.keys.clone(),
        };
        let (fences, generation) = (Receipt(answers).lease_fences(&keys), outcome.generation());
        let lease = |(keys, token, mode): (Keys, _, _)| {
            let weight = terms.take.share(&keys[0]).map_or(1, |share| share.wanted.weight());
            let (fences, copies) = (fences.clone(), Copies::new(quorum, outcome, now));
            NewLease {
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
            }
        };
        Conclusion::Granted(
            terms.leases(&keys).filter(|it| it.2 != Mode::Rate).map(lease).collect(),
        )
    }

    fn conclude_defeat(&self, answers: &[Answer], quorum: Quorum, is_split: bool) -> Conclusion {
        let first_no = answers.iter().find(|answer| answer.is_no());
        if let Some(key) = first_no.and_then(|answer| answer.missing_keys().next()) {
            return Conclusion::Missing(key.clone());
        }
        if let Some(refusal) = Refusal::combine(answers, &self.terms.keys, quorum, is_split) {
            return Conclusion::Refused(refusal);
        }
        if let Some(Answer { op, verdict: Verdict::Paused { error, .. }, .. }) = first_no {
            return Conclusion::Undecided(op.keys[0].clone(), error.clone());
        }
        let voters = answers.iter().filter_map(|answer| Some(answer.incarnation?.trust));
        let error = quorum.explain_no_grant(&Vec::from_iter(voters));
        Conclusion::Undecided(self.terms.keys[0].clone(), error)
    }
}

impl Receipt<'_> {
    /// The fence of each of the sorted `keys`, or 0 for a key that the store did not grant.
    pub(crate) fn fences(self, keys: &[Key]) -> Fences {
        self.for_each_key(keys, |answer| answer.fence)
    }

    /// Like [`fences`](Self::fences), but each is the lowest of the fences that the grant owns.
    pub(crate) fn lowest_fences(self, keys: &[Key]) -> Fences {
        self.for_each_key(keys, |answer| answer.lowest_fence)
    }

    /// When the first call of the attempt was sent, if there was one.
    pub(crate) fn sent(self) -> Option<Instant> {
        self.0.iter().map(|answer| answer.sent).min()
    }

    fn lease_fences(self, keys: &[Key]) -> LeaseFences {
        match self.0 {
            [first, others @ ..] if others.iter().all(|answer| answer.fence == first.fence) => {
                LeaseFences::Same(first.fence)
            }
            _ => LeaseFences::ByKey(KeyMap::new(
                keys.iter().cloned().zip(self.fences(keys)).collect(),
            )),
        }
    }

    fn for_each_key(self, keys: &[Key], fence: fn(&Answer) -> u64) -> Fences {
        let mut fences = Fences::from_iter(keys.iter().map(|_| 0));
        for answer in self.0 {
            if answer.verdict.is_done() && *answer.op.keys == *keys {
                fences.fill(fence(answer));
            } else {
                let positions = answer.taken_keys().flat_map(|key| keys.binary_search(key));
                positions.for_each(|position| fences[position] = fence(answer));
            }
        }
        fences
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{StoreId, Usage};
    use crate::testing::{LEASE, MS, acquire, answer, keys, refused};

    /// The end of an attempt for "abc" on one server.
    fn ended<const N: usize>(answers: [Answer; N], began: Instant) -> EndedAttempt {
        let (is_won, reached) = (!answers.iter().any(Answer::is_no), StoreId(0).into());
        attempt(began).end(Ok(Outcome {
            answers: answers.into_iter().collect(),
            is_won,
            reached,
            lost_key: None,
        }))
    }

    fn attempt(began: Instant) -> Attempt {
        let terms =
            Terms { token: Token(1), keys: keys("abc"), take: Take::EXCLUSIVE, ttl: LEASE, began };
        Attempt { terms, pending: PendingId(1), patient_since: began, unfenced: None }
    }

    fn conclude(attempt: &EndedAttempt, now: Instant) -> Conclusion {
        attempt.conclude(Quorum::new(1), false, now)
    }

    fn released(releases: Vec<Message>) -> Vec<String> {
        assert!(
            releases
                .iter()
                .all(|it| matches!(&it.op.action, Action::Release(it) if it.token == Token(1)))
        );
        releases.iter().map(|release| release.op.keys.concat()).collect()
    }

    #[test]
    fn a_lease_counts_from_the_first_fragment_that_was_sent() {
        let now = Instant::now();
        let fragments = [("a", now + 9 * MS), ("bc", now + 2 * MS)];
        let granted = ended(
            fragments.map(|(letters, sent)| answer(acquire(letters, 1), Verdict::Done, sent)),
            now,
        );
        let Conclusion::Granted(leases) = conclude(&granted, now + 10 * MS) else {
            panic!("it was not granted")
        };
        assert_eq!((leases[0].keys.clone(), leases[0].sent), (keys("abc"), now + 2 * MS));
    }

    #[test]
    fn a_grant_that_is_late_or_not_replicated_is_not_trusted() {
        let now = Instant::now();
        let done = || answer(acquire("abc", 1), Verdict::Done, now);
        assert!(matches!(conclude(&ended([done()], now), now + LEASE), Conclusion::TooLate(_)));
        let unconfirmed =
            ended([Answer { confirmation: Err(Error::unreplicated()), ..done() }], now);
        assert!(matches!(conclude(&unconfirmed, now), Conclusion::Unconfirmed(..)));
        assert_eq!(released(unconfirmed.rollback(&[])), ["abc"]);
    }

    #[test]
    fn a_refusal_rolls_back_only_the_fragments_that_may_have_keys() {
        let now = Instant::now();
        let after_a_copy = Verdict::Refused {
            index: 0,
            holder: None,
            usage: Usage::Free,
            owns_some: true,
            is_first: true,
            has_row: true,
            has_bid: false,
        };
        let fragments = [("a", Verdict::Done), ("b", refused(0)), ("c", after_a_copy)];
        let tried = ended(
            fragments.map(|(letters, verdict)| answer(acquire(letters, 1), verdict, now)),
            now,
        );
        assert!(
            matches!(conclude(&tried, now), Conclusion::Refused(Refusal { key, .. }) if *key == *"c")
        );
        assert_eq!(released(tried.rollback(&[])), ["a", "c"]);
        assert_eq!(released(attempt(now).abandon(Members::ALL)), ["abc"]);
        assert!(attempt(now).abandon(Members::NONE).is_empty());
    }
}
