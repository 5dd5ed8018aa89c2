//! The model of `restore.lua`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::shares::StoredShare;
use super::value::Value;
use crate::protocol::{Identity, Key, Mode};
use crate::stores::record;
use crate::stores::recovery::{Restoration, Restore};

/// What has been restored in one slot.
#[derive(Clone, Debug)]
pub(super) struct Ledger {
    incarnation: u64,
    expires: Duration,
    /// The fence counter as it was found.
    found: u64,
    /// The counter as restoring left it, or `None` if a grant came first.
    left: Option<u64>,
    /// The fence of each lease, by its owner and each key that it has tried to restore.
    fences: BTreeMap<(String, Key), u64>,
}

impl Ledger {
    /// Continues the `earlier` ledger if it is for this incarnation, and otherwise starts a new one.
    pub(super) fn open(
        earlier: Option<Self>,
        of: &Restoration,
        counter: u64,
        now: Duration,
    ) -> Self {
        let Restoration { incarnation, own_fences_from, ledger_ttl, .. } = *of;
        let expires = now + ledger_ttl;
        match earlier.filter(|it| it.incarnation == incarnation && now < it.expires) {
            Some(ledger) => Self { expires, ..ledger },
            None => {
                let has_granted = (own_fences_from..=now.as_micros() as u64).contains(&counter);
                let left = (!has_granted).then_some(counter);
                Self { incarnation, expires, found: counter, left, fences: BTreeMap::new() }
            }
        }
    }

    /// Puts back the keys of one lease, and returns how many.
    pub(super) fn restore(
        &mut self,
        (values, counter): (&mut BTreeMap<Key, Value>, &mut u64),
        locker: &Identity,
        lease: &Restore,
        now: Duration,
    ) -> usize {
        if self.left != Some(*counter) {
            return 0;
        }
        let (owner, fence, expires) = (locker.owner(lease.token), lease.fence, now + lease.ttl);
        let Restore { weight, acquired_ms, label, .. } = *lease;
        let mut restored = 0;
        for key in lease.keys.iter() {
            if self.fences.insert((owner.clone(), key.clone()), fence).is_some() {
                continue;
            }
            if let Some(own) = values.get_mut(key).filter(|value| value.has(&owner, now)) {
                let is_shared = matches!(own, Value::Shares(..));
                own.extend(
                    &owner,
                    if is_shared { expires } else { expires.max(own.expires()) },
                    now,
                );
                continue;
            }
            let held = values.get(key).filter(|value| now < value.expires());
            let is_joinable =
                held.is_some_and(|it| it.mode() == lease.mode && it.mode() != Mode::Exclusive);
            let stays =
                |value: &Value| !self.are_earlier(key, value.owners(usize::MAX, now), fence);
            if !is_joinable && held.is_some_and(stays) {
                continue;
            }
            let mut value =
                values.remove(key).filter(|_| is_joinable).unwrap_or(Value::no_shares(lease.mode));
            if lease.mode == Mode::Exclusive {
                let record = record::exclusive(locker, lease.token, acquired_ms, label);
                value = Value::plain(record.into_bytes().into(), expires);
            } else {
                let details = record::share_details(locker, acquired_ms, label);
                value.add_share(lease.mode, &owner, StoredShare { weight, details, expires }, now);
            }
            values.insert(key.clone(), value);
            restored += 1;
        }
        *counter = fence.max(*counter);
        self.left = Some(*counter);
        restored
    }

    /// A foreign value has no owner, and never gives way.
    fn are_earlier(&self, key: &Key, owners: Vec<&str>, fence: u64) -> bool {
        let is_earlier = |owner: &&str| {
            *self.fences.get(&(owner.to_string(), key.clone())).unwrap_or(&self.found) < fence
        };
        !owners.is_empty() && owners.iter().all(is_earlier)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Token;
    use crate::stores::memory::{Lifetimes, Memory};
    use crate::testing::{LEASE, MS, identity, keys};

    /// The test of the model against the scripts holds `restore.lua` to this too.
    #[test]
    fn a_record_from_a_snapshot_is_extended_and_never_shortened() {
        for mode in [Mode::Exclusive, Mode::Shared, Mode::Permit] {
            let (mut memory, keys) = (Memory::new(Lifetimes::REAL), &keys("a"));
            let mut restore = |incarnation, ttl, now| {
                let (token, fence, acquired_ms, label) = (Token(1), 1, 0, "");
                let leases =
                    vec![Restore { keys, token, mode, weight: 1, ttl, fence, acquired_ms, label }];
                let (own_fences_from, ledger_ttl) = (u64::MAX, LEASE);
                let restoration = Restoration { leases, incarnation, own_fences_from, ledger_ttl };
                memory.restore(&identity(), &restoration, None, now)
            };
            assert_eq!(restore(1, LEASE, Duration::ZERO), 1);
            assert_eq!([restore(2, LEASE, LEASE - MS), restore(3, MS, LEASE)], [0, 0]);
            let is_held = |now| !memory.scan("", 1, now).is_empty();
            assert_eq!([is_held(2 * LEASE - 2 * MS), is_held(2 * LEASE - MS)], [true, false]);
        }
    }
}
