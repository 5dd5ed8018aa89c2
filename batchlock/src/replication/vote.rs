//! Counts the members' answers to one operation, and decides it. With one member, the operation is
//! decided as soon as that has answered or failed.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::answer::{Answer, Failure};
use super::quorum::{Doubts, Members, Quorum};
use crate::protocol::{Error, StoreId};
use crate::support::earliest;

/// How long the other members have to answer, once a majority has answered without deciding the
/// vote.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);
/// The same, for a grant that lacks votes only because some members are young. No rival could do
/// better, and the member that it needs may simply be far away.
const YOUNG_STRAGGLER_WAIT: Duration = Duration::from_millis(500);

/// What can decide an operation before every member has answered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    /// Enough of the `voters` agree for a grant, or so many refuse that there can be none.
    Grant { voters: Members },
    /// A majority agrees.
    Majority,
    /// Nothing does, because every member's answer is wanted.
    Survey,
}

pub(crate) struct Vote {
    quorum: Quorum,
    rule: Rule,
    ballots: SmallVec<[Ballot; 1]>,
    /// The members that have yet to answer or fail.
    open: Members,
    /// The members that were sent the operation. The others count as having answered.
    asked: Members,
    noes: Members,
    doubts: Doubts,
    failed: Members,
    /// The latest failure, and whether it was a timeout rather than a rejection.
    failure: Option<(Error, bool)>,
    closes_at: Option<Instant>,
}

#[derive(Clone, Default)]
struct Ballot {
    /// Answers are counted in keys, because an operation may be split on its way.
    unanswered_keys: usize,
    /// How many fragments have been sent to the member, less those that are known not to have run.
    fragments_out: usize,
}

pub(crate) enum Decision {
    /// The vote is won. Only the answers of these members count.
    Won(Members),
    Defeated,
    Failed(Failure),
}

impl Vote {
    pub(crate) fn new(quorum: Quorum, rule: Rule) -> Self {
        let ballots = smallvec::smallvec![Ballot::default(); quorum.size()];
        let ([open, asked, noes, failed], doubts, failure, closes_at) = Default::default();
        Self { quorum, rule, ballots, open, asked, noes, doubts, failed, failure, closes_at }
    }

    pub(crate) fn open(&self) -> Members {
        self.open
    }

    pub(crate) fn reached(&self) -> Members {
        self.quorum.members().filter(|it| self.ballots[it.index()].fragments_out > 0).collect()
    }

    pub(crate) fn closes_at(&self) -> Option<Instant> {
        self.closes_at
    }

    pub(crate) fn ask(&mut self, member: StoreId, keys: usize) {
        self.ballots[member.index()].unanswered_keys += keys;
        self.open.add(member);
        self.asked.add(member);
    }

    pub(crate) fn note_sent(&mut self, member: StoreId) {
        self.ballots[member.index()].fragments_out += 1;
    }

    pub(crate) fn note_not_run(&mut self, member: StoreId) {
        self.ballots[member.index()].fragments_out -= 1;
    }

    pub(crate) fn note_answer(&mut self, answer: &Answer) {
        if answer.is_no() {
            self.noes.add(answer.member);
        }
        if let Some(incarnation) = answer.incarnation {
            self.doubts.note(answer.member, incarnation.trust);
        }
        self.strike_off(answer.member, answer.op.keys.len());
    }

    /// A member has failed for this many keys, or with `None`, for all. Its other fragments are
    /// still sent.
    pub(crate) fn note_failure(
        &mut self,
        member: StoreId,
        keys: Option<usize>,
        failure: (Error, bool),
    ) {
        self.failed.add(member);
        self.failure = Some(failure);
        self.strike_off(member, keys.unwrap_or(self.ballots[member.index()].unanswered_keys));
    }

    /// Returns `None` while it is worth waiting for more answers. The members that are `lagging`
    /// are never waited for.
    pub(crate) fn decide(&mut self, lagging: Members, now: Instant) -> Option<Decision> {
        let Self { quorum, open, asked, noes, .. } = *self;
        let failed = self.failed - open;
        if quorum.needs_one_of(failed) {
            return self.fail().map(Decision::Failed);
        }
        let answered = quorum.all() - open - failed;
        if answered.len() < quorum.majority() {
            return None;
        }
        let ayes = (answered & asked) - noes;
        match self.rule {
            Rule::Grant { voters } if quorum.is_won(ayes & voters, self.doubts) => {
                return Some(Decision::Won(ayes & voters));
            }
            Rule::Grant { .. } if quorum.needs_one_of(noes) => return Some(Decision::Defeated),
            Rule::Majority if ayes.len() >= quorum.majority() => {
                return Some(Decision::Won(ayes));
            }
            _ => {}
        }
        let latest = now + self.straggler_wait();
        self.closes_at = earliest([self.closes_at, Some(latest)]);
        if !(open - lagging).is_empty() && Some(now) < self.closes_at {
            return None;
        }
        Some(match self.rule {
            Rule::Survey => Decision::Won(answered),
            // The silent members may have agreed, so this is not a defeat.
            Rule::Majority if !quorum.needs_one_of(answered - ayes) => Decision::Won(ayes),
            Rule::Majority | Rule::Grant { .. } => Decision::Defeated,
        })
    }

    fn straggler_wait(&self) -> Duration {
        let Rule::Grant { voters } = self.rule else { return STRAGGLER_WAIT };
        let is_unopposed = (self.noes & voters).is_empty();
        if is_unopposed && !(self.doubts.young & voters).is_empty() {
            YOUNG_STRAGGLER_WAIT
        } else {
            STRAGGLER_WAIT
        }
    }

    fn strike_off(&mut self, member: StoreId, keys: usize) {
        let unanswered = &mut self.ballots[member.index()].unanswered_keys;
        *unanswered -= keys;
        if *unanswered == 0 {
            self.open = self.open - member.into();
        }
    }

    fn fail(&mut self) -> Option<Failure> {
        let (error, is_timeout) = self.failure.take()?;
        let error = self.quorum.explain(error, self.failed.len());
        Some(Failure { error, reached: self.reached(), is_timeout })
    }
}
