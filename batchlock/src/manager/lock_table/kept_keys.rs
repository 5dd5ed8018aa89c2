//! The keys that stay leased between requests, and the fences that each has left.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::manager::request::LockRequest;
use crate::protocol::{Key, Keys, Mode, RequestId, Token};

#[derive(Default)]
pub(super) struct KeptKeys {
    pub(super) by_key: HashMap<Key, Kept>,
    /// When each grant's time to keep is up. Its keys may have been released, or kept again, since
    /// then.
    pub(super) ends: BTreeMap<(Instant, RequestId), Keys>,
}

pub(super) struct Kept {
    pub(super) token: Token,
    pub(super) mode: Mode,
    pub(super) lease_length: Duration,
    pub(super) until: Instant,
    /// The fence that was handed out most recently. `last_fence` is the highest that the grant
    /// owns.
    pub(super) fence: u64,
    pub(super) last_fence: u64,
}

impl Kept {
    /// Whether the request can take the key as it is. It must ask for the same lease length, or the
    /// key would outlive a crash for too long, or expire too soon.
    pub(super) fn suits(&self, key: &Key, request: &LockRequest) -> bool {
        let LockRequest { modes, options, .. } = request;
        let has_a_fence = self.mode.is_joinable() || self.fence < self.last_fence;
        let is_alike = (self.mode, self.lease_length) == (modes.of(key).mode(), options.lease);
        has_a_fence && is_alike && !options.keep.is_zero() && request.is_ordinary()
    }
}

impl KeptKeys {
    pub(super) fn suits(&self, key: &Key, request: &LockRequest) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.suits(key, request))
    }

    /// The lease and the next fence with which `request` can have `key` at once, if it can.
    pub(super) fn take(&mut self, key: &Key, request: &LockRequest) -> Option<(Token, u64)> {
        let kept = self.by_key.get_mut(key).filter(|kept| kept.suits(key, request))?;
        kept.fence += u64::from(kept.mode == Mode::Exclusive);
        Some((kept.token, kept.fence))
    }

    pub(super) fn has(&self, key: &Key, token: Token) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.token == token)
    }

    /// Whether the key is kept exclusively. No other locker can then take it, so its local queue
    /// needs no row.
    pub(super) fn is_exclusive(&self, key: &Key) -> bool {
        self.by_key.get(key).is_some_and(|kept| kept.mode == Mode::Exclusive)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ends.first_key_value().map(|((until, _), _)| *until)
    }

    #[cfg(test)]
    pub(super) fn check(&self) -> impl Iterator<Item = (&Key, Token)> {
        self.by_key.iter().map(|(key, kept)| {
            let mut ends = self.ends.iter();
            assert!(ends.any(|((until, _), keys)| *until == kept.until && keys.contains(key)));
            assert!(kept.mode != Mode::Permit && kept.fence <= kept.last_fence);
            (key, kept.token)
        })
    }
}
