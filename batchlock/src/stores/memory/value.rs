//! The value under one key.

use std::sync::Arc;
use std::time::Duration;

use super::shares::{Shares, StoredShare};
use crate::protocol::{Holder, HolderId, Key, Mode, RequestedMode, Usage};
use crate::stores::record;

#[derive(Clone, Debug)]
pub(super) enum Value {
    Plain { bytes: Arc<[u8]>, expires: Duration },
    Shares(Box<Shares>),
}

impl Value {
    pub(super) fn plain(bytes: Arc<[u8]>, expires: Duration) -> Self {
        Self::Plain { bytes, expires }
    }

    pub(super) fn no_shares(mode: Mode) -> Self {
        Self::Shares(Shares::new(mode).into())
    }

    pub(super) fn mode(&self) -> Mode {
        if let Self::Shares(shares) = self { shares.mode } else { Mode::Exclusive }
    }

    pub(super) fn expires(&self) -> Duration {
        match self {
            Self::Plain { expires, .. } => *expires,
            Self::Shares(shares) => shares.expires(),
        }
    }

    /// The next time at which an expiry may make room for the `wanted` mode.
    pub(super) fn next_change(&self, wanted: RequestedMode, now: Duration) -> Duration {
        match self {
            Self::Shares(shares) if shares.mode != Mode::Shared => {
                shares.expiry_of(shares.next_to_return(wanted, now))
            }
            _ => self.expires(),
        }
    }

    pub(super) fn usage(&self, wanted: RequestedMode, now: Duration) -> Usage {
        match self {
            _ if self.expires() <= now => Usage::Free,
            Self::Plain { .. } => Usage::Exclusive,
            Self::Shares(shares) => shares.usage(wanted, now),
        }
    }

    pub(super) fn has(&self, owner: &str, now: Duration) -> bool {
        match self {
            Self::Plain { bytes, expires } => now < *expires && record::is_owned_by(bytes, owner),
            Self::Shares(shares) => shares.has(owner, now),
        }
    }

    /// The owners of the leases that expire first. A foreign value has none.
    pub(super) fn owners(&self, most: usize, now: Duration) -> Vec<&str> {
        match self {
            Self::Plain { bytes, .. } => {
                Vec::from_iter(record::owner_in(bytes).and_then(|it| str::from_utf8(it).ok()))
            }
            Self::Shares(shares) => shares.owners(now).take(most).map(|owner| &**owner).collect(),
        }
    }

    pub(super) fn extend(&mut self, owner: &str, until: Duration, now: Duration) {
        match self {
            Self::Plain { expires, .. } => *expires = until,
            Self::Shares(shares) => shares.extend(owner, until, now),
        }
    }

    /// Adds a share. Whatever the key has in another mode is replaced.
    pub(super) fn add_share(&mut self, mode: Mode, owner: &str, share: StoredShare, now: Duration) {
        if self.mode() != mode {
            *self = Self::no_shares(mode);
        }
        if let Self::Shares(shares) = self {
            shares.add(owner, share, now);
        }
    }

    /// Removes the owner's share, and returns whether any others are left.
    pub(super) fn remove_share(&mut self, owner: &str) -> bool {
        let Self::Shares(shares) = self else { return false };
        shares.remove(owner);
        !shares.expires().is_zero()
    }

    /// Removes these holders, and returns whether any of them held the key.
    pub(super) fn remove_holders(&mut self, holders: &[HolderId], now: Duration) -> bool {
        let mut was_held = false;
        for holder in holders {
            let is_there = match (holder, &*self) {
                (HolderId::Lease(owner), _) => self.has(owner, now),
                (HolderId::Foreign(seen), Self::Plain { bytes, expires }) => {
                    seen.as_ref() == Some(bytes) && now < *expires
                }
                (HolderId::Foreign(_), Self::Shares(..)) => false,
            };
            match (&mut *self, holder) {
                (Self::Plain { expires, .. }, _) if is_there => *expires = Duration::ZERO,
                (_, HolderId::Lease(owner)) if is_there => _ = self.remove_share(owner),
                _ => {}
            }
            was_held |= is_there;
        }
        was_held
    }

    pub(super) fn holders(&self, key: &Key, now: Duration) -> Vec<Holder> {
        match self {
            Self::Plain { bytes, expires } => {
                record::holders(key, Some(bytes), Some(*expires - now))
            }
            Self::Shares(shares) => {
                shares.owners(now).map(|it| shares.holder(key, it, now)).collect()
            }
        }
    }

    /// The holder that a request for the `wanted` mode must wait for.
    pub(super) fn one_holder(&self, key: &Key, wanted: RequestedMode, now: Duration) -> Holder {
        match self {
            Self::Plain { bytes, expires } => {
                record::one_holder(key, Some(bytes), Some(*expires - now))
            }
            Self::Shares(shares) => shares.holder(key, shares.next_to_return(wanted, now), now),
        }
    }
}
