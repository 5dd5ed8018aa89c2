//! Where no message is lost, every loss must have a cause: a deletion, or a `max_hold`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::MS;
use super::checker::{Grant, Id, Requests};
use super::workload::LEASE;
use crate::protocol::{Key, Mode};

/// Longer than any grant or release is in flight.
const IN_FLIGHT: Duration = MS.saturating_mul(120);

#[derive(Default)]
pub(super) struct Causes {
    /// Each lease, by one of its keys and that key's fence.
    leases: BTreeMap<(Key, u64), Lease>,
    deletions: BTreeMap<Key, Instant>,
}

struct Lease {
    taker: Id,
    /// The keys that are lost together. `None` if they were kept, when they may be any.
    keys: Option<Vec<Key>>,
    taken: Instant,
    cutoff: Option<Instant>,
}

impl Causes {
    pub(super) fn note_deletion(&mut self, key: &Key, now: Instant) {
        self.deletions.insert(key.clone(), now);
    }

    /// The readers of `key` have left the exclusive lease with the `old` fence.
    pub(super) fn note_downgrade(&mut self, key: &Key, old: u64, fence: u64) {
        let Lease { taker, taken, .. } = self.leases[&(key.clone(), old)];
        let lease = Lease { taker, keys: Some(vec![key.clone()]), taken, cutoff: None };
        self.leases.entry((key.clone(), fence)).or_insert(lease);
    }

    /// A deleted key may have two holders, until the first has learned of the deletion.
    pub(super) fn was_just_deleted(&self, key: &Key, now: Instant) -> bool {
        self.deletions.get(key).is_some_and(|at| now < *at + LEASE)
    }

    fn has_ended(&self, lease: &Lease, now: Instant) -> bool {
        let is_ours = |key| lease.keys.as_ref().is_none_or(|keys| keys.contains(key));
        let mut deletions = self.deletions.iter().filter(|(key, _)| is_ours(*key));
        let since = lease.taken - if lease.keys.is_some() { IN_FLIGHT } else { LEASE };
        lease.cutoff.is_some_and(|at| at <= now) || deletions.any(|(_, at)| since <= *at)
    }
}

impl Requests {
    /// A request has just been granted. The first to have a key under some fence has taken it.
    pub(super) fn note_leases(&mut self, id: Id, now: Instant) {
        let (request, leases) = (&self.live[&id], &mut self.causes.leases);
        let Grant { fences, cutoff, .. } = request.grant.as_ref().unwrap();
        let is_new = |(key, fence): &(&Key, &u64)| !leases.contains_key(&((*key).clone(), **fence));
        let taken = Vec::from_iter(fences.iter().filter(is_new));
        let mode = |key: &Key| request.wants[key].mode();
        let exclusive =
            taken.iter().map(|(key, _)| *key).filter(|key| mode(key) == Mode::Exclusive);
        for (key, fence) in taken.iter().copied() {
            let keys = match mode(key) {
                Mode::Exclusive => (!request.keeps).then(|| exclusive.clone().cloned().collect()),
                _ => Some(vec![key.clone()]),
            };
            let cutoff = cutoff.filter(|_| mode(key) != Mode::Shared);
            leases.insert((key.clone(), *fence), Lease { taker: id, keys, taken: now, cutoff });
        }
    }

    /// Whether a hold may be lost by now.
    pub(super) fn has_cause_to_be_lost(&self, id: Id, now: Instant) -> bool {
        // Only the release of a hold that has ended can find a loss, and only after a deletion.
        let Some(request) = self.live.get(&id) else { return !self.causes.deletions.is_empty() };
        let grant = request.grant.as_ref().unwrap();
        let has_ended = |key: &Key, fence| {
            self.causes.has_ended(&self.causes.leases[&(key.clone(), fence)], now)
        };
        let has_lost_lender = |key: &Key| {
            let mut lenders = self.live.iter().filter(|(other, _)| request.is_inside(**other, key));
            lenders.any(|(_, it)| {
                it.grant.as_ref().is_some_and(|it| it.is_lost && it.fences.contains_key(key))
            })
        };
        let mut releasing = grant.released.iter().filter(|(.., at)| now < *at + IN_FLIGHT);
        grant.cutoff.is_some_and(|at| at <= now)
            || grant
                .fences
                .iter()
                .any(|(key, fence)| has_ended(key, *fence) || has_lost_lender(key))
            || releasing.any(|(key, fence, _)| has_ended(key, *fence))
    }

    /// Whether a hold that is lost must still have `key`: it took that key itself, and its own
    /// `max_hold` is not up.
    pub(super) fn outlasts_a_loss(&self, id: Id, (key, fence): (&Key, u64), now: Instant) -> bool {
        let cutoff = self.live[&id].grant.as_ref().unwrap().cutoff;
        let lease = &self.causes.leases[&(key.clone(), fence)];
        lease.taker == id && cutoff.is_none_or(|at| now < at) && !self.causes.has_ended(lease, now)
    }
}
