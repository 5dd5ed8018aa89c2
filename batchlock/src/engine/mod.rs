//! Joins the lock manager to the layers below it, as one state machine with no I/O and no clock.
//!
//! Whoever runs the engine gives it the time, requests, replies and signals. It takes back the
//! calls to send, the outputs for callers, and the time of the next deadline. The driver does that
//! for real, and the simulation does it under faults.

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::manager::{Backoff, Manager, ManagerSettings};
use crate::protocol::{Fault, HEARTBEAT_INTERVAL, Identity, Reply, Result, Signal, StoreId};
use crate::replication::{DispatchSettings, Quorum, ReplicatedStore, StoreClock};
use crate::transport::{SentCall, WINDOW};

pub(crate) struct Settings {
    pub(crate) identity: Arc<Identity>,
    pub(crate) dispatch: DispatchSettings,
    pub(crate) manager: ManagerSettings,
    pub(crate) heartbeat_interval: Duration,
    /// A first estimate of the store's time since 1970.
    pub(crate) store_time: Duration,
}

pub(crate) struct Engine {
    /// Callers' inputs and the time go straight to the manager.
    pub(crate) manager: Manager,
}

impl Settings {
    /// The settings for real use, with no prefix. The simulation shrinks them, to reach rare paths.
    pub(crate) fn new(
        identity: Arc<Identity>,
        quorum: Quorum,
        response_timeout: Duration,
        store_time: Duration,
    ) -> Self {
        Self {
            identity,
            dispatch: DispatchSettings {
                quorum,
                prefix: String::new(),
                window: WINDOW,
                response_timeout,
            },
            manager: ManagerSettings {
                least_stay: HEARTBEAT_INTERVAL,
                backoff: Backoff::default(),
                seed: 0,
            },
            heartbeat_interval: HEARTBEAT_INTERVAL,
            store_time,
        }
    }
}

impl Engine {
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        let Settings { identity, dispatch, manager, heartbeat_interval, store_time } = settings;
        let clock = StoreClock::new(now, store_time);
        let store = ReplicatedStore::new(dispatch, heartbeat_interval, clock, identity);
        Self { manager: Manager::new(store, manager, now) }
    }

    /// Whether [`poll_calls`](Self::poll_calls) may have anything to return.
    pub(crate) fn has_calls(&self) -> bool {
        self.manager.has_work()
    }

    /// The calls to send now. Each must come back through [`handle_reply`](Self::handle_reply).
    pub(crate) fn poll_calls(&mut self) -> Vec<SentCall> {
        self.manager.post_rows();
        self.manager.send_fast_path();
        self.manager.with_store(|store, now| store.poll_calls(now))
    }

    pub(crate) fn handle_reply(&mut self, sent: SentCall, mut reply: Result<Reply, Fault>) {
        let (id, signals) = (
            sent.store(),
            reply.as_mut().map(|reply| std::mem::take(&mut reply.signals)).unwrap_or_default(),
        );
        self.manager.with_store(|store, now| store.handle_reply(sent, reply, now));
        signals.into_iter().for_each(|signal| self.handle_signal(id, signal));
    }

    pub(crate) fn handle_signal(&mut self, id: StoreId, signal: Signal) {
        self.manager.with_store(|store, now| store.handle_signal(id, signal, now));
    }
}
