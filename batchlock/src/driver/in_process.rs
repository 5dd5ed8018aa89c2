//! The memory store: the model of Redis, given a clock and one locker to wake.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::input::keys::Key;
use crate::store::memory::{Lifetimes, Memory};
use crate::store::record::Identity;
use crate::store::{Signal, since_1970};

pub(crate) struct InProcess {
    memory: Memory,
    identity: Arc<Identity>,
    started: (Instant, Duration),
}

impl InProcess {
    pub(crate) fn new(identity: Arc<Identity>, now: Instant) -> Self {
        Self { memory: Memory::new(Lifetimes::REAL), identity, started: (now, since_1970()) }
    }

    /// Answers the engine's calls until it has none.
    pub(super) fn serve(&mut self, engine: &mut Engine, now: Instant) {
        let time = self.time(now);
        while engine.has_calls() {
            for sent in engine.poll_calls() {
                let (reply, wakes) =
                    self.memory.run(&self.identity, sent.call(), sent.route(), time);
                engine.handle_reply(sent, Ok(reply));
                wakes
                    .into_iter()
                    .for_each(|it| engine.handle_signal(Signal::Wake(it.key, it.rank)));
            }
        }
    }

    pub(super) fn scan(&self, prefix: &str, limit: usize, now: Instant) -> Vec<Key> {
        self.memory.scan(prefix, limit, self.time(now))
    }

    fn time(&self, now: Instant) -> Duration {
        self.started.1 + (now - self.started.0)
    }
}
