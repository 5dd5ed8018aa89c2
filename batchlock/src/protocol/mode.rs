//! The lock modes, and the one table that says which of them are compatible.

use super::keys::{Key, KeyMap};

/// How a key is held. A key has one mode at a time, and is busy for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// By one holder. A foreign key counts as this.
    Exclusive,
    /// By any number of [readers](crate::Request::shared).
    Shared,
    /// By up to a [limit](crate::Request::permit) of holders.
    Permit,
}

/// Whether a key that is held in one mode can also be granted in another.
#[derive(Clone, Copy, PartialEq)]
enum Compatibility {
    Never,
    Always,
    /// While the key has fewer holders than the newcomer's limit.
    BelowLimit,
}

/// A mode as a request asks for it. Unlike [`Mode`], it includes a permit's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RequestedMode {
    Exclusive,
    Shared,
    Permit(u32),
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
    Permits(u32),
}

impl Mode {
    /// The compatibility table. `shares.lua` applies the same table in Redis.
    fn compatibility(self, wanted: Self) -> Compatibility {
        use Compatibility::{Always, BelowLimit, Never};
        #[rustfmt::skip]
        const TABLE: [[Compatibility; 3]; 3] = [
            // wanted:        exclusive  shared  permit
            /* exclusive */ [ Never,     Never,  Never      ],
            /* shared    */ [ Never,     Always, Never      ],
            /* permit    */ [ Never,     Never,  BelowLimit ],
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
        }
    }
}

impl RequestedMode {
    /// Whether a key with this `usage` has room for the request.
    pub(crate) fn is_compatible(self, usage: Usage) -> bool {
        let (held, holders) = match usage {
            Usage::Free => return true,
            Usage::Exclusive => (Mode::Exclusive, 1),
            Usage::Shared => (Mode::Shared, 1),
            Usage::Permits(count) => (Mode::Permit, count),
        };
        match held.compatibility(self.mode()) {
            Compatibility::Never => false,
            Compatibility::Always => true,
            Compatibility::BelowLimit => matches!(self, Self::Permit(limit) if holders < limit),
        }
    }

    pub(crate) fn mode(self) -> Mode {
        match self {
            Self::Exclusive => Mode::Exclusive,
            Self::Shared => Mode::Shared,
            Self::Permit(_) => Mode::Permit,
        }
    }
}

impl Usage {
    /// The usage of a key that has `count` holders in `mode`. The count is at least 1.
    pub(crate) fn of(mode: Mode, count: usize) -> Self {
        match mode {
            Mode::Exclusive => Self::Exclusive,
            Mode::Shared => Self::Shared,
            Mode::Permit => Self::Permits(count.try_into().unwrap_or(u32::MAX)),
        }
    }
}

impl RequestedModes {
    pub(crate) fn of(&self, key: &Key) -> RequestedMode {
        self.get(key).copied().unwrap_or(RequestedMode::Exclusive)
    }
}
