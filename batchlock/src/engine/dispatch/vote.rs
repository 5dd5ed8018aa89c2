//! Counts what the members say of one operation, and decides it. With one member, that is as soon
//! as it has answered or failed.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::Error;
use crate::engine::answer::Answer;
use crate::engine::timers::earliest;
use crate::store::{Member, Members, Quorum};

/// How long the rest have, once a majority has answered without deciding it.
const GRACE: Duration = Duration::from_millis(50);
/// Likewise for a grant that lacks votes only because some are young. No rival could do better, and
/// the member that it needs may just be far away.
const YOUNG_GRACE: Duration = Duration::from_millis(500);

/// What decides an operation before every member has answered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    /// Enough of these members agree for a grant, or so many refuse that there can be none.
    Grant { voters: Members },
    /// A majority agrees.
    Majority,
    /// Nothing does, since each answer is news of its own member.
    Survey,
}

pub(super) struct Vote {
    quorum: Quorum,
    rule: Rule,
    ballots: SmallVec<[Ballot; 1]>,
    /// Those that have yet to answer or fail.
    open: Members,
    /// The rest of the members have nothing to do, and count as having answered.
    asked: Members,
    noes: Members,
    young: Members,
    failed: Members,
    /// The latest failure, and whether it ran out of time and was not refused.
    failure: Option<(Error, bool)>,
    grace_ends: Option<Instant>,
}

#[derive(Clone, Default)]
struct Ballot {
    /// Counted in keys, because an operation may be split on its way.
    unanswered_keys: usize,
    /// How many of its parts have left, less those that are known not to have run.
    parts_out: usize,
}

#[derive(Debug)]
pub(in crate::engine) struct Failure {
    pub(in crate::engine) error: Error,
    /// The members on which any of it may have run.
    pub(in crate::engine) reached: Members,
    /// It ran out of time, and was not refused.
    pub(in crate::engine) is_timeout: bool,
}

pub(super) enum Decision {
    /// Only the answers of these members count.
    Carried(Members),
    Defeated,
    Failed(Failure),
}

impl Vote {
    pub(super) fn new(quorum: Quorum, rule: Rule) -> Self {
        let ballots = smallvec::smallvec![Ballot::default(); quorum.size()];
        let ([open, asked, noes, young, failed], failure, grace_ends) = Default::default();
        Self { quorum, rule, ballots, open, asked, noes, young, failed, failure, grace_ends }
    }

    pub(super) fn open(&self) -> Members {
        self.open
    }

    pub(super) fn reached(&self) -> Members {
        self.quorum.members().filter(|it| self.ballots[it.index()].parts_out > 0).collect()
    }

    pub(super) fn grace_ends(&self) -> Option<Instant> {
        self.grace_ends
    }

    pub(super) fn ask(&mut self, member: Member, keys: usize) {
        self.ballots[member.index()].unanswered_keys += keys;
        self.open.add(member);
        self.asked.add(member);
    }

    pub(super) fn note_sent(&mut self, member: Member) {
        self.ballots[member.index()].parts_out += 1;
    }

    pub(super) fn note_not_run(&mut self, member: Member) {
        self.ballots[member.index()].parts_out -= 1;
    }

    pub(super) fn note_answer(&mut self, answer: &Answer) {
        if answer.is_no() {
            self.noes.add(answer.member);
        }
        if self.quorum.is_young(answer.life) {
            self.young.add(answer.member);
        }
        self.strike_off(answer.member, answer.op.keys.len());
    }

    /// A member has failed for so many keys, or for all. Its parts with other keys still go.
    pub(super) fn note_failure(
        &mut self,
        member: Member,
        keys: Option<usize>,
        failure: (Error, bool),
    ) {
        self.failed.add(member);
        self.failure = Some(failure);
        self.strike_off(member, keys.unwrap_or(self.ballots[member.index()].unanswered_keys));
    }

    /// `None` while it is worth waiting. It never is for those that are `lagging` alone.
    pub(super) fn decide(&mut self, lagging: Members, now: Instant) -> Option<Decision> {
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
            Rule::Grant { voters } if quorum.is_carried(ayes & voters, self.young) => {
                return Some(Decision::Carried(ayes & voters));
            }
            Rule::Grant { .. } if quorum.needs_one_of(noes) => return Some(Decision::Defeated),
            Rule::Majority if ayes.len() >= quorum.majority() => {
                return Some(Decision::Carried(ayes));
            }
            _ => {}
        }
        let latest = now + self.grace();
        self.grace_ends = earliest([self.grace_ends, Some(latest)]);
        if !(open - lagging).is_empty() && Some(now) < self.grace_ends {
            return None;
        }
        Some(match self.rule {
            Rule::Survey => Decision::Carried(answered),
            // Those that are silent may have agreed.
            Rule::Majority if !quorum.needs_one_of(answered - ayes) => Decision::Carried(ayes),
            Rule::Majority | Rule::Grant { .. } => Decision::Defeated,
        })
    }

    fn grace(&self) -> Duration {
        let Rule::Grant { voters } = self.rule else { return GRACE };
        let is_unopposed = (self.noes & voters).is_empty();
        if is_unopposed && !(self.young & voters).is_empty() { YOUNG_GRACE } else { GRACE }
    }

    fn strike_off(&mut self, member: Member, keys: usize) {
        let unanswered = &mut self.ballots[member.index()].unanswered_keys;
        *unanswered -= keys;
        if *unanswered == 0 {
            self.open = self.open - member.into();
        }
    }

    fn fail(&mut self) -> Option<Failure> {
        let (error, is_timeout) = self.failure.take()?;
        let error = error.of_a_quorum(self.quorum, self.failed.len());
        Some(Failure { error, reached: self.reached(), is_timeout })
    }
}
