//! Carries calls, replies and wake-ups, and with faults on, loses, delays and repeats them.

use std::time::Duration;

use super::servers::Server;
use super::{MS, Run, SERVER_EPOCH, Sabotage, Step, World};
use crate::protocol::{Call, Error, ErrorKind, Fault, Reply, Route, Signal, StoreId};
use crate::stores::RecoveryNews;
use crate::transport::SentCall;

impl World {
    fn strikes(&mut self, one_in: u32) -> bool {
        self.run == Run::Faults && self.rng.u32(..one_in) == 0
    }

    fn latency(&mut self) -> Duration {
        if self.strikes(60) { 1500 * MS } else { MS }
    }

    fn is_cut_off(&self, node: usize, member: StoreId) -> bool {
        self.now < self.server_for(node, member).cut_off_until[node]
    }

    fn fail(&mut self, node: usize, sent: SentCall, fault: Fault) {
        if matches!(fault, Fault::Unanswered(_)) {
            let signal = Step::Signal(node, sent.store(), Signal::MayHaveForgotten(None));
            self.plan_within(100 * MS, signal);
        }
        let is_prompt = matches!(fault, Fault::CrossSlot) || self.run == Run::Restarts;
        let span = if is_prompt { MS } else { 100 * MS };
        self.plan_within(span, Step::Reply(node, sent, Err(fault)));
    }

    pub(super) fn send(&mut self, node: usize, sent: SentCall) {
        let error = || Error::from(ErrorKind::Unavailable);
        if self.is_cut_off(node, sent.store()) {
            return self.fail(node, sent, Fault::Unreachable(error()));
        }
        if self.slots > 1 && sent.route().slot.is_none() {
            return self.fail(node, sent, Fault::CrossSlot);
        }
        let Some(handover) = self.handover(node, sent.store()) else {
            return self.fail(node, sent, Fault::NotRun(error()));
        };
        let incarnation = self.server_for(node, sent.store()).incarnation;
        if self.strikes(15) {
            let span = [10 * MS, 300 * MS, 3000 * MS][self.rng.usize(..3)];
            self.plan_within(
                span,
                Step::ServeCopy(
                    node,
                    sent.call().clone(),
                    (sent.store(), sent.route()),
                    incarnation,
                ),
            );
        }
        if self.strikes(15) {
            let faults = [
                Fault::NotRun(error()),
                Fault::Unanswered(error()),
                Fault::Rejected(ErrorKind::Rejected.into()),
                Fault::Migrating,
            ];
            let fault = faults[self.rng.usize(..4)].clone();
            return self.fail(node, sent, fault);
        }
        let latency = self.latency();
        let delay = handover + latency.mul_f64(self.rng.f64());
        self.plan_at(delay, Step::Serve(node, sent, incarnation));
    }

    /// A call goes by a connection to one `incarnation` of its server.
    pub(super) fn serve(&mut self, node: usize, sent: SentCall, incarnation: u64) {
        let (route, unanswered) = (sent.route(), Fault::Unanswered(ErrorKind::Unavailable.into()));
        let (member, server) = (sent.store(), self.server_for(node, sent.store()));
        if server.incarnation != incarnation || self.is_cut_off(node, member) {
            return self.fail(node, sent, unanswered);
        }
        if self.now < server.frozen_until {
            return self
                .plan_at(server.frozen_until - self.now, Step::Serve(node, sent, incarnation));
        }
        let address = server.address;
        let mut reply = self.run_call(node, sent.call(), (member, incarnation), route).unwrap();
        reply.incarnation.take_if(|_| self.sabotage == Some(Sabotage::NoRestartRule));
        if let Err(error) = self.require_endorsement(node, address, sent.call()) {
            reply.confirmation = Err(error);
        }
        reply.clock =
            reply.clock.map(|clock| clock + self.skew_of(sent.server()).as_micros() as u64);
        if self.strikes(20) {
            return self.fail(node, sent, unanswered);
        }
        if self.strikes(40) && !self.quorum.has_several() {
            reply.confirmation = Err(Error::unreplicated());
        }
        let latency = self.latency();
        self.plan_within(latency, Step::Reply(node, sent, Ok(reply)));
    }

    /// Runs a call on that incarnation, unless it is gone, and sends the wake-ups that it causes.
    pub(super) fn run_call(
        &mut self,
        node: usize,
        call: &Call,
        (member, incarnation): (StoreId, u64),
        route: Route,
    ) -> Option<Reply> {
        let mut call = call.clone();
        if let (Call::Renew(ops), Some(Sabotage::NoWriteBack)) = (&mut call, self.sabotage) {
            ops.iter_mut().for_each(|op| op.action.fence = 0);
        }
        let deposed = self.aftermath.deposed.iter_mut().map(|(server, ..)| server);
        let Server { store, facts, sessions, skew, .. } = deposed
            .chain([&mut self.servers[member.index()]])
            .find(|it| it.incarnation == incarnation)?;
        let clocks = (SERVER_EPOCH + (self.now - self.started) + *skew, self.now);
        let (locker, mut news) = (&self.identities[node], RecoveryNews::default());
        let (reply, wakes) =
            sessions[node].serve((store, *facts), locker, (&call, route), clocks, &mut news);
        if news.restored_keys > 0 {
            self.requests.count("a restore");
        }
        self.requests.note_spending(node, &call, &reply.verdicts, self.now);
        self.note_deletions(&call, &reply.verdicts);
        for wake in wakes {
            let target =
                self.identities.iter().position(|identity| identity.id == wake.locker).unwrap();
            if matches!(wake.signal, Signal::BidWon { .. }) {
                self.requests.count("a won bid");
            }
            if matches!(wake.signal, Signal::Probed(..)) {
                self.requests.count("a probe");
            }
            let copies = if self.strikes(5) { self.rng.usize(..3) } else { 1 };
            for _ in 0..copies * usize::from(!self.is_cut_off(target, member)) {
                let latency = self.latency();
                self.plan_within(latency, Step::Signal(target, member, wake.signal.clone()));
            }
        }
        Some(reply)
    }
}
