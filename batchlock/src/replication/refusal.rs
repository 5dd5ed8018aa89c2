//! Combines the refusals of one attempt into one. The members of a quorum, or the slots of a
//! cluster, may disagree about which key is busy and about who holds it.

use smallvec::SmallVec;

use super::answer::Answer;
use super::quorum::{Members, Quorum};
use crate::protocol::{Holder, Key, StoreId, Usage, Verdict};

/// Who sent a refusal or a wake-up.
///
/// A wake-up ends a refusal only if the two have an origin in common. Otherwise a waiter that one
/// member granted and another refused would be woken by its own rollback, again and again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Origin(pub(super) Members);

/// Why the store did not grant an attempt.
pub(crate) struct Refusal {
    /// The key that the request should wait for.
    pub(crate) key: Key,
    pub(crate) holder: Option<Holder>,
    /// If this usage leaves room for the request, the cause was an earlier waiter.
    pub(crate) usage: Usage,
    pub(crate) origin: Origin,
    /// No other locker is ahead in the key's queue.
    pub(crate) is_first: bool,
    /// The cause is a holder or an earlier waiter. Otherwise it may be a race that nobody won.
    pub(crate) is_firm: bool,
    /// Some of the batch was granted before this key was refused.
    pub(crate) was_partly_granted: bool,
}

/// What one member said against an attempt.
#[derive(Clone, Copy)]
struct Objection<'a> {
    key: &'a Key,
    holder: Option<&'a Holder>,
    usage: Usage,
    is_first: bool,
    member: StoreId,
}

impl Origin {
    pub(crate) const NONE: Self = Self(Members::NONE);
    /// Overlaps every other origin.
    pub(crate) const ANY: Self = Self(Members::ALL);

    pub(crate) fn overlaps(self, other: Self) -> bool {
        !(self.0 & other.0).is_empty()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.0 = self.0 | other.0;
    }
}

impl Refusal {
    /// Chooses the key that the most members refused. Returns `None` if no member refused any.
    pub(super) fn combine(
        answers: &[Answer],
        batch: &[Key],
        quorum: Quorum,
        is_split: bool,
    ) -> Option<Self> {
        let objections = one_for_each_member(answers, batch);
        let weigh = |one: &Objection| {
            let same_key = objections.iter().filter(|other| other.key == one.key);
            let agrees = |other: &&Objection| {
                other.holder.is_none_or(|holder| Some(&holder.id) == one.holder.map(|it| &it.id))
            };
            (
                Members::from_iter(same_key.map(|other| other.member)),
                objections.iter().filter(agrees).count(),
            )
        };
        let weighed = objections.iter().map(|objection| (objection, weigh(objection)));
        let (&Objection { key, holder, usage, is_first, .. }, (members, backers)) = weighed
            .max_by_key(|(it, (members, backers))| {
                (members.len(), *backers, it.holder.is_some())
            })?;
        Some(Self {
            key: key.clone(),
            holder: holder.cloned(),
            usage,
            origin: Origin(members),
            is_first,
            is_firm: backers >= quorum.majority(),
            was_partly_granted: is_split && answers.iter().any(|answer| answer.verdict.is_done()),
        })
    }
}

/// Where several of a member's slots refused, this prefers the batch's first key, and then its
/// last, as the store does within one slot. Keys that are freed in order then cost only two
/// attempts.
fn one_for_each_member<'a>(answers: &'a [Answer], batch: &[Key]) -> SmallVec<[Objection<'a>; 3]> {
    let preference = |it: &Objection| [batch.first(), batch.last()].map(|end| end != Some(it.key));
    let mut objections = SmallVec::<[Objection; 3]>::new();
    for &Answer { ref op, ref verdict, member, .. } in answers {
        let Verdict::Refused { index, ref holder, usage, is_first, .. } = *verdict else {
            continue;
        };
        let objection =
            Objection { key: &op.keys[index], holder: holder.as_deref(), usage, is_first, member };
        match objections.iter_mut().find(|earlier| earlier.member == member) {
            Some(earlier) => *earlier = std::cmp::min_by_key(*earlier, objection, preference),
            None => objections.push(objection),
        }
    }
    objections
}
