//! A *quorum* is a set of independent stores, its *members*, that each have a copy of every lock.

use std::ops::{BitAnd, BitOr, Sub};
use std::time::Duration;

use crate::protocol::{Capabilities, Error, Feature, Result, StoreId, VoterTrust};

/// A set of members.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Members(u32);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quorum {
    size: u8,
}

/// The members whose votes count for less, because they may have forgotten a lease.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Doubts {
    /// These have been up for less than the grace, or are `recovering`.
    pub(crate) young: Members,
    /// These are in a grace of their own. A new server that no locker knew is young, and yet soon
    /// out of its grace.
    pub(crate) recovering: Members,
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
        "shared keys, permits or rates",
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

impl Doubts {
    pub(crate) fn note(&mut self, member: StoreId, trust: VoterTrust) {
        if trust != VoterTrust::Full {
            self.young.add(member);
        }
        if matches!(trust, VoterTrust::Recovering(_)) {
            self.recovering.add(member);
        }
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
    pub(crate) fn new(size: usize) -> Self {
        Self { size: size as u8 }
    }

    /// What the quorum can do, given what each member can, and the grace of a member that restarts.
    pub(crate) fn capabilities(self, of_a_member: Capabilities, grace: Duration) -> Capabilities {
        if !self.has_several() {
            return of_a_member;
        }
        let reason = "a server that restarts is distrusted only for the quorum's";
        Capabilities { lacks: LACKS, longest_lease: Some((grace, reason)), ..of_a_member }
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

    /// Whether these `ayes` win a grant. The votes of young members count only if every member
    /// agrees, and a majority is out of its grace. A holder would then still be on one of those.
    pub(crate) fn is_won(self, ayes: Members, Doubts { young, recovering }: Doubts) -> bool {
        let doubted = if ayes == self.all() { recovering } else { young };
        (ayes - doubted).len() >= self.majority()
    }

    /// The error for a vote that no member refused, and that was not won by these `voters`.
    pub(crate) fn explain_no_grant(self, voters: &[VoterTrust]) -> Error {
        let left = |trust: &VoterTrust| {
            if let VoterTrust::Recovering(ms) = *trust { Some(ms) } else { None }
        };
        let mut graces = Vec::from_iter(voters.iter().filter_map(left));
        graces.sort_unstable();
        if let Some(left) = graces.iter().nth_back(self.spare()) {
            return Error::unavailable(format_args!(
                "{} of the quorum's {} servers have restarted or evicted keys, and may have \
                 forgotten locks that are still held, so new locks resume in {:.1} s; \
                 Builder::grace or ?grace= in the URLs sets this pause",
                graces.len(),
                self.size,
                f64::from(*left) / 1000.0
            ));
        }
        Error::unavailable(match voters.iter().any(|trust| *trust != VoterTrust::Full) {
            true => {
                "a server of the quorum has been up for less than a grace, or has evicted keys, so \
                 all must agree, and one did not answer"
            }
            false => "too few of the quorum's servers confirmed the grant",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A holder is safe however many members have restarted and forgotten it.
    #[test]
    fn no_rival_is_won_while_the_members_that_forgot_a_holder_are_recovering() {
        for size in 1..=6 {
            let quorum = Quorum::new(size);
            let sets = || (0..1 << size).map(Members);
            for holder in sets().filter(|it| quorum.is_won(*it, Doubts::default())) {
                for young in sets() {
                    let rival = quorum.all() - (holder - young);
                    let doubts = Doubts { young, recovering: young };
                    assert!(!quorum.is_won(rival, doubts), "{size}: {holder:?} {young:?}");
                }
            }
            assert!(
                quorum.is_won(quorum.all(), Doubts { young: quorum.all(), ..Doubts::default() })
            );
        }
    }
}
