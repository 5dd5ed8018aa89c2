//! The value under one key. Its shares are the model of `shares.lua`.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{Holder, HolderId, Key, Mode, Usage};
use crate::stores::record::{self, ShareList};

#[derive(Clone, Debug)]
pub(super) enum Value {
    Plain { bytes: Arc<[u8]>, expires: Duration },
    Shares(Mode, Vec<StoredShare>),
}

#[derive(Clone, Debug)]
pub(super) struct StoredShare {
    pub(super) owner: String,
    pub(super) details: String,
    pub(super) expires: Duration,
}

impl Value {
    pub(super) fn plain(bytes: Arc<[u8]>, expires: Duration) -> Self {
        Self::Plain { bytes, expires }
    }

    pub(super) fn expires(&self) -> Duration {
        match self {
            Self::Plain { expires, .. } => *expires,
            Self::Shares(_, shares) => {
                shares.iter().map(|share| share.expires).max().unwrap_or_default()
            }
        }
    }

    /// The next time at which an expiry will change the key's usage.
    pub(super) fn next_change(&self, now: Duration) -> Duration {
        let permit = self.soonest(now).filter(|_| matches!(self, Self::Shares(Mode::Permit, _)));
        permit.map_or_else(|| self.expires(), |share| share.expires)
    }

    pub(super) fn usage(&self, now: Duration) -> Usage {
        match self {
            _ if self.expires() <= now => Usage::Free,
            Self::Plain { .. } => Usage::Exclusive,
            Self::Shares(mode, _) => Usage::of(*mode, self.shares(now).count()),
        }
    }

    pub(super) fn has(&self, owner: &str, now: Duration) -> bool {
        match self {
            Self::Plain { bytes, expires } => now < *expires && record::is_owned_by(bytes, owner),
            Self::Shares(..) => self.shares(now).any(|share| share.owner == owner),
        }
    }

    /// The owners of the leases on the key. A foreign value has none.
    pub(super) fn owners(&self, now: Duration) -> Vec<&str> {
        match self {
            Self::Plain { bytes, .. } => {
                Vec::from_iter(record::owner_in(bytes).and_then(|it| str::from_utf8(it).ok()))
            }
            Self::Shares(..) => self.shares(now).map(|share| &*share.owner).collect(),
        }
    }

    pub(super) fn extend(&mut self, owner: &str, until: Duration) {
        match self {
            Self::Plain { expires, .. } => *expires = until,
            Self::Shares(_, shares) => (shares.iter_mut().filter(|share| share.owner == owner))
                .for_each(|share| share.expires = share.expires.max(until)),
        }
    }

    /// Adds a share to a key that has room for it.
    pub(super) fn add_share(&mut self, mode: Mode, share: StoredShare, now: Duration) {
        match self {
            Self::Shares(old_mode, shares) => {
                shares.retain(|share| now < share.expires);
                shares
                    .insert(shares.partition_point(|it| it.owner[..8] <= share.owner[..8]), share);
                *old_mode = mode;
            }
            Self::Plain { .. } => *self = Self::Shares(mode, vec![share]),
        }
    }

    /// Removes the owner's share, and returns whether any others are left.
    pub(super) fn remove_share(&mut self, owner: &str) -> bool {
        let Self::Shares(_, shares) = self else { return false };
        shares.retain(|share| share.owner != owner);
        !shares.is_empty()
    }

    /// Removes these holders, and returns whether any of them held the key.
    pub(super) fn evict(&mut self, holders: &[HolderId], now: Duration) -> bool {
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
        let (value, ttl) = self.record(self.shares(now), now);
        record::holders(key, Some(&value), Some(ttl))
    }

    /// The holder that expires first.
    pub(super) fn one_holder(&self, key: &Key, now: Duration) -> Box<Holder> {
        let (value, ttl) = self.record(self.soonest(now).into_iter(), now);
        record::one_holder(key, Some(&value), Some(ttl))
    }

    /// The value and the TTL that Redis would have if the key had only these `shares`.
    fn record<'a>(
        &self,
        shares: impl Iterator<Item = &'a StoredShare> + Clone,
        now: Duration,
    ) -> (Vec<u8>, Duration) {
        match self {
            Self::Plain { bytes, expires } => (bytes.to_vec(), *expires - now),
            Self::Shares(mode, _) => {
                let lines =
                    shares.clone().map(|share| (&*share.owner, &*share.details, share.expires));
                let latest = shares.map(|share| share.expires).max().unwrap_or(now);
                (ShareList::write(*mode, lines).into(), latest - now)
            }
        }
    }

    fn soonest(&self, now: Duration) -> Option<&StoredShare> {
        self.shares(now).min_by_key(|share| share.expires)
    }

    fn shares(&self, now: Duration) -> impl Iterator<Item = &StoredShare> + Clone {
        let shares = if let Self::Shares(_, shares) = self { &shares[..] } else { &[] };
        shares.iter().filter(move |share| now < share.expires)
    }
}
