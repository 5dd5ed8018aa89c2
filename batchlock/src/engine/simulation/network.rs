//! Carries calls, replies and wake-ups, and with faults on, loses, delays and repeats them.

use std::time::Duration;

use super::{MS, Step, World};
use crate::engine::{Flight, Input};
use crate::store::{Call, Event, Fault};
use crate::{Error, ErrorKind};

impl World {
    fn strikes(&mut self, one_in: u32) -> bool {
        self.has_faults && self.rng.u32(..one_in) == 0
    }

    fn latency(&mut self) -> Duration {
        if self.strikes(60) { 1500 * MS } else { MS }
    }

    fn fail(&mut self, node: usize, flight: Flight, fault: Fault) {
        if matches!(fault, Fault::Unanswered(_)) {
            self.plan_within(100 * MS, Step::Deliver(node, Input::Event(Event::Disconnected)));
        }
        let span = if matches!(fault, Fault::CrossSlot) { MS } else { 100 * MS };
        self.plan_within(span, Step::Deliver(node, Input::Landed(flight, Err(fault))));
    }

    pub(super) fn send(&mut self, node: usize, flight: Flight) {
        let (call, error) = (flight.call.clone(), || Error::from(ErrorKind::Unavailable));
        if self.slots > 1 && call.slot.is_none() {
            return self.fail(node, flight, Fault::CrossSlot);
        }
        if self.strikes(15) {
            let span = [10 * MS, 300 * MS, 3000 * MS][self.rng.usize(..3)];
            self.plan_within(span, Step::Serve { node, call: call.clone(), flight: None });
        }
        if self.strikes(15) {
            let faults = [
                Fault::NotRun(error()),
                Fault::Unanswered(error()),
                Fault::Rejected(error()),
                Fault::Migrating,
            ];
            let fault = faults[self.rng.usize(..4)].clone();
            return self.fail(node, flight, fault);
        }
        let latency = self.latency();
        self.plan_within(latency, Step::Serve { node, call, flight: Some(flight) });
    }

    pub(super) fn serve(&mut self, node: usize, call: &Call, flight: Option<Flight>) {
        let now = self.server_time();
        let (mut response, wakes) = self.store.run(&self.identities[node], call, now);
        for wake in wakes {
            let target =
                self.identities.iter().position(|identity| identity.id == wake.locker).unwrap();
            let copies = if self.strikes(5) { self.rng.usize(..3) } else { 1 };
            for _ in 0..copies {
                let (latency, wake) = (self.latency(), Event::Wake(wake.key.clone(), wake.rank));
                self.plan_within(latency, Step::Deliver(target, Input::Event(wake)));
            }
        }
        let Some(flight) = flight else { return };
        if self.strikes(20) {
            return self.fail(node, flight, Fault::Unanswered(ErrorKind::Unavailable.into()));
        }
        response.replicated = !self.strikes(40);
        let latency = self.latency();
        self.plan_within(latency, Step::Deliver(node, Input::Landed(flight, Ok(response))));
    }
}
