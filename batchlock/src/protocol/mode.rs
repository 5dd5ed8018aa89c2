//! The lock modes, and the one table that says which of them are compatible.

use std::time::Duration;

use super::keys::{Key, KeyMap};

/// How a key is held. A key has one mode at a time, and is busy for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// By one holder. A foreign key counts as this.
    Exclusive,
    /// By any number of [readers](crate::Request::shared).
    Shared,
    /// By holders whose weights add up to at most a [limit](crate::Permit).
    Permit,
    /// By the grants of a [rate limit](crate::Permit::per) that are still within their window.
    Rate,
}

/// Whether a key that is held in one mode can also be granted in another.
#[derive(Clone, Copy, PartialEq)]
enum Compatibility {
    Never,
    Always,
    /// While the holders' weights and the newcomer's are within the newcomer's limit.
    BelowLimit,
}

/// A mode as a request asks for it. Unlike [`Mode`], it includes a permit's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum RequestedMode {
    Exclusive,
    Shared,
    Permit(Portion),
    /// A permit that returns by itself, this long after its grant.
    Rate(Portion, Duration),
}

/// How much of a limit a request wants. The weight is from 1 to the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Portion {
    pub(crate) limit: u32,
    pub(crate) weight: u32,
}

/// The modes of a batch's keys. A key that is not listed is exclusive.
pub(crate) type RequestedModes = KeyMap<RequestedMode>;

/// How a key is being held, by all its holders together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Usage {
    #[default]
    Free,
    /// A key that another program has set counts as exclusive too.
    Exclusive,
    Shared,
    /// The total weight.
    Permits(u32),
    Rate(u32),
}

impl Mode {
    /// The compatibility table. `shares.lua` applies the same table in Redis.
    fn compatibility(self, wanted: Self) -> Compatibility {
        use Compatibility::{Always, BelowLimit, Never};
        #[rustfmt::skip]
        const TABLE: [[Compatibility; 4]; 4] = [
            // wanted:        exclusive  shared  permit      rate
            /* exclusive */ [ Never,     Never,  Never,      Never      ],
            /* shared    */ [ Never,     Always, Never,      Never      ],
            /* permit    */ [ Never,     Never,  BelowLimit, Never      ],
            /* rate      */ [ Never,     Never,  Never,      BelowLimit ],
        ];
        TABLE[self as usize][wanted as usize]
    }

    /// Whether a key can ever be held in this mode and in the `other` at the same time.
    pub(crate) fn may_admit(self, other: Self) -> bool {
        self.compatibility(other) != Compatibility::Never
    }

    /// Whether a holder in this mode never stands in the way of one in the `other` mode.
    pub(crate) fn always_admits(self, other: Self) -> bool {
        self.compatibility(other) == Compatibility::Always
    }

    /// Whether any number of a locker's requests can use one lease in this mode at the same time.
    pub(crate) fn is_joinable(self) -> bool {
        self.always_admits(self)
    }

    /// Whether it is a mistake to ask for one key in this mode and in the `other`. A rate would keep
    /// any other mode out for a whole window, and could not count it.
    pub(crate) fn clashes_with(self, other: Self) -> bool {
        (self == Self::Rate) != (other == Self::Rate)
    }

    /// Whether a holder in this mode has at least the rights of one in the `other` mode.
    pub(crate) fn covers(self, other: Self) -> bool {
        self == Self::Exclusive || self == other
    }

    /// The mode's name in messages and in stored records.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Permit => "permit",
            Self::Rate => "rate",
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        [Self::Exclusive, Self::Shared, Self::Permit, Self::Rate]
            .into_iter()
            .find(|it| it.name() == name)
    }
}

impl RequestedMode {
    /// Whether a key with this `usage` has room for the request.
    pub(crate) fn is_compatible(self, usage: Usage) -> bool {
        let (held, total) = match usage {
            Usage::Free => return true,
            Usage::Exclusive => (Mode::Exclusive, 1),
            Usage::Shared => (Mode::Shared, 1),
            Usage::Permits(total) => (Mode::Permit, total),
            Usage::Rate(total) => (Mode::Rate, total),
        };
        match held.compatibility(self.mode()) {
            Compatibility::Never => false,
            Compatibility::Always => true,
            Compatibility::BelowLimit => {
                self.portion().is_some_and(|it| total <= it.limit - it.weight)
            }
        }
    }

    /// Whether a rate with this `usage` has so much room that a locker's waiters may be served together, once
    /// the first of them has had its turn. Taking turns one by one could not use that room up. `shares.lua`
    /// applies the same rule.
    pub(crate) fn has_plenty(self, usage: Usage) -> bool {
        const PLENTY: u64 = 32;
        let Self::Rate(Portion { limit, weight }, _) = self else { return false };
        let fits = |total: u32| u64::from(total) + PLENTY * u64::from(weight) <= limit.into();
        match usage {
            Usage::Free => fits(0),
            Usage::Rate(total) => fits(total),
            _ => false,
        }
    }

    pub(crate) fn mode(self) -> Mode {
        match self {
            Self::Exclusive => Mode::Exclusive,
            Self::Shared => Mode::Shared,
            Self::Permit(_) => Mode::Permit,
            Self::Rate(..) => Mode::Rate,
        }
    }

    pub(crate) fn portion(self) -> Option<Portion> {
        match self {
            Self::Exclusive | Self::Shared => None,
            Self::Permit(portion) | Self::Rate(portion, _) => Some(portion),
        }
    }

    pub(crate) fn weight(self) -> u32 {
        self.portion().map_or(1, |portion| portion.weight)
    }

    pub(crate) fn is_rate(self) -> bool {
        self.mode() == Mode::Rate
    }

    /// The same with its weight rounded down to a power of two, so that waiters with any number of
    /// different weights fall into a few groups.
    pub(crate) fn rounded(self) -> Self {
        let round = |it: Portion| Portion { weight: 1 << it.weight.ilog2(), ..it };
        match self {
            Self::Exclusive | Self::Shared => self,
            Self::Permit(portion) => Self::Permit(round(portion)),
            Self::Rate(portion, window) => Self::Rate(round(portion), window),
        }
    }
}

impl Usage {
    /// The usage of a key whose holders have this `total` weight, which is at least 1.
    pub(crate) fn of(mode: Mode, total: u64) -> Self {
        let total = total.try_into().unwrap_or(u32::MAX);
        match mode {
            Mode::Exclusive => Self::Exclusive,
            Mode::Shared => Self::Shared,
            Mode::Permit => Self::Permits(total),
            Mode::Rate => Self::Rate(total),
        }
    }
}

impl RequestedModes {
    pub(crate) fn of(&self, key: &Key) -> RequestedMode {
        self.get(key).copied().unwrap_or(RequestedMode::Exclusive)
    }

    pub(crate) fn has_rates(&self) -> bool {
        self.pairs().iter().any(|(_, wanted)| wanted.is_rate())
    }
}
