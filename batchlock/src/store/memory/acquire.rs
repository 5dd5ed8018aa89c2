//! The model of the acquires in `lock.lua`.

use std::sync::Arc;

use super::Step;
use super::value::{Row, Value};
use crate::input::keys::Key;
use crate::store::{Acquire, Share, Take, Verdict, Way};

/// So that after a failover, the new server's clock need only be 1 ms past the last fence.
const FENCES_PER_GRANT: u64 = 1000;

impl Step<'_> {
    pub(super) fn acquire(&mut self, keys: &[Key], acquire: &Acquire) -> Verdict {
        let own = self.who.owner(acquire.token);
        match &acquire.take {
            Take::All(_) => self.take_all(keys, acquire, &own),
            Take::Any(count) => self.take_any(keys, acquire, &own, *count),
            Take::From(old) => {
                match keys.iter().position(|key| !self.owns(key, old) && !self.owns(key, &own)) {
                    Some(index) => Verdict::Missing(vec![index]),
                    None => self.grant(keys, acquire),
                }
            }
        }
    }

    fn take_all(&mut self, keys: &[Key], acquire: &Acquire, own: &str) -> Verdict {
        let (mut refusals, mut owns_some) = (Vec::new(), false);
        for (index, key) in keys.iter().enumerate() {
            let (way, is_own, is_join) = match acquire.take.share(key) {
                Some(it) => (it.way, self.owns(key, &self.who.owner(it.token)), it.is_join),
                None => (Way::Exclusive, self.owns(key, own), false),
            };
            match (is_own, is_join) {
                (false, true) => return Verdict::Missing(vec![index]),
                (true, false) => owns_some = true,
                _ if !self.admits(key, way, acquire) => refusals.push(index),
                _ => {}
            }
        }
        let Some(index) = choose_refusal(&refusals, keys.len()) else {
            return self.grant(keys, acquire);
        };
        let key = &keys[index];
        let is_first = !self.queues.has_someone_ahead(key, Some(acquire.rank));
        if acquire.enqueue {
            self.queues.post(key, acquire.rank, false);
        }
        let (occupant, usage) = (self.one_occupant(key), self.usage(key));
        Verdict::Refused { index, occupant, usage, owns_some, is_first }
    }

    fn take_any(&mut self, keys: &[Key], acquire: &Acquire, own: &str, count: usize) -> Verdict {
        let mut room = count.saturating_sub(keys.iter().filter(|key| self.owns(key, own)).count());
        let mut picked = Vec::new();
        for (index, key) in keys.iter().enumerate() {
            let is_new = room > 0 && self.admits(key, Way::Exclusive, acquire);
            if is_new || self.owns(key, own) {
                self.grant(&keys[index..=index], acquire);
                picked.push(index);
                room -= usize::from(is_new);
            }
        }
        Verdict::Picked(picked)
    }

    /// The one rule for granting.
    fn admits(&mut self, key: &Key, way: Way, acquire: &Acquire) -> bool {
        way.fits(self.usage(key)) && !self.queues.has_someone_ahead(key, Some(acquire.rank))
    }

    fn grant(&mut self, keys: &[Key], acquire: &Acquire) -> Verdict {
        if self.fence == 0 {
            self.fence = (*self.counter + 1).max(self.now.as_micros() as u64);
            self.lowest_fence = match std::mem::replace(self.counter, self.fence) {
                0 => self.fence,
                latest => (latest + 1).max(self.fence.saturating_sub(FENCES_PER_GRANT - 1)),
            };
        }
        let (now_ms, expires) = (self.now.as_millis() as u64, self.now + acquire.ttl);
        let record: Arc<[u8]> = self.who.record(acquire.token, now_ms, &acquire.label).into();
        for key in keys {
            match acquire.take.share(key) {
                None => {
                    drop(self.values.insert(key.clone(), Value::plain(record.clone(), expires)))
                }
                Some(Share { is_join: true, extends: false, .. }) => {}
                Some(Share { way, token, .. }) => {
                    let (owner, mode) = (self.who.owner(*token), way.mode());
                    let value = self.values.entry(key.clone()).or_insert(Value::Rows(mode, vec![]));
                    if value.has(&owner, self.now) {
                        value.extend(&owner, expires);
                    } else {
                        let who = self.who.who_in_a_row(now_ms, &acquire.label);
                        value.add_row(mode, Row { owner, who, expires }, self.now);
                    }
                }
            }
        }
        Verdict::Done
    }
}

/// Which of the keys that refuse a batch it should wait for. `lock.lua` gives the reason.
fn choose_refusal(refusals: &[usize], key_count: usize) -> Option<usize> {
    let (first, last) = (*refusals.first()?, *refusals.last()?);
    Some(match refusals.len() {
        count if count <= 8 || first == 0 => first,
        _ if last == key_count - 1 => last,
        count => refusals[(count - 1) / 2],
    })
}
