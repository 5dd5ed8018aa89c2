//! A *quorum* is a set of independent stores, its *members*, that each have a copy of every lock.

use std::ops::{BitAnd, BitOr, Sub};
use std::time::Duration;

use crate::protocol::{Capabilities, Error, Feature, Incarnation, Result, StoreId};

/// A set of members.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Members(u32);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quorum {
    size: u8,
    /// No locker's lease is longer than this. So a member that has been up for this long has
    /// forgotten no lease that is still good.
    lease: Duration,
}

macro_rules! lacked {
    ($feature:ident, $what:literal, $why:literal) => {
        (
            Feature::$feature,
            concat!(
                "a quorum does not offer ",
                $what,
                ", since ",
                $why,
                "; use a locker on one server for that"
            ),
        )
    };
}

/// The features that a quorum of several cannot offer safely.
const LACKS: &[(Feature, &str)] = &[
    lacked!(LockAny, "lock_any", "each server would pick other keys"),
    lacked!(
        Shares,
        "shared keys or permits",
        "its servers would not agree on who and how many hold them"
    ),
    lacked!(Keep, "keep", "its servers would not agree on the spare fences"),
    lacked!(Detach, "detach or resume", "nobody would restore the keys on a server that restarts"),
    lacked!(TrySet, "try_set", "nobody would restore the key on a server that restarts"),
];

impl Members {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u32::MAX);

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn has(self, member: StoreId) -> bool {
        !(self & member.into()).is_empty()
    }

    pub(crate) fn add(&mut self, member: StoreId) {
        *self = *self | member.into();
    }
}

impl From<StoreId> for Members {
    fn from(member: StoreId) -> Self {
        Self(1 << member.0)
    }
}

impl FromIterator<StoreId> for Members {
    fn from_iter<I: IntoIterator<Item = StoreId>>(members: I) -> Self {
        members.into_iter().fold(Self::NONE, |all, member| all | member.into())
    }
}

impl BitOr for Members {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Members {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Members {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Quorum {
    /// Fewer members than this could not lose one and go on.
    const MIN_SIZE: usize = 3;
    const MAX_SIZE: usize = u32::BITS as usize;

    /// Checks the number of URLs that a user has given for a quorum.
    pub(crate) fn check_size(count: usize) -> Result<()> {
        let (least, most) = (Self::MIN_SIZE, Self::MAX_SIZE);
        if (least..=most).contains(&count) {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "a quorum needs from {least} to {most} URLs, so that it can lose a server, and \
             this has {count}; for one server, use connect"
        )))
    }

    /// `size` is from 1 to [`MAX_SIZE`](Self::MAX_SIZE).
    pub(crate) fn new(size: usize, lease: Duration) -> Self {
        Self { size: size as u8, lease }
    }

    /// What the quorum can do, given what each member can.
    pub(crate) fn capabilities(self, of_a_member: Capabilities) -> Capabilities {
        if !self.has_several() {
            return of_a_member;
        }
        let reason = "a server that restarts is distrusted only for the quorum's";
        Capabilities { lacks: LACKS, longest_lease: Some((self.lease, reason)), ..of_a_member }
    }

    /// Adds to one member's error that `failed` members have failed, which leaves no majority.
    pub(crate) fn explain(self, error: Error, failed: usize) -> Error {
        if !self.has_several() {
            return error;
        }
        error.with_context(format_args!("{failed} of the quorum's {} servers failed", self.size))
    }

    pub(crate) fn size(self) -> usize {
        self.size.into()
    }

    pub(crate) fn has_several(self) -> bool {
        self.size > 1
    }

    pub(crate) fn members(self) -> impl Iterator<Item = StoreId> + Clone {
        (0..self.size).map(StoreId)
    }

    pub(crate) fn each_of(self, members: Members) -> impl Iterator<Item = StoreId> {
        self.members().filter(move |member| members.has(*member))
    }

    pub(crate) fn all(self) -> Members {
        Members(u32::MAX >> (u32::BITS - u32::from(self.size)))
    }

    pub(crate) fn majority(self) -> usize {
        self.size() / 2 + 1
    }

    /// How many members can fail while a majority remains.
    pub(crate) fn spare(self) -> usize {
        self.size() - self.majority()
    }

    /// Whether every majority includes one of `members`.
    pub(crate) fn needs_one_of(self, members: Members) -> bool {
        (self.all() - members).len() < self.majority()
    }

    /// Whether a member is *young*: it has restarted so recently that it may have forgotten a lease
    /// which is still good.
    pub(crate) fn is_young(self, incarnation: Option<Incarnation>) -> bool {
        incarnation.is_some_and(|incarnation| incarnation.uptime < self.lease)
    }

    /// Whether these `ayes` win a grant. The votes of `young` members count only if every member
    /// agrees, because a holder that they have forgotten is then on no member at all.
    pub(crate) fn is_won(self, ayes: Members, young: Members) -> bool {
        (ayes - young).len() >= self.majority() || ayes == self.all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A holder is safe even if a minority of the members has restarted and forgotten it.
    #[test]
    fn no_rival_is_won_while_a_holder_has_a_member_left() {
        for size in 1..=6 {
            let quorum = Quorum::new(size, Duration::MAX);
            let sets = || (0..1 << size).map(Members);
            for holder in sets().filter(|it| quorum.is_won(*it, Members::NONE)) {
                for young in sets().filter(|it| it.len() < quorum.majority()) {
                    let rival = quorum.all() - (holder - young);
                    assert!(!quorum.is_won(rival, young), "{size}: {holder:?} {young:?}");
                }
            }
            assert!(quorum.is_won(quorum.all(), quorum.all()));
        }
    }
}
