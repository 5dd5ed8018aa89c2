//! The *fast path* is for a plain request whose keys nothing else in this locker is using, which most
//! requests are. Such a request gets one small record here, and no place in the other components.
//!
//! It decides nothing. The store grants the keys, and as soon as anything but that grant or its release
//! concerns the request, it is *promoted*: it moves into the other components, as if it had always been
//! there. PostgreSQL's lock manager does the same for its weak locks.
//!
//! **Invariant.** A key is in at most one record, and then has no claim in the lock table. No record is
//! left here by the time that its lease must be renewed.

use std::time::Instant;

use foldhash::HashMap;

use super::priority::QueueOrder;
use super::request::LockRequest;
use crate::protocol::{Key, RequestId, Token};
use crate::replication::{DirectAnswer, DirectId};

/// All the holds here may be promoted in one turn, so their number and size are limited.
const MOST_RECORDS: usize = 512;
const MOST_KEYS: usize = 8192;

#[derive(Default)]
pub(super) struct FastPath {
    records: HashMap<RequestId, Box<FastRecord>>,
    by_key: HashMap<Key, RequestId>,
    /// The requests that have had something to send since the last poll. Some may have been promoted.
    unsent: Vec<RequestId>,
    /// When the holds here must be promoted, so that each is renewed in time.
    sweep_at: Option<Instant>,
    /// The stages in which requests have been promoted.
    #[cfg(test)]
    pub(super) promotions: std::collections::BTreeSet<&'static str>,
}

pub(super) struct FastRecord {
    pub(super) request: LockRequest,
    pub(super) order: QueueOrder,
    pub(super) token: Token,
    pub(super) started: Instant,
    pub(super) stage: FastStage,
}

#[derive(Clone, Copy)]
pub(super) enum FastStage {
    ToAcquire,
    /// Its acquire was sent at this time.
    Acquiring(DirectId, Instant),
    Held(DirectAnswer),
    ToRelease(DirectAnswer),
    Releasing(DirectId),
}

impl FastPath {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn has_room_for(&self, key_count: usize) -> bool {
        self.records.len() < MOST_RECORDS && self.by_key.len() + key_count <= MOST_KEYS
    }

    pub(super) fn user_of(&self, key: &Key) -> Option<RequestId> {
        self.by_key.get(key).copied()
    }

    /// Adds a request that is to acquire its keys, none of which may be in use here.
    pub(super) fn add(&mut self, record: FastRecord) {
        let id = record.order.id;
        self.by_key.extend(record.request.keys.iter().map(|key| (key.clone(), id)));
        self.records.insert(id, record.into());
        self.unsent.push(id);
    }

    pub(super) fn get(&mut self, id: RequestId) -> Option<&mut FastRecord> {
        self.records.get_mut(&id).map(Box::as_mut)
    }

    pub(super) fn remove(&mut self, id: RequestId) -> Option<Box<FastRecord>> {
        let record = self.records.remove(&id)?;
        record.request.keys.iter().for_each(|key| _ = self.by_key.remove(key));
        self.sweep_at.take_if(|_| self.records.is_empty());
        Some(record)
    }

    /// Records a grant, and returns the request. A lease's first renewal is never due within a quarter
    /// of its TTL.
    pub(super) fn hold(&mut self, id: RequestId, answer: DirectAnswer) -> &mut LockRequest {
        let record = self.records.get_mut(&id).expect("a promoted request has no direct answer");
        record.stage = FastStage::Held(answer);
        let due = answer.sent + record.request.ttl() / 4;
        self.sweep_at = Some(self.sweep_at.map_or(due, |at| at.min(due)));
        &mut record.request
    }

    /// Begins the release of a hold. Returns false if `id` is not a hold here.
    pub(super) fn release(&mut self, id: RequestId) -> bool {
        let Some(record) = self.records.get_mut(&id) else { return false };
        let FastStage::Held(answer) = record.stage else { return false };
        record.stage = FastStage::ToRelease(answer);
        self.unsent.push(id);
        true
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn take_unsent(&mut self) -> Vec<RequestId> {
        let room = Vec::with_capacity(self.unsent.len());
        std::mem::replace(&mut self.unsent, room)
    }

    /// Every request here, oldest first.
    pub(super) fn all(&self) -> Vec<RequestId> {
        self.oldest_first(|_| true)
    }

    /// The holds, if it is time to promote them.
    pub(super) fn pop_overdue(&mut self, now: Instant) -> Option<Vec<RequestId>> {
        self.sweep_at.take_if(|at| *at <= now)?;
        Some(self.oldest_first(|stage| matches!(stage, FastStage::Held(_))))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.sweep_at
    }

    fn oldest_first(&self, is_wanted: fn(FastStage) -> bool) -> Vec<RequestId> {
        let wanted = self.records.iter().filter(|(_, record)| is_wanted(record.stage));
        let mut ids = Vec::from_iter(wanted.map(|(id, _)| *id));
        ids.sort_unstable();
        ids
    }
}

#[cfg(test)]
impl FastPath {
    pub(super) fn note_promotion(&mut self, stage: FastStage) {
        self.promotions.insert(match stage {
            FastStage::ToAcquire => "a promotion before the acquire",
            FastStage::Acquiring(..) => "a promotion during the acquire",
            FastStage::Held(_) => "a promotion of a hold",
            FastStage::ToRelease(_) => "a promotion before the release",
            FastStage::Releasing(_) => "a promotion during the release",
        });
    }

    pub(super) fn check(&self, is_claimed: impl Fn(&Key) -> bool) {
        let keys =
            self.records.iter().flat_map(|(id, it)| it.request.keys.iter().map(|key| (key, *id)));
        assert_eq!(keys.clone().count(), self.by_key.len(), "a key is in two records, or in none");
        assert!(keys.into_iter().all(|(key, id)| self.by_key[key] == id && !is_claimed(key)));
        for (id, record) in &self.records {
            match record.stage {
                FastStage::ToAcquire | FastStage::ToRelease(_) => assert!(self.unsent.contains(id)),
                FastStage::Held(answer) => {
                    let due = answer.sent + record.request.ttl() / 4;
                    assert!(self.sweep_at.is_some_and(|at| at <= due), "it would not be renewed");
                }
                FastStage::Acquiring(..) | FastStage::Releasing(_) => {}
            }
        }
    }
}
