//! Which members of a quorum have a lease's keys, and where to take them again.
//!
//! A member that restarts cannot vote for a rival until the lease that it forgot has ended, so the
//! lease is still good. But if all have forgotten it, its keys may have had another holder. So they
//! are retaken only in a round of renewal in which some member still had them.

use std::time::Instant;

use crate::engine::answer::{Answer, Outcome};
use crate::engine::ttl::safe_until;
use crate::store::{Acquire, Action, Lives, Members, Quorum, Renew};

#[derive(Debug)]
pub(in crate::engine) struct Copies {
    quorum: Quorum,
    fence: u64,
    /// Those that may have its token, and so must hear of its release.
    reached: Members,
    /// Those that did not have every key when they last said.
    lacking: Members,
    /// What each member last said, once it has had them all.
    sightings: Vec<Option<Sighting>>,
    /// The life of each member's server in which it last had them all. A miss does not erase it.
    lives: Vec<Option<u64>>,
    /// A member has dropped a key before its time, and not by restarting. Nothing is retaken after
    /// that, which is how `force_release` wins.
    was_evicted: bool,
    round: Round,
}

#[derive(Clone, Copy, Debug)]
struct Sighting {
    heard: Instant,
    safe_until: Instant,
}

/// What the latest renewal has found so far. Its answers still count after its result.
#[derive(Debug)]
struct Round {
    began: Instant,
    confirmed: Members,
    /// Those that lack keys, and have not been sent them.
    to_retake: Members,
}

impl Copies {
    /// For a grant whose fence has been written back.
    pub(in crate::engine) fn new(quorum: Quorum, grant: &Outcome, now: Instant) -> Self {
        let mut copies = Self {
            quorum,
            fence: grant.answers[0].fence,
            reached: grant.reached,
            lacking: quorum.all() - grant.reached,
            sightings: vec![None; quorum.size()],
            lives: vec![None; quorum.size()],
            was_evicted: false,
            round: Round::new(now),
        };
        grant.answers.iter().for_each(|answer| copies.note_present(answer, now));
        copies
    }

    pub(super) fn fence(&self) -> u64 {
        self.fence
    }

    pub(super) fn reached(&self) -> Members {
        self.reached
    }

    pub(super) fn lives(&self) -> Lives {
        Some(self.lives[..].into())
    }

    pub(super) fn is_on_all(&self) -> bool {
        self.sightings.iter().all(Option::is_some)
    }

    pub(super) fn begin_round(&mut self, now: Instant) {
        self.round = Round::new(now);
    }

    /// Whether a majority has extended the keys in this round.
    pub(super) fn is_confirmed(&self) -> bool {
        self.round.confirmed.len() >= self.quorum.majority()
    }

    /// Whether a round has ended with no majority left, and nothing to build a new one on.
    pub(super) fn is_forgotten(&self) -> bool {
        self.quorum.needs_one_of(self.lacking) && self.round.confirmed.is_empty()
    }

    /// A member has taken or extended every key.
    pub(super) fn note_present(&mut self, answer: &Answer, now: Instant) {
        let (Action::Acquire(Acquire { ttl, .. }) | Action::Renew(Renew { ttl, .. })) =
            answer.op.action
        else {
            return;
        };
        let (life, safe_until) = (answer.life.map(|it| it.id), safe_until(answer.sent, ttl));
        self.sightings[answer.member.index()] = Some(Sighting { heard: now, safe_until });
        self.lives[answer.member.index()] = life;
        self.lacking = self.lacking - answer.member.into();
        if self.round.has(answer) {
            self.round.confirmed.add(answer.member);
        }
    }

    /// A renewal has missed a key, or this locker has evicted it. Returns whether the lease is lost.
    pub(super) fn note_missing(&mut self, answer: &Answer, now: Instant) -> bool {
        if !matches!(answer.op.action, Action::Renew(_)) {
            return true;
        }
        let sighting = &mut self.sightings[answer.member.index()];
        // Renewals are in no order with acquires.
        if sighting.is_some_and(|it| answer.sent < it.heard) {
            return false;
        }
        let is_same_life = self.lives[answer.member.index()] == answer.life.map(|it| it.id);
        self.was_evicted |= sighting.take().is_some_and(|it| is_same_life && now < it.safe_until);
        self.lacking.add(answer.member);
        if self.round.has(answer) {
            self.round.to_retake.add(answer.member);
        }
        self.lacking == self.quorum.all()
            || self.was_evicted && self.quorum.needs_one_of(self.lacking)
    }

    /// The members to take the keys on now.
    pub(super) fn start_retake(&mut self) -> Option<Members> {
        let Round { confirmed, to_retake, .. } = &mut self.round;
        if self.was_evicted || confirmed.is_empty() || to_retake.is_empty() {
            return None;
        }
        self.reached = self.reached | *to_retake;
        Some(std::mem::take(to_retake))
    }
}

impl Round {
    fn new(began: Instant) -> Self {
        Self { began, confirmed: Members::NONE, to_retake: Members::NONE }
    }

    /// Only a renewal counts, since it also raises the member's counter to the lease's fence.
    fn has(&self, answer: &Answer) -> bool {
        matches!(answer.op.action, Action::Renew(_)) && self.began <= answer.sent
    }
}
