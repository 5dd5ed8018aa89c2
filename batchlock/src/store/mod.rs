//! Where locks are kept: in Redis, or in this process's memory.

pub(crate) mod memory;
mod op;
pub(crate) mod record;
pub(crate) mod redis;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::memory::{Memory, PLACE_TTL};
pub(crate) use self::op::{
    Action, Call, Event, Fault, Label, Occupant, Op, Rank, Reply, Response, Slot, Stage, Token,
};
use self::record::Identity;
use self::redis::Redis;
use crate::Result;
use crate::input::keys::Key;

pub(crate) type Events = mpsc::UnboundedSender<Event>;

pub(crate) enum Store {
    Memory(Box<InProcess>),
    Redis(Box<Redis>),
}

impl Store {
    pub(crate) async fn call(&self, call: &Call) -> Result<Response, Fault> {
        match self {
            Self::Memory(store) => Ok(store.call(call)),
            Self::Redis(store) => store.call(call).await,
        }
    }

    /// Reaches the servers, without trying again if it cannot.
    pub(crate) async fn introduce(&self) -> Result<()> {
        match self {
            Self::Memory(_) => Ok(()),
            Self::Redis(store) => store.introduce().await.map_err(|fault| fault.error()),
        }
    }

    /// Up to `limit` keys that start with `prefix`.
    pub(crate) async fn scan(&self, prefix: &str, limit: usize) -> Result<Vec<Key>> {
        match self {
            Self::Memory(store) => Ok(store.memory.lock().scan(prefix, limit, store.now())),
            Self::Redis(store) => store.scan(prefix, limit).await,
        }
    }

    /// The store's background work. It runs until it is dropped.
    pub(crate) async fn maintain(&self) {
        match self {
            Self::Memory(store) => {
                let _ = store.events.send(Event::Listening(true));
            }
            Self::Redis(store) => store.maintain().await,
        }
        std::future::pending().await
    }
}

/// The memory model, given a clock and one locker to wake.
pub(crate) struct InProcess {
    memory: Mutex<Memory>,
    identity: Arc<Identity>,
    events: Events,
    started: (Instant, Duration),
}

impl InProcess {
    pub(crate) fn new(identity: Arc<Identity>, events: Events, now: Instant) -> Self {
        let memory = Mutex::new(Memory::new(PLACE_TTL));
        Self { memory, identity, events, started: (now, since_1970()) }
    }

    fn now(&self) -> Duration {
        self.started.1 + self.started.0.elapsed()
    }

    fn call(&self, call: &Call) -> Response {
        let (response, wakes) = self.memory.lock().run(&self.identity, call, self.now());
        for wake in wakes {
            let _ = self.events.send(Event::Wake(wake.key, wake.rank));
        }
        response
    }
}

pub(crate) fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
