//! Tracks which members have a lease's keys, decides when the lease is lost, and restores its keys
//! on the members that lack them.
//!
//! A member that restarts cannot vote for a rival until the lease that it forgot would have ended,
//! so the lease is still good. But if every member has forgotten the lease, its keys may have had
//! another holder since. So keys are restored only in a round of renewal in which some member still
//! had them.

use std::time::{Duration, Instant};

use super::answer::{Answer, Outcome};
use super::message::Message;
use super::quorum::{Members, Quorum};
use crate::protocol::{
    Acquire, Action, Error, IfRefused, Key, Keys, Label, Op, Priority, StoreId, Take, Token,
    VoterTrust, safe_until,
};

/// How soon a lease that only some members granted is renewed, which restores it on the others.
const EARLY_RENEWAL: Duration = Duration::from_millis(100);

/// Where one lease's keys are. With a single store there is nothing to track.
#[derive(Default)]
pub(crate) struct Copies(Option<Box<QuorumCopies>>);

/// What one answer has shown about a lease.
pub(crate) struct LeaseReport {
    pub(crate) token: Token,
    /// The keys that the operation named.
    pub(crate) named: Keys,
    /// Those of them that no longer bear the token.
    pub(crate) missing: Vec<Key>,
    pub(super) kind: ReportKind,
    pub(super) member: StoreId,
    pub(super) incarnation: Option<u64>,
    /// The member is in a grace, so it may have evicted a key that nobody deleted.
    pub(super) is_recovering: bool,
    pub(super) sent: Instant,
}

/// The operation that a report comes from.
#[derive(Clone, Copy)]
pub(super) enum ReportKind {
    Renewal {
        ttl: Duration,
    },
    Acquire {
        ttl: Duration,
    },
    /// This locker's own `force_release`.
    ForcedRelease,
}

struct QuorumCopies {
    quorum: Quorum,
    fence: u64,
    /// The members that may have the lease's token, and so must be sent its release.
    reached: Members,
    /// The members that lacked a key in their latest answer.
    lacking: Members,
    /// For each member that has all the keys, when it last said so.
    presences: Vec<Option<Presence>>,
    /// For each member, the incarnation in which it last had all the keys. A miss does not erase
    /// it.
    incarnations: Vec<Option<u64>>,
    /// A member has dropped a key early, outside a grace. Nothing is restored after that, or the
    /// holder would undo a `force_release`.
    was_deleted: bool,
    round: Round,
}

#[derive(Clone, Copy)]
struct Presence {
    heard: Instant,
    safe_until: Instant,
}

/// What the latest renewal has found so far. Answers that come after its result still count.
struct Round {
    began: Instant,
    confirmed: Members,
    /// The members that lack keys, and have not yet been sent them.
    to_restore: Members,
}

impl LeaseReport {
    pub(super) fn new(token: Token, kind: ReportKind, answer: &Answer, missing: Vec<Key>) -> Self {
        let (named, incarnation) = (answer.op.keys.clone(), answer.incarnation.map(|it| it.id));
        let is_recovering =
            answer.incarnation.is_some_and(|it| matches!(it.trust, VoterTrust::Recovering(_)));
        let Answer { member, sent, .. } = *answer;
        Self { token, named, missing, kind, member, incarnation, is_recovering, sent }
    }

    /// The error for a lease that this report has shown to have lost `key`.
    pub(crate) fn loss(&self, key: &Key) -> Error {
        match self.kind {
            ReportKind::ForcedRelease => Error::lost(key, "was freed by force_release"),
            _ => Error::taken_away(key),
        }
    }
}

impl Copies {
    /// The copies of a lease that has just been granted, and whose fence has been written back.
    pub(super) fn new(quorum: Quorum, grant: &Outcome, now: Instant) -> Self {
        if !quorum.has_several() {
            return Self(None);
        }
        let mut copies = QuorumCopies {
            quorum,
            fence: grant.answers[0].fence,
            reached: grant.reached,
            lacking: quorum.all() - grant.reached,
            presences: vec![None; quorum.size()],
            incarnations: vec![None; quorum.size()],
            was_deleted: false,
            round: Round::new(now),
        };
        for answer in &grant.answers {
            if let Action::Acquire(Acquire { token, ttl, .. }) = answer.op.action {
                copies.note_present(
                    &LeaseReport::new(token, ReportKind::Acquire { ttl }, answer, Vec::new()),
                    now,
                );
            }
        }
        Self(Some(copies.into()))
    }

    /// How soon after its grant the lease needs a first renewal, if that is sooner than usual.
    pub(crate) fn early_renewal(&self) -> Option<Duration> {
        self.0.as_ref()?.presences.iter().any(Option::is_none).then_some(EARLY_RENEWAL)
    }

