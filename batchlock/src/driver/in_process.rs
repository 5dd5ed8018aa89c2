//! The memory store: the model of Redis, given a clock and lockers to wake.
//!
//! A locker serves its own calls within its turn, so the store's mutex is taken under an engine's,
//! and never the other way round. Other lockers hear through their signals, as from Redis.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::engine::Engine;
use crate::input::keys::Key;
use crate::store::memory::{Lifetimes, Memory, Wake};
use crate::store::record::Identity;
use crate::store::{Fault, Member, ServerId, Signal, Signals, since_1970};
use crate::{Diagnosis, Error, Result};

const ONLY: Member = Member(0);

#[derive(Default)]
pub(crate) struct MemoryServer(Mutex<State>);

#[derive(Default)]
struct State {
    by_prefix: HashMap<String, Memory>,
    lockers: HashMap<String, Signals>,
    is_down: bool,
    /// The latest that any locker's clock has said, and the time since 1970 that it stands for.
    clock: Option<(Instant, Duration)>,
}

/// One locker's connection to it.
pub(crate) struct InProcess {
    server: Arc<MemoryServer>,
    identity: Arc<Identity>,
    prefix: String,
}

impl MemoryServer {
    pub(crate) fn set_available(&self, is_available: bool) {
        let mut state = self.0.lock();
        state.is_down = !is_available;
        if state.is_down {
            state.tell_all(Signal::Disconnected(Some(ServerId::default())));
        }
    }

    pub(crate) fn clear(&self) {
        let (mut state, server) = (self.0.lock(), ServerId::default());
        state.by_prefix.values_mut().for_each(Memory::clear);
        state.tell_all(Signal::Disconnected(Some(server)));
        state.tell_all(Signal::Listening(server, false));
        state.tell_all(Signal::Listening(server, true));
    }
}

impl State {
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
        self.lockers.values().for_each(|locker| _ = locker.send((ONLY, signal.clone())));
    }
}

impl InProcess {
    pub(crate) fn new(
        server: Arc<MemoryServer>,
        identity: Arc<Identity>,
        prefix: &str,
        signals: Signals,
    ) -> Self {
        let mut state = server.0.lock();
        state.by_prefix.entry(prefix.into()).or_insert_with(|| Memory::new(Lifetimes::REAL));
        state.lockers.insert(identity.id.clone(), signals);
        drop(state);
        Self { server, identity, prefix: prefix.into() }
    }

    /// The store's time since 1970.
    pub(crate) fn time(&self, now: Instant) -> Duration {
        self.server.0.lock().time(now)
    }

    /// Answers the engine's calls until it has none.
    pub(super) fn serve(&self, engine: &mut Engine, now: Instant) {
        while engine.has_calls() {
            for sent in engine.poll_calls() {
                let mut state = self.server.0.lock();
                let time = state.time(now);
                let (reply, wakes) = match state.memory(&self.prefix) {
                    Ok(memory) => memory.run(&self.identity, sent.call(), sent.route(), time),
                    Err(outage) => {
                        engine.handle_reply(sent, Err(Fault::Unreachable(outage)));
                        continue;
                    }
                };
                engine.handle_reply(sent, Ok(reply));
                for Wake { locker, key, rank } in wakes {
                    if locker == self.identity.id {
                        engine.handle_signal(ONLY, Signal::Wake(key, rank));
                    } else if let Some(other) = state.lockers.get(&locker) {
                        let _ = other.send((ONLY, Signal::Wake(key, rank)));
                    }
                }
            }
        }
    }

    pub(super) fn scan(&self, start: &str, limit: usize, now: Instant) -> Result<Vec<Key>> {
        let mut state = self.server.0.lock();
        let time = state.time(now);
        Ok(state.memory(&self.prefix)?.scan(start, limit, time))
    }

    pub(super) fn diagnose(&self) -> Result<Diagnosis> {
        self.server.0.lock().memory(&self.prefix)?;
        let warning = "the memory store excludes no other process; give a Redis URL";
        Ok(Diagnosis {
            facts: vec!["set-up: the memory store".into()],
            warnings: vec![warning.into()],
        })
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        self.server.0.lock().lockers.remove(&self.identity.id);
    }
}
