//! An operation together with what the store said of it.

use std::time::Instant;

use smallvec::SmallVec;

use crate::Error;
use crate::input::keys::Key;
use crate::store::{Op, Verdict};

/// One for each part of a pending operation. Only a cluster splits one into several.
pub(super) type Answers = SmallVec<[Answer; 1]>;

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
}

impl Answer {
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

/// Fails if a release found a key gone. A repeat misses the keys that its first copy freed, which
/// proves nothing.
pub(super) fn check_release(released: &[Answer]) -> Result<(), Error> {
    let first_copies = released.iter().filter(|answer| !answer.is_repeat);
    let gone = first_copies.flat_map(Answer::missing_keys).next();
    gone.map_or(Ok(()), |key| Err(Error::taken_away(key)))
}
