//! A granted request, and how it is lost.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outbox::Outcome;
use super::renewal::{Renewal, safe_until};
use super::timers::earliest;
use super::{Ask, Engine, Grant, Id, Notice, Terms, lend};
use crate::api::events;
use crate::api::stats::SharedStats;
use crate::input::keys::{Key, Keys};
use crate::input::limits::MAX_SPAN;
use crate::store::{Action, Occupant, Reply, Token};
use crate::{Error, Holder};

pub(super) const TAKEN_AWAY: &str = "expired, or was deleted or evicted, while it was held";

/// It outlives its request for as long as a borrower uses a key that bears its token.
pub(super) struct Hold {
    pub(super) grant: Arc<Grant>,
    pub(super) terms: Terms,
    pub(super) lease: Lease,
    pub(super) renewal: Renewal,
    /// When `max_hold` is up.
    pub(super) cutoff: Option<Instant>,
    pub(super) loss: Option<Error>,
    /// Every hold whose loss is also this one's, and the reverse.
    pub(super) lenders: Vec<Id>,
    pub(super) borrowers: BTreeSet<Id>,
    pub(super) ended: bool,
    pub(super) timer: Option<Instant>,
}

/// The keys that bear one token in the store.
pub(super) struct Lease {
    pub(super) token: Token,
    pub(super) keys: Keys,
    /// They are known to last for `ttl` from `sent`.
    pub(super) sent: Instant,
    pub(super) ttl: Duration,
    pub(super) acquired_ms: u64,
}

impl Hold {
    /// When it is lost unless renewed, leaving its lenders aside.
    pub(super) fn limit(&self) -> Option<Instant> {
        let Lease { keys, sent, ttl, .. } = &self.lease;
        earliest([self.cutoff, (!keys.is_empty()).then(|| safe_until(*sent, *ttl))])
    }
}

impl Engine {
    pub(super) fn begin_hold(&mut self, ask: Ask, lease: Lease, granted: &[Outcome]) {
        let id = ask.id;
        let mut fences = fences(&ask.keys, granted);
        let lenders = if lease.keys.len() < ask.keys.len() {
            self.borrow(&ask, &mut fences)
        } else {
            Vec::new()
        };
        let mut inherited_loss = None;
        for lender in &lenders {
            if let Some(lender) = self.holds.get_mut(lender) {
                lender.borrowers.insert(id);
                inherited_loss = inherited_loss.or(lender.loss.clone());
            }
        }
        let grant = Arc::new(Grant::new(ask.keys, fences, None));
        let hold = Hold {
            grant: grant.clone(),
            cutoff: ask.terms.max_hold.map(|max_hold| self.now + max_hold.min(MAX_SPAN)),
            terms: ask.terms,
            lease,
            renewal: Renewal::default(),
            loss: None,
            lenders,
            borrowers: BTreeSet::new(),
            ended: false,
            timer: None,
        };
        self.holds.insert(id, Box::new(hold));
        self.schedule_renewal(id);
        self.publish_deadlines(id);
        if let Some(error) = inherited_loss {
            self.lose(id, &error);
        }
        let _ = ask.notices.unbounded_send(Notice::Done(Ok(grant)));
    }

    /// Tells the holder and its borrowers how long they are safe.
    pub(super) fn publish_deadlines(&self, id: Id) {
        let Some(hold) = self.holds.get(&id) else { return };
        for hold in hold.borrowers.iter().filter_map(|id| self.holds.get(id)).chain([hold]) {
            let lenders = hold.lenders.iter().filter_map(|id| self.holds.get(id));
            hold.grant.extend(earliest(lenders.chain([hold]).map(|hold| hold.limit())));
        }
    }

    pub(super) fn lose(&mut self, id: Id, error: &Error) {
        let Some(hold) = self.holds.get(&id) else { return };
        for id in [id].into_iter().chain(hold.borrowers.clone()) {
            let Some(hold) = self.holds.get_mut(&id).filter(|hold| hold.loss.is_none()) else {
                continue;
            };
            hold.loss = Some(error.clone());
            if !hold.ended {
                report_loss(&self.settings.stats, &hold.terms.label, error);
            }
            hold.grant.lose(error.clone());
            hold.grant.keys.iter().for_each(|key| self.table.touch(key));
        }
    }

    /// A key forced free by this locker need not wait for a renewal to find that out.
    pub(super) fn note_eviction(&mut self, Outcome { op, answer }: &Outcome) {
        let (Action::Evict(Some(value)), Reply::Done) = (&op.action, &answer.reply) else { return };
        let key = &op.keys[0];
        if let Some((id, hold)) = self.owner(key)
            && value.starts_with(self.settings.identity.stamp(hold.lease.token).as_bytes())
        {
            self.lose(id, &Error::lost(key, "was freed by force_release"));
        }
    }

    fn owner(&self, key: &Key) -> Option<(Id, &Hold)> {
        let id = lend::user(self.table.get(key)?, &self.holds)?.owner;
        Some((id, self.holds.get(&id)?))
    }

    /// Who holds `key`, as far as this locker knows.
    pub(super) fn holder(&self, key: &Key) -> Option<Holder> {
        let Some((_, Hold { lease, terms, .. })) = self.owner(key) else {
            return self.table.get(key)?.line.as_ref()?.refusal.as_ref()?.holder.clone();
        };
        let value =
            Some(self.settings.identity.record(lease.token, lease.acquired_ms, &terms.label));
        Some(Holder::new(
            key.clone(),
            &Occupant { value, ttl: Some(lease.sent + lease.ttl - self.now) },
        ))
    }
}

pub(super) fn report_loss(stats: &SharedStats, label: &str, error: &Error) {
    stats.lock().lost += 1;
    events::lost(label, error);
}

fn fences(keys: &Keys, granted: &[Outcome]) -> Box<[u64]> {
    let mut fences = vec![0; keys.len()];
    for Outcome { op, answer } in granted {
        if op.keys.len() == keys.len() {
            fences.fill(answer.fence);
        } else {
            let positions = op.keys.iter().filter_map(|key| keys.binary_search(key).ok());
            positions.for_each(|position| fences[position] = answer.fence);
        }
    }
    fences.into()
}
