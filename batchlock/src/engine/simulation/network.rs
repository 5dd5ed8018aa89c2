//! Carries calls, replies and wake-ups, and with faults on, loses, delays and repeats them.

use std::time::Duration;

use super::{MS, Run, Sabotage, Step, World};
use crate::protocol::{Call, Error, ErrorKind, Fault, Reply, Route, Signal, StoreId};
use crate::transport::SentCall;

impl World {
    fn strikes(&mut self, one_in: u32) -> bool {
        self.run == Run::Faults && self.rng.u32(..one_in) == 0
    }

    fn latency(&mut self) -> Duration {
        if self.strikes(60) { 1500 * MS } else { MS }
    }

    fn is_cut_off(&self, node: usize, member: StoreId) -> bool {
        self.now < self.servers[member.index()].cut_off_until[node]
    }

    fn fail(&mut self, node: usize, sent: SentCall, fault: Fault) {
        if matches!(fault, Fault::Unanswered(_)) {
            let signal = Step::Signal(node, sent.store(), Signal::Disconnected(None));
            self.plan_within(100 * MS, signal);
        }
        let span = if matches!(fault, Fault::CrossSlot) { MS } else { 100 * MS };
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
        let incarnation = self.servers[sent.store().index()].incarnation;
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
        self.plan_within(latency, Step::Serve(node, sent, incarnation));
    }

    /// A call goes by a connection to one `incarnation` of its server.
    pub(super) fn serve(&mut self, node: usize, sent: SentCall, incarnation: u64) {
        let (route, unanswered) = (sent.route(), Fault::Unanswered(ErrorKind::Unavailable.into()));
        let (member, server) = (sent.store(), &self.servers[sent.store().index()]);
        if server.incarnation != incarnation || self.is_cut_off(node, member) {
            return self.fail(node, sent, unanswered);
        }
        if self.now < server.frozen_until {
            return self
                .plan_at(server.frozen_until - self.now, Step::Serve(node, sent, incarnation));
        }
        let is_asked = self.quorum.has_several() && self.sabotage != Some(Sabotage::NoRestartRule);
        let incarnation = is_asked.then(|| server.incarnation(sent.sent_at()));
        let mut reply = Reply { incarnation, ..self.run_call(node, sent.call(), member, route) };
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

    /// Runs a call in the store, and sends the wake-ups that it causes.
    pub(super) fn run_call(
        &mut self,
        node: usize,
        call: &Call,
        member: StoreId,
        route: Route,
    ) -> Reply {
        let (now, mut call) = (self.server_time(member), call.clone());
        if let (Call::Renew(ops), Some(Sabotage::NoWriteBack)) = (&mut call, self.sabotage) {
            ops.iter_mut().for_each(|op| op.action.fence = 0);
        }
        let store = &mut self.servers[member.index()].store;
        let (reply, wakes) = store.run(&self.identities[node], &call, route, now);
        self.note_evictions(&call, &reply.verdicts);
        for wake in wakes {
            let target =
                self.identities.iter().position(|identity| identity.id == wake.locker).unwrap();
            let copies = if self.strikes(5) { self.rng.usize(..3) } else { 1 };
            for _ in 0..copies * usize::from(!self.is_cut_off(target, member)) {
                let (latency, wake) =
                    (self.latency(), Signal::Wake(wake.key.clone(), wake.priority));
                self.plan_within(latency, Step::Signal(target, member, wake));
            }
        }
        reply
    }
}