    /// The fence that each renewal must raise the store's counter to, or 0.
    pub(crate) fn fence(&self) -> u64 {
        self.0.as_ref().map_or(0, |copies| copies.fence)
    }

    /// Addresses the lease's release to wherever its keys may be.
    pub(crate) fn address_release(&self, op: Op) -> Message {
        match &self.0 {
            Some(copies) => Message {
                op,
                members: copies.reached,
                incarnations: Some(copies.incarnations[..].into()),
            },
            None => op.into(),
        }
    }

    pub(crate) fn begin_renewal(&mut self, now: Instant) {
        self.0.iter_mut().for_each(|copies| copies.round = Round::new(now));
    }

    /// Whether the latest renewal has extended enough copies for the lease to count as extended.
    pub(crate) fn is_renewed(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|copies| copies.round.confirmed.len() >= copies.quorum.majority())
    }

    /// Whether the latest renewal found too few copies, and none from which to restore the others.
    pub(crate) fn are_gone(&self) -> bool {
        self.0.as_ref().is_some_and(|copies| {
            copies.quorum.needs_one_of(copies.lacking) && copies.round.confirmed.is_empty()
        })
    }

    /// Records a report that misses none of the lease's keys. It counts only if it `names_all` of
    /// them.
    pub(crate) fn note_present(
        &mut self,
        report: &LeaseReport,
        names_all: impl FnOnce() -> bool,
        now: Instant,
    ) {
        if let Some(copies) = self.0.as_mut().filter(|_| names_all()) {
            copies.note_present(report, now);
        }
    }

    /// Records a report that misses one of the lease's keys. Returns whether the lease is lost.
    pub(crate) fn note_missing(&mut self, report: &LeaseReport, now: Instant) -> bool {
        match (&mut self.0, report.kind) {
            (Some(copies), ReportKind::Renewal { .. }) => copies.note_missing(report, now),
            _ => true,
        }
    }

    /// The message that puts the lease's keys back where they are missing, if that is safe now.
    /// `terms` gives the keys that are still held, and the lease's label, token and TTL.
    pub(crate) fn start_restore(
        &mut self,
        terms: impl FnOnce() -> (Keys, Label, Token, Duration),
    ) -> Option<Message> {
        let QuorumCopies { round, reached, was_deleted, .. } = &mut **self.0.as_mut()?;
        if *was_deleted || round.confirmed.is_empty() || round.to_restore.is_empty() {
            return None;
        }
        *reached = *reached | round.to_restore;
        let (keys, label, token, ttl) = terms();
        let acquire = Acquire {
            token,
            ttl,
            label,
            priority: Priority::FIRST,
            if_refused: IfRefused::Leave,
            take: Take::EXCLUSIVE,
        };
        Some(Message::to(
            std::mem::take(&mut round.to_restore),
            Op { keys, action: Action::Acquire(acquire) },
        ))
    }
}

impl QuorumCopies {
    fn note_present(&mut self, report: &LeaseReport, now: Instant) {
        let (ReportKind::Acquire { ttl } | ReportKind::Renewal { ttl }) = report.kind else {
            return;
        };
        let (member, safe_until) = (report.member, safe_until(report.sent, ttl));
        self.presences[member.index()] = Some(Presence { heard: now, safe_until });
        self.incarnations[member.index()] = report.incarnation;
        self.lacking = self.lacking - member.into();
        if self.round.includes(report) {
            self.round.confirmed.add(member);
        }
    }

    fn note_missing(&mut self, report: &LeaseReport, now: Instant) -> bool {
        let presence = &mut self.presences[report.member.index()];
        // A renewal can run before an acquire that was sent earlier, and then proves nothing.
        if presence.is_some_and(|it| report.sent < it.heard) {
            return false;
        }
        let has_forgotten =
            report.is_recovering || self.incarnations[report.member.index()] != report.incarnation;
        self.was_deleted |= presence.take().is_some_and(|it| !has_forgotten && now < it.safe_until);
        self.lacking.add(report.member);
        if self.round.includes(report) {
            self.round.to_restore.add(report.member);
        }
        self.lacking == self.quorum.all()
            || self.was_deleted && self.quorum.needs_one_of(self.lacking)
    }
}

impl Round {
    fn new(began: Instant) -> Self {
        Self { began, confirmed: Members::NONE, to_restore: Members::NONE }
    }

    /// Only a renewal counts, because only a renewal raises the member's counter to the lease's
    /// fence.
    fn includes(&self, report: &LeaseReport) -> bool {
        matches!(report.kind, ReportKind::Renewal { .. }) && self.began <= report.sent
    }
}
