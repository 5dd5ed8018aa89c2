//! The ways to hold a key, and which fit together.

use crate::Mode;
use crate::input::keys::{Key, KeyMap};

/// How a request wants a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Way {
    Exclusive,
    Shared,
    /// One of at most this many.
    Permit(u32),
}

/// How a key is held.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Usage {
    #[default]
    Free,
    /// Also by a foreign value.
    Exclusive,
    Shared,
    Permits(u32),
}

/// The keys of a batch that are not exclusive.
pub(crate) type Ways = KeyMap<Way>;

impl Way {
    /// Whether a key has room for it. `shares.lua` has the same rule.
    pub(crate) fn fits(self, usage: Usage) -> bool {
        match (self, usage) {
            (_, Usage::Free) | (Self::Shared, Usage::Shared) => true,
            (Self::Permit(limit), Usage::Permits(count)) => count < limit,
            _ => false,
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
    /// That of a key with `count` holders, which is not zero.
    pub(crate) fn of(mode: Mode, count: usize) -> Self {
        match mode {
            Mode::Exclusive => Self::Exclusive,
            Mode::Shared => Self::Shared,
            Mode::Permit => Self::Permits(count.try_into().unwrap_or(u32::MAX)),
        }
    }
}

impl Ways {
    pub(crate) fn of(&self, key: &Key) -> Way {
        self.get(key).copied().unwrap_or(Way::Exclusive)
    }
}
