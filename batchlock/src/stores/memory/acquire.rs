//! The model of the acquires in `lock.lua`.

use std::sync::Arc;

use super::model::{CallRun, Touch};
use super::queues::{StoredBid, Wake};
use super::shares::StoredShare;
use super::value::Value;
use crate::protocol::{
    Acquire, IfRefused, Key, MoveKind, RequestedMode, Share, Signal, Take, Usage, Verdict,
};
use crate::stores::record;

/// The most fences that one grant owns. A fence is about a µs, so after a failover the new server's
/// clock need only be 1 ms past the last fence.
const FENCES_PER_GRANT: u64 = 1000;

impl CallRun<'_> {
    pub(super) fn acquire(&mut self, keys: &[Key], acquire: &Acquire) -> Verdict {
        let own = self.locker.owner(acquire.token);
        match &acquire.take {
            Take::All(_) => self.take_all(keys, acquire, &own),
            Take::Any(count) => self.take_any(keys, acquire, &own, *count),
            Take::From(ticket, _) => self.take_from(keys, acquire, &own, (&ticket.owner, false)),
            Take::Move(source, _) => {
                self.take_from(keys, acquire, &own, (&source.owner, source.kind == MoveKind::Copy))
            }
        }
    }

    fn take_from(
        &mut self,
        keys: &[Key],
        acquire: &Acquire,
        own: &str,
        (old, keeps_shares): (&str, bool),
    ) -> Verdict {
        let new_owner =
            |key: &Key| acquire.take.share(key).map(|share| self.locker.owner(share.token));
        let usage = |key: &Key| self.usage(key, RequestedMode::Exclusive);
        let can_take = |key| match (usage(key), new_owner(key)) {
            (Usage::Exclusive, None) => self.owns(key, old) || self.owns(key, own),
            (Usage::Exclusive, Some(_)) => self.owns(key, old),
            (Usage::Shared, Some(new)) => self.owns(key, old) || self.owns(key, &new),
            _ => false,
        };
        if let Some(index) = keys.iter().position(|key| !can_take(key)) {
            return Verdict::Missing(vec![index]);
        }
        let is_given_up =
            |key: &&Key| !keeps_shares && new_owner(key).is_some_and(|new| new != old);
        let given_up = Vec::from_iter(keys.iter().filter(is_given_up));
        let is_downgraded = |key: &&Key| usage(key) == Usage::Exclusive && new_owner(key).is_some();
        for key in Vec::from_iter(keys.iter().filter(is_downgraded)) {
            self.values.remove(key);
            self.note_freed(key);
        }
        self.grant(keys, acquire);
        for key in given_up {
            self.values.entry(key.clone()).and_modify(|value| _ = value.remove_share(old));
        }
        Verdict::Done
    }

    fn take_all(&mut self, keys: &[Key], acquire: &Acquire, own: &str) -> Verdict {
        let (mut refusals, mut owns_some) = (Vec::new(), false);
        for (index, key) in keys.iter().enumerate() {
            let (wanted, is_own, is_join) = match acquire.take.share(key) {
                Some(it) => (it.wanted, self.owns(key, &self.locker.owner(it.token)), it.is_join),
                None => (RequestedMode::Exclusive, self.owns(key, own), false),
            };
            let may_follow =
                self.granted_rates.contains(key) && wanted.has_plenty(self.usage(key, wanted));
            let is_busy = self.is_behind_own_row(key, acquire)
                || !may_follow && !self.admits(key, wanted, acquire);
            match (is_own, is_join) {
                (false, true) => return Verdict::Missing(vec![index]),
                (true, false) => owns_some = true,
                _ if is_busy => refusals.push(index),
                _ => {}
            }
        }
        let Some(index) = choose_refusal(&refusals, keys.len()) else {
            return self.grant(keys, acquire);
        };
        let key = &keys[index];
        let has_bid = acquire.if_refused == IfRefused::Bid
            && self.route.allows_bids
            && self.touched.get(key) == Some(&Touch::Freed);
        if has_bid {
            self.trade_bids(key, acquire);
        }
        let is_first = !self.queues.has_someone_ahead(key, Some(acquire.priority));
        let has_row = acquire.enqueues() && !self.is_behind_own_row(key, acquire);
        if has_row {
            self.queues.post(key, acquire.priority, false);
            self.touched.insert(key.clone(), Touch::Decided);
            self.own_rows.insert(key.clone(), acquire.priority);
        }
        let wanted = acquire.take.share(key).map_or(RequestedMode::Exclusive, |it| it.wanted);
        let (holder, usage) = (self.one_holder(key, wanted), self.usage(key, wanted));
        Verdict::Refused { index, holder, usage, owns_some, is_first, has_row, has_bid }
    }

    fn is_behind_own_row(&self, key: &Key, acquire: &Acquire) -> bool {
        self.own_rows.get(key).is_some_and(|row| *row < acquire.priority)
    }

    /// Keeps the rates that the call has granted small. This comes after all of its acquires.
    pub(super) fn merge_rates(&mut self) {
        for key in &self.granted_rates {
            if let Some(Value::Shares(shares)) = self.values.get_mut(key) {
                shares.merge(self.now);
            }
        }
    }

    /// Gives a key that the call has just freed to the first locker's bid, and places the caller's.
    fn trade_bids(&mut self, key: &Key, acquire: &Acquire) {
        if let Some((locker, StoredBid { token, ttl, record, .. })) =
            self.queues.take_first_bid(key)
        {
            self.ensure_fences();
            self.values.insert(key.clone(), Value::plain(record, self.now + ttl));
            let signal = Signal::BidWon { key: key.clone(), token, fence: self.fence };
            self.messages.push(Wake { locker, signal });
        }
        let Acquire { priority, token, ttl, .. } = *acquire;
        let record = self.record(acquire);
        self.queues.place_bid(key, StoredBid { priority, token, ttl, record });
    }

    fn take_any(&mut self, keys: &[Key], acquire: &Acquire, own: &str, count: usize) -> Verdict {
        let mut room = count.saturating_sub(keys.iter().filter(|key| self.owns(key, own)).count());
        let mut picked = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            let is_new = room > 0 && self.admits(key, RequestedMode::Exclusive, acquire);
            if is_new || self.owns(key, own) {
                self.grant(&keys[index..=index], acquire);
                picked.push(index);
                room -= usize::from(is_new);
            }
        }
        Verdict::Picked(picked)
    }

    /// The rule for granting: the key has room for the mode, and no other locker is ahead in its
    /// queue.
    fn admits(&mut self, key: &Key, wanted: RequestedMode, acquire: &Acquire) -> bool {
        wanted.is_compatible(self.usage(key, wanted))
            && !self.queues.has_someone_ahead(key, Some(acquire.priority))
    }

    fn ensure_fences(&mut self) {
        if self.fence == 0 {
            self.fence = (*self.counter + 1).max(self.now.as_micros() as u64);
            self.lowest_fence = match std::mem::replace(self.counter, self.fence) {
                0 => self.fence,
                latest => (latest + 1).max(self.fence.saturating_sub(FENCES_PER_GRANT - 1)),
            };
        }
    }

    fn record(&self, Acquire { token, label, .. }: &Acquire) -> Arc<[u8]> {
        record::exclusive(self.locker, *token, self.now.as_millis() as u64, label)
            .into_bytes()
            .into()
    }

    fn grant(&mut self, keys: &[Key], acquire: &Acquire) -> Verdict {
        if acquire.take.takes_a_fence() {
            self.ensure_fences();
        }
        let (now_ms, expires) = (self.now.as_millis() as u64, self.now + acquire.ttl);
        let record = self.record(acquire);
        for key in keys {
            match acquire.take.share(key) {
                None => {
                    self.values.insert(key.clone(), Value::plain(record.clone(), expires));
                    self.touched.insert(key.clone(), Touch::Decided);
                }
                Some(Share { is_join: true, extends: false, .. }) => {}
                Some(Share { wanted, token, .. }) => {
                    let (owner, mode) = (self.locker.owner(*token), wanted.mode());
                    let value =
                        self.values.entry(key.clone()).or_insert_with(|| Value::no_shares(mode));
                    let (details, expires) = match *wanted {
                        RequestedMode::Rate(_, window) => (
                            record::rate_details(self.locker, window, &acquire.label),
                            self.now + window,
                        ),
                        _ if value.has(&owner, self.now) => {
                            value.extend(&owner, expires, self.now);
                            continue;
                        }
                        _ => (record::share_details(self.locker, now_ms, &acquire.label), expires),
                    };
                    let share = StoredShare { weight: wanted.weight(), details, expires };
                    value.add_share(mode, &owner, share, self.now);
                    self.granted_rates.extend(wanted.is_rate().then(|| key.clone()));
                }
            }
        }
        Verdict::Done
    }
}

/// Chooses which of the busy keys a batch should wait for. `lock.lua` explains the choice.
fn choose_refusal(refusals: &[usize], key_count: usize) -> Option<usize> {
    let (first, last) = (*refusals.first()?, *refusals.last()?);
    Some(match refusals.len() {
        count if count <= 8 || first == 0 => first,
        _ if last == key_count - 1 => last,
        count => refusals[(count - 1) / 2],
    })
}
