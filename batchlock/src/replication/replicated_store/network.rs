//! The side that faces the network: it gives out calls, and takes the members' replies and signals.

use std::time::Instant;

use super::ReplicatedStore;
use crate::protocol::{Action, Fault, Reply, Result, Signal, StoreId};
use crate::replication::answer::Answer;
use crate::replication::notice::{Notice, note_leases, note_observations};
use crate::replication::refusal::Origin;
use crate::transport::{PendingId, SentCall, posted_row};

impl<P> ReplicatedStore<P> {
    /// The calls to send now. Each must come back through [`handle_reply`](Self::handle_reply).
    pub(crate) fn poll_calls(&mut self, now: Instant) -> Vec<SentCall> {
        self.dispatch.poll_calls(now)
    }

    pub(crate) fn handle_reply(
        &mut self,
        mut sent: SentCall,
        reply: Result<Reply, Fault>,
        now: Instant,
    ) {
        // A call that was sent before the map of slots arrived may have gone to any primary.
        let is_routed = sent.route().slot.is_some() == self.dispatch.slots().is_split();
        if let Some(clock) = reply.as_ref().ok().and_then(|it| it.clock).filter(|_| is_routed) {
            self.clock.correct((sent.store(), sent.server()), clock, sent.sent_at(), now);
        }
        if self.dispatch.finish_direct(&mut sent, reply.as_ref().ok(), now) {
            return;
        }
        let reply = match reply {
            Ok(reply) => reply,
            Err(fault) => {
                if matches!(fault, Fault::Unanswered(_)) {
                    self.rows.note_unanswered(sent.call(), now);
                }
                return self.dispatch.handle_fault(sent, &fault, now);
            }
        };
        for (pending, answer) in self.dispatch.handle_reply(sent, reply, now) {
            self.handle_answer(pending, answer, now);
        }
    }

    pub(crate) fn handle_signal(&mut self, member: StoreId, signal: Signal, now: Instant) {
        let (slots, origin) = (self.dispatch.slots(), Origin(member.into()));
        match signal {
            Signal::Wake(key, priority) => {
                match self.dispatch.has_row_change(&key) {
                    true => self.rows.note_stale_wake(&key, priority, now),
                    false => self.rows.note_wake(&key, priority),
                }
                self.notices.push_back(Notice::WakeUp(key, origin));
            }
            Signal::BidWon { key, token, fence } => {
                self.notices.push_back(Notice::BidWon { key, token, fence });
            }
            Signal::Probed(probe, wants) => self.notices.push_back(Notice::Probed(probe, wants)),
            Signal::Listening(server, is_listening) => {
                let members = self.listening.entry(server).or_default();
                // Wake-ups may have been missed just before a subscription begins or ends.
                if members.has(member) != is_listening {
                    *members = if is_listening { *members | origin.0 } else { *members - origin.0 };
                    self.notices
                        .push_back(Notice::WakeUpAll(slots.partition(Some(server)), origin));
                }
            }
            Signal::MayHaveForgotten(server) => {
                let partition = slots.partition(server);
                self.rows.note_disconnected(&partition, now);
                self.notices.push_back(Notice::MayHaveForgotten(partition));
            }
            Signal::Owners(owners) => {
                self.clock
                    .retain_servers(|server| owners.get(usize::from(server.0)) == Some(&server));
                self.dispatch.set_owners(owners, now);
            }
            Signal::Clock { server, micros, round_trip } => {
                let sent = now.checked_sub(round_trip).unwrap_or(now);
                self.clock.correct((member, server), micros, sent, now);
            }
        }
    }

    fn handle_answer(&mut self, pending: PendingId, answer: Answer, now: Instant) {
        let posted = posted_row(&answer.op, &answer.verdict).map(|(key, it)| (key.clone(), it));
        let is_row = matches!(answer.op.action, Action::SetRow(_));
        if is_row && self.dispatch.has_row_change(&answer.op.keys[0]) {
            // Noting this would undo the later change here, and it would be sent again.
        } else if !self.dispatch.is_outrun(pending) {
            self.rows.note(&answer.op, &answer.verdict, self.dispatch.slots(), now);
        } else if let Some((key, priority)) = &posted {
            // The other members have moved on, so this member's row may now differ from theirs.
            self.rows.note_wake(key, *priority);
        }
        note_observations(&answer, &mut self.notices);
        note_leases(&answer, self.dispatch.quorum(), &self.identity, &mut self.notices);
        self.dispatch.record(pending, answer, now);
        if let Some((key, _)) = posted.filter(|_| self.dispatch.is_pending(pending)) {
            self.rows.pin_row(key, pending);
        }
    }
}
