//! The independent stores that each keep a copy of every lock. Most lockers have just one.

use std::ops::{BitAnd, BitOr, Sub};
use std::sync::Arc;
use std::time::Duration;

/// What one URL leads to, named by its position among the locker's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Member(pub(crate) u8);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Members(u32);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quorum {
    size: u8,
    /// No locker's lease is longer, so a server has forgotten nothing that is older.
    lease: Duration,
}

/// One run of a server's process. Only a quorum of several asks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Life {
    pub(crate) id: u64,
    /// It had been up for at least this long when the call left.
    pub(crate) uptime: Duration,
}

/// The id of a [`Life`] for each member, where one is known.
pub(crate) type Lives = Option<Arc<[Option<u64>]>>;

impl Members {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u32::MAX);

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub(crate) fn has(self, member: Member) -> bool {
        !(self & member.into()).is_empty()
    }

    pub(crate) fn add(&mut self, member: Member) {
        *self = *self | member.into();
    }
}

impl From<Member> for Members {
    fn from(member: Member) -> Self {
        Self(1 << member.0)
    }
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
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

impl Member {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

impl Quorum {
    pub(crate) const ONE: Self = Self { size: 1, lease: Duration::MAX };
    pub(crate) const MAX_SIZE: usize = u32::BITS as usize;

    /// `size` is from 1 to [`MAX_SIZE`](Self::MAX_SIZE).
    pub(crate) fn new(size: usize, lease: Duration) -> Self {
        Self { size: size as u8, lease }
    }

    pub(crate) fn size(self) -> usize {
        self.size.into()
    }

    pub(crate) fn lease(self) -> Duration {
        self.lease
    }

    pub(crate) fn has_several(self) -> bool {
        self.size > 1
    }

    pub(crate) fn members(self) -> impl Iterator<Item = Member> + Clone {
        (0..self.size).map(Member)
    }

    pub(crate) fn each_of(self, members: Members) -> impl Iterator<Item = Member> {
        self.members().filter(move |member| members.has(*member))
    }

    pub(crate) fn all(self) -> Members {
        Members(u32::MAX >> (u32::BITS - u32::from(self.size)))
    }

    pub(crate) fn majority(self) -> usize {
        self.size() / 2 + 1
    }

    /// How many members it can do without.
    pub(crate) fn spare(self) -> usize {
        self.size() - self.majority()
    }

    /// Whether there is no majority without these.
    pub(crate) fn needs_one_of(self, members: Members) -> bool {
        (self.all() - members).len() < self.majority()
    }

    /// Whether a server may have forgotten a lease that is still good.
    pub(crate) fn is_young(self, life: Option<Life>) -> bool {
        life.is_some_and(|life| life.uptime < self.lease)
    }

    /// The rule for granting. The `young` count only if all agree, since a holder that they have
    /// forgotten is then on no server at all.
    pub(crate) fn is_carried(self, ayes: Members, young: Members) -> bool {
        (ayes - young).len() >= self.majority() || ayes == self.all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whoever has lost a minority of the members that granted it to a restart.
    #[test]
    fn no_rival_is_carried_while_a_holder_has_a_member_left() {
        for size in 1..=6 {
            let quorum = Quorum::new(size, Duration::MAX);
            let sets = || (0..1 << size).map(Members);
            for holder in sets().filter(|it| quorum.is_carried(*it, Members::NONE)) {
                for young in sets().filter(|it| it.len() < quorum.majority()) {
                    let rival = quorum.all() - (holder - young);
                    assert!(!quorum.is_carried(rival, young), "{size}: {holder:?} {young:?}");
                }
            }
            assert!(quorum.is_carried(quorum.all(), quorum.all()));
        }
    }
}
