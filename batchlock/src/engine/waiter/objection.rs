//! Reads an attempt's refusals as one. A quorum's members may differ on the key, and on who has it.

use smallvec::SmallVec;

use crate::engine::answer::Answer;
use crate::input::keys::Key;
use crate::store::{Members, Occupant, Quorum, Usage, Verdict};

#[derive(Clone, Copy)]
pub(in crate::engine) struct Objection<'a> {
    /// The one that most members refused.
    pub(in crate::engine) key: &'a Key,
    /// `None` if only the key's queue was in the way.
    pub(in crate::engine) occupant: Option<&'a Occupant>,
    pub(in crate::engine) usage: Usage,
    pub(in crate::engine) is_first: bool,
    pub(in crate::engine) by: Members,
    /// A majority is for one holder or an earlier waiter, so this is no mere race.
    pub(in crate::engine) is_firm: bool,
}

impl<'a> Objection<'a> {
    /// Of several slots' refusals, it prefers that of the batch's first key, and then that of its last,
    /// as the script does within one slot. Keys that are freed in order then cost only two attempts.
    pub(super) fn find(answers: &'a [Answer], batch: &[Key], quorum: Quorum) -> Option<Self> {
        let order = |it: &Self| [batch.first(), batch.last()].map(|end| end != Some(it.key));
        let mut each = SmallVec::<[Self; 3]>::new();
        for objection in answers.iter().filter_map(Self::of_one) {
            match each.iter_mut().find(|earlier| earlier.by == objection.by) {
                Some(earlier) => *earlier = std::cmp::min_by_key(*earlier, objection, order),
                None => each.push(objection),
            }
        }
        let weigh = |one: &Self| {
            let same_key = each.iter().filter(|it| it.key == one.key);
            let by = same_key.fold(Members::NONE, |all, it| all | it.by);
            let stamp = |it: &Self| it.occupant.map(Occupant::stamp);
            let agrees = |it: &&Self| it.occupant.is_none() || stamp(it) == stamp(one);
            let backers = each.iter().filter(agrees).count();
            (Self { by, is_firm: backers >= quorum.majority(), ..*one }, backers)
        };
        let weight = |(it, backers): &(Self, usize)| (it.by.len(), *backers, it.occupant.is_some());
        each.iter().map(weigh).max_by_key(weight).map(|(objection, _)| objection)
    }

    fn of_one(answer: &'a Answer) -> Option<Self> {
        let Verdict::Refused { index, ref occupant, usage, is_first, .. } = answer.verdict else {
            return None;
        };
        let (key, occupant, by) = (&answer.op.keys[index], occupant.as_ref(), answer.member.into());
        Some(Self { key, occupant, usage, is_first, by, is_firm: false })
    }
}
