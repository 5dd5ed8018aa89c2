//! What the members have answered to an operation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::message::Incarnations;
use super::quorum::{Members, Quorum};
use crate::protocol::{
    Action, Error, Generation, IfRefused, Incarnation, Issuer, Key, Op, Release, Result, StoreId,
    Token, Verdict,
};

/// One member's verdict on one fragment of an operation.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) op: Op,
    pub(crate) verdict: Verdict,
    /// The operation was resent, and may have run before.
    pub(crate) is_repeat: bool,
    /// Whether enough replicas confirmed the operation's writes in time.
    pub(crate) confirmation: Result<()>,
    pub(crate) fence: u64,
    pub(crate) lowest_fence: u64,
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    pub(crate) sent: Instant,
    pub(crate) member: StoreId,
    pub(crate) incarnation: Option<Incarnation>,
}

/// The one result that each operation gets.
pub(crate) type OpResult = Result<Outcome, Failure>;

/// The result of an operation whose vote was won or defeated.
#[derive(Debug)]
pub(crate) struct Outcome {
    /// The answers that count. There are several only on a cluster or a quorum.
    pub(super) answers: Vec<Answer>,
    pub(super) is_won: bool,
    /// The members on which any of the operation may have run.
    pub(super) reached: Members,
    /// For a release, a key that the members had lost before it came.
    pub(super) lost_key: Option<Key>,
}

/// The result of an operation that too few members answered.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// The members on which any of the operation may have run.
    pub(super) reached: Members,
    /// The members ran out of time. Otherwise they rejected the operation.
    pub(super) is_timeout: bool,
}

/// Where a lease that is being released was last known to be.
pub(super) struct ReleasedLease {
    pub(super) token: Token,
    pub(super) members: Members,
    pub(super) incarnations: Incarnations,
}

impl Answer {
    /// Whether the member said no. A repeated release that misses its keys does not count, because
    /// its first run may have freed them.
    pub(crate) fn is_no(&self) -> bool {
        match self.verdict {
            Verdict::Missing(_) => {
                !(self.is_repeat && matches!(self.op.action, Action::Release(_)))
            }
            _ => matches!(self.verdict, Verdict::Refused { .. } | Verdict::Paused { .. }),
        }
    }

    /// Whether the acquire, or an earlier copy of it, may have left a bid.
    pub(crate) fn may_have_bid(&self) -> bool {
        let is_bid =
            matches!(&self.op.action, Action::Acquire(it) if it.if_refused == IfRefused::Bid);
        is_bid && (self.is_repeat || matches!(self.verdict, Verdict::Refused { has_bid: true, .. }))
    }

    pub(crate) fn missing_keys(&self) -> impl Iterator<Item = &Key> {
        let positions = match &self.verdict {
            Verdict::Missing(positions) => &positions[..],
            _ => &[],
        };
        positions.iter().map(|position| &self.op.keys[*position])
    }

    /// The keys that an acquire is known to have.
    pub(crate) fn taken_keys(&self) -> impl Iterator<Item = &Key> {
        let (all, positions) = match &self.verdict {
            Verdict::Done => (&self.op.keys[..], &[][..]),
            Verdict::Picked(positions) => (&[][..], &positions[..]),
            _ => Default::default(),
        };
        all.iter().chain(positions.iter().map(|position| &self.op.keys[*position]))
    }
}

impl Outcome {
    /// For a release, a key that the lease had already lost.
    pub(crate) fn lost_key(&self) -> Option<&Key> {
        self.lost_key.as_ref()
    }

    /// A key that did not bear the token which the operation expected.
    pub(crate) fn missing_key(&self) -> Option<&Key> {
        self.answers.iter().flat_map(Answer::missing_keys).next()
    }

    /// The locker's generation when the first of the answered calls was sent.
    pub(crate) fn generation(&self) -> Generation {
        let incarnations = self.answers.iter().filter_map(|answer| answer.incarnation);
        incarnations.map(|it| it.generation).min().unwrap_or_default()
    }

    /// Where and when the operation ran.
    pub(crate) fn issuer(&self) -> Issuer {
        let ids = self.answers.iter().filter_map(|answer| Some(answer.incarnation?.id));
        let ids = ids.filter(|id| *id != Incarnation::NAMELESS);
        let micros = self.answers.iter().filter_map(|answer| answer.clock).min().unwrap_or(0);
        Issuer {
            incarnations: BTreeSet::from_iter(ids.map(|id| id as u32)).into_iter().collect(),
            seconds: (micros / 1_000_000) as u32,
        }
    }

    /// Fails if too few replicas confirmed any of the operation's writes.
    pub(crate) fn confirmation(&self) -> Result<()> {
        self.answers.iter().try_for_each(|answer| answer.confirmation.clone())
    }
}

/// Finds a key that a release or a downgrade missed on so many members that it must have been lost. Each key is
/// judged alone, because the leases of one hold may be on different majorities.
///
/// A member that has restarted since it had the key is no evidence of a loss, unless no member has
/// the key any more. Until then, the quorum lets no rival count on that member's vote.
pub(super) fn find_lost_key(
    answers: &[Answer],
    leases: &[ReleasedLease],
    quorum: Quorum,
) -> Option<Key> {
    let mut misses = BTreeMap::<&Key, (Members, Members)>::new();
    for answer in answers.iter().filter(|answer| answer.is_no()) {
        let token = match &answer.op.action {
            Action::Release(Release { token, .. }) => *token,
            Action::Acquire(acquire) if acquire.take.is_downgrade() => acquire.token,
            _ => continue,
        };
        let lease =
            leases.binary_search_by_key(&token, |lease| lease.token).ok().map(|at| &leases[at]);
        let never_had = lease.map_or(Members::NONE, |lease| quorum.all() - lease.members);
        let earlier = lease.and_then(|lease| lease.incarnations[answer.member.index()]);
        let has_restarted =
            earlier.zip(answer.incarnation).is_some_and(|(earlier, now)| earlier != now.id);
        for key in answer.missing_keys() {
            let (lacking, restarted) = misses.entry(key).or_insert((never_had, Members::NONE));
            lacking.add(answer.member);
            if has_restarted {
                restarted.add(answer.member);
            }
            if *lacking == quorum.all() || quorum.needs_one_of(*lacking - *restarted) {
                return Some(key.clone());
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Mode;
    use crate::testing::{answer, keys};

    #[test]
    fn a_released_key_was_lost_only_if_a_majority_lacked_that_key() {
        let missed = |key, member| {
            let release = Op::release(keys(key), Token(1), Mode::Exclusive);
            Answer {
                member: StoreId(member),
                ..answer(release, Verdict::Missing(vec![0]), Instant::now())
            }
        };
        let is_lost = |answers: &[Answer], members| {
            let lease = ReleasedLease { token: Token(1), members, incarnations: [None; 3].into() };
            find_lost_key(answers, &[lease], Quorum::new(3)).is_some()
        };
        let (all, two) = (Members::ALL, Members::ALL - StoreId(2).into());
        assert!(!is_lost(&[missed("a", 0), missed("b", 1)], all));
        assert!(is_lost(&[missed("a", 0), missed("a", 1)], all));
        assert!(is_lost(&[missed("a", 0)], two));
    }
}
