//! Sends [direct calls](crate::replication::direct) past the pending operations, and adopts them.

use std::time::Instant;

use super::Dispatch;
use crate::protocol::{Action, Call, Key, Op, Reply, StoreId, Verdict};
use crate::replication::direct::{DirectAnswer, DirectOp};
use crate::replication::pending::{Pending, ResendPolicy};
use crate::replication::quorum::Members;
use crate::replication::vote::{Rule, Vote};
use crate::transport::{PendingId, SentCall, Tag};

impl<P> Dispatch<P> {
    pub(crate) fn may_send_direct(&self, keys: &[Key]) -> bool {
        self.admission.is_empty() && self.outboxes.iter().all(|outbox| outbox.is_clear_for(keys))
    }

    /// Adds an acquire or a release to a direct call, which must be polled for before anything else
    /// happens.
    pub(crate) fn send_direct(
        &mut self,
        purpose: P,
        op: Op,
        policy: ResendPolicy,
        now: Instant,
    ) -> PendingId {
        self.issued += 1;
        let (id, keys) = (PendingId(self.issued), op.keys.clone());
        let rule = match op.action {
            Action::Acquire(_) => Rule::Grant { voters: Members::ALL },
            _ => Rule::Majority,
        };
        self.outboxes.of(StoreId(0)).note_direct(keys.len(), now);
        self.direct.add(op, DirectOp { id, purpose, keys, policy, rule }, now);
        id
    }

    /// Adopts the direct call that has the operation `id`, unless it has been adopted or answered.
    pub(crate) fn adopt(&mut self, id: PendingId, now: Instant) {
        let outbox = self.outboxes.of(StoreId(0));
        let tag = |op: &DirectOp<P>| Tag {
            persists_until: op.policy.persists_until(),
            ..outbox.adopt(op.id, &op.keys)
        };
        for DirectOp { id, purpose, keys, policy, rule } in self.direct.adopt(id, tag) {
            let mut pending = Pending::new(purpose, policy, Vote::new(self.quorum(), rule));
            pending.vote.ask(StoreId(0), keys.len());
            pending.vote.note_sent(StoreId(0));
            pending.keys.push(keys);
            self.insert(id, pending, now);
        }
    }

    /// Takes back a call if it is direct and has simply succeeded, and returns whether it did. Any other
    /// call is then an ordinary one.
    pub(crate) fn finish_direct(
        &mut self,
        sent: &mut SentCall,
        reply: Option<&Reply>,
        now: Instant,
    ) -> bool {
        let Some(first) = sent.direct() else { return false };
        let reply = reply.filter(|reply| is_simple_success(sent, reply, now));
        let Some((reply, ops)) = reply.and_then(|it| Some((it, self.direct.finish(first)?))) else {
            self.adopt(first, now);
            sent.set_tags(self.direct.take_tags(first));
            return false;
        };
        self.outboxes.of(StoreId(0)).note_reply(sent, reply, now);
        let answer = DirectAnswer::new(sent.sent_at(), reply);
        self.direct_results.extend(ops.into_iter().map(|op| (op.purpose, answer)));
        true
    }

    pub(crate) fn poll_direct_result(&mut self) -> Option<(P, DirectAnswer)> {
        self.direct_results.pop_front()
    }
}

/// Whether every operation is done and confirmed, long before any new lease must be renewed.
fn is_simple_success(sent: &SentCall, reply: &Reply, now: Instant) -> bool {
    let Call::Lock { acquires, .. } = sent.call() else { return false };
    let shortest = acquires.iter().map(|op| op.action.ttl).min();
    reply.confirmation.is_ok()
        && reply.verdicts.iter().all(Verdict::is_done)
        && shortest.is_none_or(|ttl| now < sent.sent_at() + ttl / 4)
}
