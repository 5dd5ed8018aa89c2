//! An operation together with what the store said of it.

use std::collections::BTreeMap;
use std::time::Instant;

use smallvec::SmallVec;

use crate::Error;
use crate::input::keys::Key;
use crate::store::{Acquire, Action, Life, Member, Members, Op, Quorum, Rank, Verdict};

/// What came of a pending operation.
#[derive(Debug)]
pub(super) struct Outcome {
    /// One for each part that was answered in time, unless it was outvoted. Only a cluster or a
    /// quorum makes several parts of an operation.
    pub(super) answers: SmallVec<[Answer; 1]>,
    /// Enough members have agreed to it.
    pub(super) is_carried: bool,
    /// The members on which any of it may have run.
    pub(super) reached: Members,
}

/// One for each key of a batch.
pub(crate) type Fences = SmallVec<[u64; 2]>;

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) op: Op,
    pub(crate) verdict: Verdict,
    /// An earlier copy of the operation may have run too.
    pub(crate) is_repeat: bool,
    pub(crate) replication: Result<(), Error>,
    pub(crate) fence: u64,
    pub(crate) lowest_fence: u64,
    /// The server's time in µs since 1970, if the call read it.
    pub(crate) clock: Option<u64>,
    pub(crate) sent: Instant,
    pub(crate) member: Member,
    pub(crate) life: Option<Life>,
}

impl Answer {
    /// A repeated release misses the keys that its first copy freed, which proves nothing.
    pub(super) fn is_no(&self) -> bool {
        match self.verdict {
            Verdict::Missing(_) => {
                !(self.is_repeat && matches!(self.op.action, Action::Release(_)))
            }
            _ => matches!(self.verdict, Verdict::Refused { .. }),
        }
    }

    /// The key in whose queue a refused acquire has left a row, and that row's rank.
    pub(super) fn posted_row(&self) -> Option<(&Key, Rank)> {
        match (&self.op.action, &self.verdict) {
            (
                Action::Acquire(Acquire { rank, enqueue: true, .. }),
                Verdict::Refused { index, .. },
            ) => Some((&self.op.keys[*index], *rank)),
            _ => None,
        }
    }

    /// Whether a release has reached another life of the server than the one that had its keys.
    fn is_after_a_restart(&self) -> bool {
        let Action::Release(release) = &self.op.action else { return false };
        let earlier = release.lives.as_ref().and_then(|lives| lives[self.member.index()]);
        earlier.zip(self.life).is_some_and(|(earlier, life)| earlier != life.id)
    }

    pub(super) fn missing_keys(&self) -> impl Iterator<Item = &Key> {
        let positions = match &self.verdict {
            Verdict::Missing(positions) => &positions[..],
            _ => &[],
        };
        positions.iter().map(|position| &self.op.keys[*position])
    }

    /// The keys that an acquire is known to have.
    pub(super) fn taken_keys(&self) -> impl Iterator<Item = &Key> {
        let (all, positions) = match &self.verdict {
            Verdict::Done => (&self.op.keys[..], &[][..]),
            Verdict::Picked(positions) => (&[][..], &positions[..]),
            _ => Default::default(),
        };
        all.iter().chain(positions.iter().map(|position| &self.op.keys[*position]))
    }
}

/// A `fence` for each of `keys` that these answers granted, and 0 for the rest.
pub(super) fn fences(keys: &[Key], granted: &[Answer], fence: fn(&Answer) -> u64) -> Fences {
    let mut fences = Fences::from_iter(keys.iter().map(|_| 0));
    for answer in granted {
        if answer.verdict == Verdict::Done && answer.op.keys.len() == keys.len() {
            fences.fill(fence(answer));
        } else {
            let positions = answer.taken_keys().flat_map(|key| keys.binary_search(key));
            positions.for_each(|position| fences[position] = fence(answer));
        }
    }
    fences
}

/// Fails if a release found a key gone from too many members. Each key counts by itself, since the
/// leases of one hold may be on different majorities.
///
/// A member that has restarted since it had the key is no evidence of a loss, unless no member has
/// the key any more: until then, the quorum lets no rival count on its vote.
pub(super) fn check_release(released: &[Answer], quorum: Quorum) -> Result<(), Error> {
    let mut misses = BTreeMap::<&Key, (Members, Members)>::new();
    for answer in released.iter().filter(|answer| answer.is_no()) {
        let never_had = quorum.all() - answer.op.action.members();
        for key in answer.missing_keys() {
            let (lacking, restarted) = misses.entry(key).or_insert((never_had, Members::NONE));
            lacking.add(answer.member);
            if answer.is_after_a_restart() {
                restarted.add(answer.member);
            }
            if *lacking == quorum.all() || quorum.needs_one_of(*lacking - *restarted) {
                return Err(Error::taken_away(key));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mode;
    use crate::engine::testing::{LEASE, answer, keys};
    use crate::store::Token;

    #[test]
    fn a_released_key_was_lost_only_if_a_majority_lacked_that_key() {
        let missed = |key, member, asked| {
            let release = Op::release(keys(key), Token(1), Mode::Exclusive, asked);
            let missed = answer(release, Verdict::Missing(vec![0]), Instant::now());
            Answer { member: Member(member), ..missed }
        };
        let is_lost = |answers: &[Answer]| check_release(answers, Quorum::new(3, LEASE)).is_err();
        let (all, two) = (Members::ALL, Members::ALL - Member(2).into());
        assert!(!is_lost(&[missed("a", 0, all), missed("b", 1, all)]));
        assert!(is_lost(&[missed("a", 0, all), missed("a", 1, all)]));
        assert!(is_lost(&[missed("a", 0, two)]));
    }
}
