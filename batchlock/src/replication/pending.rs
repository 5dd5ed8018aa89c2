//! An operation that has no result yet.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::answer::{Answer, ReleasedLease};
use super::outboxes::Outboxes;
use super::quorum::Members;
use super::vote::Vote;
use crate::protocol::{Action, Keys};
use crate::support::{Timer, earliest};
use crate::transport::{Fragment, Stages};

pub(crate) struct Pending<P> {
    pub(crate) purpose: P,
    /// The operation's keys. It times out when one of their servers has been silent for too long.
    pub(crate) keys: SmallVec<[Keys; 1]>,
    pub(crate) policy: ResendPolicy,
    /// The next time at which one of its servers could have timed out.
    pub(crate) check_at: Option<Instant>,
    pub(crate) timer: Timer,
    pub(crate) stages: Option<Box<Stages>>,
    pub(crate) vote: Vote,
    pub(crate) answers: Vec<Answer>,
    /// The leases that it releases on a quorum, in order of token.
    pub(super) released: Vec<ReleasedLease>,
}

/// How long an operation is resent for.
#[derive(Clone, Copy)]
pub(crate) enum ResendPolicy {
    /// It is resent until one of its servers has been silent for the response timeout, counted from
    /// this time at the earliest.
    Since(Instant),
    /// It times out as with `Since`. But it is still resent for this long, even if nobody waits for
    /// it any more.
    Persist(Instant, Duration),
    /// Each fragment is tried once. This is for upkeep, which is replaced rather than resent.
    OneTry,
}

impl<P> Pending<P> {
    pub(crate) fn new(purpose: P, policy: ResendPolicy, vote: Vote) -> Box<Self> {
        let ((keys, check_at, timer, stages, released), answers) =
            (Default::default(), Vec::with_capacity(1));
        Box::new(Self { purpose, keys, policy, check_at, timer, stages, vote, answers, released })
    }

    /// Queues the fragment for each of `members`.
    pub(crate) fn send(
        &mut self,
        mut fragment: Fragment,
        members: Members,
        outboxes: &mut Outboxes,
        now: Instant,
    ) {
        // Only what goes to every member can wait for one that lags. If a release passed a restore,
        // the restored keys would be left locked.
        let is_release = matches!(fragment.op.action, Action::Release(_));
        let may_be_deferred =
            members == Members::ALL && !is_release && self.policy.since().is_some();
        fragment.tag.persists_until = self.policy.persists_until();
        let mut members = outboxes.quorum().each_of(members).peekable();
        while let Some(member) = members.next() {
            self.vote.ask(member, fragment.op.keys.len());
            if members.peek().is_none() {
                return outboxes.push(member, fragment, may_be_deferred, now);
            }
            let copy = fragment.with_keys(fragment.op.keys.clone(), fragment.tag);
            outboxes.push(member, copy, may_be_deferred, now);
        }
    }

    /// Sends the next stage, and returns whether there was one.
    pub(crate) fn send_next_stage(&mut self, outboxes: &mut Outboxes, now: Instant) -> bool {
        let fragments = self.stages.as_mut().map(|stages| stages.next(outboxes.slots()));
        fragments
            .into_iter()
            .flatten()
            .map(|fragment| self.send(fragment, Members::ALL, outboxes, now))
            .count()
            > 0
    }

    /// Fails each member that has been silent for too long.
    pub(crate) fn check_silence(&mut self, outboxes: &Outboxes, now: Instant) {
        let Some(since) = self.policy.since() else { return };
        let servers = outboxes.slots().servers(self.keys.iter().flat_map(|keys| keys.iter()));
        self.check_at = None;
        for member in outboxes.quorum().each_of(self.vote.open()) {
            match outboxes.check_member(member, &servers, since, now) {
                Ok(next_check) => self.check_at = earliest([self.check_at, Some(next_check)]),
                Err(error) => self.vote.note_failure(member, None, (error, true)),
            }
        }
    }
}

impl ResendPolicy {
    pub(crate) fn persists_until(self) -> Option<Instant> {
        if let Self::Persist(since, span) = self { Some(since + span) } else { None }
    }

    pub(crate) fn since(self) -> Option<Instant> {
        match self {
            Self::Since(since) | Self::Persist(since, _) => Some(since),
            Self::OneTry => None,
        }
    }
}
