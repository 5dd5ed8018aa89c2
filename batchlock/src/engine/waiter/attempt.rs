//! One try for a whole batch. On a cluster or a quorum it is several calls, granted together or
//! rolled back.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::objection::Objection;
use crate::engine::answer::{Answer, Outcome};
use crate::engine::dispatch::Failure;
use crate::engine::leases::{Copies, Taken};
use crate::engine::lock_table::{Refusal, Tokens};
use crate::engine::ttl::safe_until;
use crate::input::keys::{self, Key, Keys};
use crate::store::{Acquire, Action, Members, Op, Quorum, Rank, Renew, Take, Token, Verdict, Way};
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
    /// A quorum's grant, while its fence is being written back.
    unfenced: Option<Box<Outcome>>,
}

pub(in crate::engine) enum Conclusion<'a> {
    /// The new leases. There is none for a row that it joined.
    Granted(SmallVec<[Taken; 1]>),
    Refused(Objection<'a>, Refusal),
    /// No member refused it, but too few of those that granted it count.
    Undecided(&'a Key, Error),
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
        Self { token, rank, keys, kept, take: take.clone(), ttl, began, unfenced: None }
    }

    /// Gives its final result, or else a renewal that these members must confirm first.
    ///
    /// A quorum's fence is the highest that its members gave, and the next majority may have none of
    /// those. So it is written back while they still have the keys. That also shows that they had
    /// them all at once.
    pub(in crate::engine) fn advance(
        &mut self,
        result: Result<Outcome, Failure>,
        quorum: Quorum,
    ) -> ControlFlow<Result<Outcome, Failure>, (Op, Members)> {
        ControlFlow::Break(match (self.unfenced.take(), result) {
            (None, Ok(mut grant)) if grant.is_carried && quorum.has_several() => {
                let fence = grant.answers.iter().map(|answer| answer.fence).max().unwrap_or(0);
                grant.answers.iter_mut().for_each(|answer| answer.fence = fence);
                let voters = grant.answers.iter().map(|answer| answer.member).collect();
                let renew = Renew { token: self.token, ttl: self.ttl, is_share: false, fence };
                self.unfenced = Some(grant.into());
                let op = Op { keys: self.keys.clone(), action: Action::Renew(renew) };
                return ControlFlow::Continue((op, voters));
            }
            (None, result) => result,
            (Some(grant), Err(failure)) if failure.is_timeout => {
                Err(Failure { reached: grant.reached, ..failure })
            }
            (Some(grant), result) => {
                Ok(Outcome { is_carried: result.is_ok_and(|it| it.is_carried), ..*grant })
            }
        })
    }

    pub(in crate::engine) fn conclude<'a>(
        &'a self,
        outcome: &'a Outcome,
        quorum: Quorum,
        now: Instant,
    ) -> Conclusion<'a> {
        let answers = &outcome.answers;
        if !outcome.is_carried {
            return self.conclude_defeat(answers, quorum);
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
        let taken = |(keys, token, mode)| {
            let copies = quorum.has_several().then(|| Copies::new(quorum, outcome, now).into());
            Taken { token, keys, mode, sent, ttl: self.ttl, acquired_ms, copies }
        };
        let keys = match self.take {
            Take::Any(at_most) => self.first_picked(at_most, answers),
            Take::All(_) | Take::From(_) => self.keys.clone(),
        };
        Conclusion::Granted(self.leases(&keys).map(taken).collect())
    }

    /// The leases that it has kept keys from, and those whose readers it asks to join.
    pub(in crate::engine) fn joins(&self) -> impl Iterator<Item = Token> {
        let joined = self.take.shares().filter(|share| share.is_join).map(|share| share.token);
        self.kept.iter().copied().chain(joined)
    }

    /// The joined leases that its grant has extended, each with since when and for how long.
    pub(in crate::engine) fn extensions(&self) -> impl Iterator<Item = (Token, Instant, Duration)> {
        self.take.shares().filter(|it| it.extends).map(|it| (it.token, self.began, self.ttl))
    }

    /// The releases for whatever it may have taken, but for the `kept` keys.
    pub(in crate::engine) fn rollback(&self, outcome: &Outcome, kept: &[Key]) -> Vec<Op> {
        let answered = Members::from_iter(outcome.answers.iter().map(|answer| answer.member));
        let mut releases = Vec::from_iter(self.releases(&self.keys, outcome.reached - answered));
        for answer in &outcome.answers {
            let taken = match answer.verdict {
                Verdict::Refused { owns_some: false, .. } => continue,
                // An earlier copy may yet run, and take others.
                Verdict::Picked(_) if !answer.is_repeat => answer.taken_keys().cloned().collect(),
                _ => answer.op.keys.clone(),
            };
            let unkept = keys::filter(&taken, |key| kept.binary_search(key).is_err());
            releases.extend(self.releases(&unkept, answer.member.into()));
        }
        releases
    }

    /// The releases for an attempt with no clear answer, which may have taken any of its keys on the
    /// members that it `reached`. What never left needs none.
    pub(in crate::engine) fn abort(self, reached: Members) -> Vec<Op> {
        let reached = self.unfenced.as_ref().map_or(reached, |grant| grant.reached);
        self.releases(&self.keys, reached).collect()
    }

    fn conclude_defeat<'a>(&'a self, answers: &'a [Answer], quorum: Quorum) -> Conclusion<'a> {
        let first_no = answers.iter().find(|answer| answer.is_no());
        if let Some(key) = first_no.and_then(|answer| answer.missing_keys().next()) {
            return Conclusion::Missing(key);
        }
        let Some(mut objection) = Objection::find(answers, &self.keys, quorum) else {
            let cause = if answers.iter().any(|answer| quorum.is_young(answer.life)) {
                "a server of the quorum has been up for less than a lease, so all must agree, and \
                 one did not answer"
            } else {
                "too few of the quorum's servers confirmed the grant"
            };
            return Conclusion::Undecided(&self.keys[0], Error::unavailable(cause));
        };
        let Objection { key, occupant, usage, by, .. } = objection;
        let way = self.take.share(key).map_or(Way::Exclusive, |share| share.way);
        let holder = occupant.and_then(|occupant| Holder::all(key, occupant).pop());
        objection.occupant = occupant.filter(|_| !way.fits(usage));
        let (rank, asked_at) = (self.rank, self.began);
        let refusal = Refusal { rank, way, holder, usage, asked_at, by, outage: None };
        Conclusion::Refused(objection, refusal)
    }

    /// There may be more than it wants, if a call had to be split on its way.
    fn first_picked(&self, at_most: usize, answers: &[Answer]) -> Keys {
        let picked = HashSet::from_iter(answers.iter().flat_map(Answer::taken_keys));
        let in_order = self.keys.iter().filter(|key| picked.contains(key));
        let mut first = Vec::from_iter(in_order.take(at_most.min(picked.len())).cloned());
        first.sort_unstable();
        first.into()
    }

    fn releases(&self, keys: &Keys, members: Members) -> impl Iterator<Item = Op> {
        let leases = (!members.is_empty()).then(|| self.leases(keys)).into_iter().flatten();
        leases.map(move |(keys, token, mode)| Op::release(keys, token, mode, members))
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
