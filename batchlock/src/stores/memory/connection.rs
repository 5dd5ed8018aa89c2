//! The memory store: the model of Redis, with a clock and with lockers to wake.
//!
//! A locker runs its calls while it holds its engine's mutex. So the store's mutex is taken inside
//! an engine's, and never the other way round. Other lockers get their wake-ups as signals, as they
//! do from Redis.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::model::Memory;
use super::queues::{Lifetimes, Wake};
use super::session::{NAME, RecoveryNews, ServerFacts, Session};
use crate::protocol::{
    Call, Capabilities, Diagnosis, Error, Fault, Identity, Key, Reply, Result, Route, ServerId,
    Signal, SignalSender, Store, since_1970,
};
use crate::stores::recovery::{Generations, Lookout, RecoverySettings};
use crate::stores::settings::StoreSettings;
use crate::support::{Reporter, events};

#[derive(Default)]
pub(crate) struct MemoryServer(Mutex<ServerState>);

#[derive(Default)]
struct ServerState {
    by_prefix: HashMap<String, Memory>,
    lockers: HashMap<String, SignalSender>,
    is_down: bool,
    restarts: u64,
    /// The store's time at its last restart. It is zero at first, so a new store needs no grace.
    started: Duration,
    /// When a restart came that no call has seen yet. Only a call can advance the store's time.
    restarted_at: Option<Instant>,
    /// The latest reading of any locker's clock, and the time since 1970 that it stands for.
    clock: Option<(Instant, Duration)>,
}

/// One locker's connection to a [`MemoryServer`].
pub(crate) struct MemoryConnection {
    server: Arc<MemoryServer>,
    identity: Arc<Identity>,
    prefix: String,
    reporter: Reporter,
    session: Mutex<Session>,
}

impl MemoryServer {
    pub(crate) fn set_available(&self, is_available: bool) {
        let mut state = self.0.lock();
        state.is_down = !is_available;
        if state.is_down {
            state.tell_all(Signal::MayHaveForgotten(Some(ServerId::default())));
        }
    }

    pub(crate) fn clear(&self) {
        let mut state = self.0.lock();
        state.by_prefix.values_mut().for_each(Memory::clear);
        state.reconnect_all();
    }

    pub(crate) fn restart(&self) {
        let mut state = self.0.lock();
        // New fences start from the clock, and a paused one would not have passed the old fences.
        let highest = state.by_prefix.values().map(Memory::highest_fence).max().unwrap_or(0);
        let passed =
            |(at, time): (Instant, Duration)| (at, time.max(Duration::from_micros(highest + 1)));
        state.clock = state.clock.map(passed);
        state.started = state.clock.map_or(Duration::ZERO, |(_, time)| time);
        state.by_prefix.values_mut().for_each(|memory| *memory = Memory::new(Lifetimes::REAL));
        state.restarts += 1;
        state.restarted_at = Some(tokio::time::Instant::now().into_std());
        state.reconnect_all();
    }
}

impl ServerState {
    fn facts(&mut self, time: Duration, now: Instant) -> ServerFacts {
        if let Some(at) = self.restarted_at.take() {
            self.started = self.started.max(time.saturating_sub(now - at));
        }
        ServerFacts { run: self.restarts + 1, started: self.started, ..ServerFacts::default() }
    }

    fn reconnect_all(&self) {
        let server = ServerId::default();
        self.tell_all(Signal::MayHaveForgotten(Some(server)));
        self.tell_all(Signal::Listening(server, false));
        self.tell_all(Signal::Listening(server, true));
    }

    fn time(&mut self, now: Instant) -> Duration {
        let (latest, time) = self.clock.get_or_insert_with(|| (now, since_1970()));
        (*latest, *time) = (now.max(*latest), *time + (now - *latest));
        *time
    }

    fn memory(&mut self, prefix: &str) -> Result<&mut Memory> {
        let memory = self.by_prefix.get_mut(prefix).filter(|_| !self.is_down);
        memory.ok_or_else(|| Error::unavailable("the memory store has been set unavailable"))
    }

    fn tell_all(&self, signal: Signal) {
        self.lockers.values().for_each(|locker| locker.send(signal.clone()));
    }
}

impl MemoryConnection {
    pub(crate) fn new(
        server: Arc<MemoryServer>,
        settings: StoreSettings,
        signals: SignalSender,
    ) -> Self {
        let StoreSettings { prefix, identity, reporter, recovery, .. } = settings;
        let mut state = server.0.lock();
        state.by_prefix.entry(prefix.clone()).or_insert_with(|| Memory::new(Lifetimes::REAL));
        state.lockers.insert(identity.id.clone(), signals);
        drop(state);
        let recovery =
            RecoverySettings::new(recovery.grace.unwrap_or(RecoverySettings::DEFAULT_GRACE));
        let session = Session::new(Lookout::new(recovery, Generations::default())).into();
        Self { server, identity, prefix, reporter, session }
    }
}

impl Store for MemoryConnection {
    fn capabilities(&self) -> Capabilities {
        Capabilities { is_in_process: true, ..Capabilities::FULL }
    }

    fn call<'a>(
        &'a self,
        call: &'a Call,
        route: Route,
        now: Instant,
    ) -> BoxFuture<'a, Result<Reply, Fault>> {
        Box::pin(async move {
            let mut state = self.server.0.lock();
            let time = state.time(now);
            let facts = state.facts(time, now);
            let memory = state.memory(&self.prefix).map_err(Fault::Unreachable)?;
            let (mut session, mut news) = (self.session.lock(), RecoveryNews::default());
            let (mut reply, wakes) = session.serve(
                (memory, facts),
                &self.identity,
                (call, route),
                (time, now),
                &mut news,
            );
            let RecoveryNews { new_grace, restored_keys } = news;
            if let Some((cause, left)) = new_grace {
                cause.report(&self.reporter, NAME, left);
            }
            if restored_keys > 0 {
                self.reporter.report(move || events::restored(&NAME, restored_keys));
            }
            for Wake { locker, signal } in wakes {
                if locker == self.identity.id {
                    reply.signals.push(signal);
                } else if let Some(other) = state.lockers.get(&locker) {
                    other.send(signal);
                }
            }
            Ok(reply)
        })
    }

    fn scan<'a>(
        &'a self,
        start: &'a str,
        limit: usize,
        now: Instant,
    ) -> BoxFuture<'a, Result<Vec<Key>>> {
        Box::pin(async move {
            let mut state = self.server.0.lock();
            let time = state.time(now);
            Ok(state.memory(&self.prefix)?.scan(start, limit, time))
        })
    }

    fn diagnose(&self) -> BoxFuture<'_, Result<Diagnosis>> {
        Box::pin(async {
            self.server.0.lock().memory(&self.prefix)?;
            let warning = "the memory store excludes no other process; give a Redis URL";
            Ok(Diagnosis {
                facts: vec!["set-up: the memory store".into()],
                warnings: vec![warning.into()],
                grace_left: None,
            })
        })
    }

    fn estimate_time(&self, now: Instant) -> Duration {
        self.server.0.lock().time(now)
    }
}

impl Drop for MemoryConnection {
    fn drop(&mut self) {
        self.server.0.lock().lockers.remove(&self.identity.id);
    }
}
