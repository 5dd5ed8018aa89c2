//! Runs the engine. It lies behind a mutex, which callers take to make local decisions, and the
//! driver's tasks take for I/O, timers and renewal. There is no task, timer or connection per lock.

mod callers;
mod clock;
mod grant;
#[cfg(test)]
mod growth;
mod in_process;
mod inbox;
mod io;
mod mailbox;
mod shared;
mod suspension;
#[cfg(test)]
mod tests;
mod timers;
mod turn;

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

pub(crate) use self::callers::Progress;
pub(crate) use self::clock::Clock;
pub(crate) use self::grant::Grant;
pub(crate) use self::in_process::{InProcess, MemoryServer};
pub(crate) use self::shared::{Handle, SharedEngine};
use crate::api::reporter::Reporter;
use crate::engine::Engine;
use crate::store::redis::Backends;
use crate::store::{Member, Signal};
use crate::{Error, Result};

pub(crate) enum Store {
    Memory(InProcess),
    Redis(Arc<Backends>),
}

/// Starts the driver. It stops once the engine is closed and its work is done.
pub(crate) fn start(
    engine: Engine,
    store: Store,
    mut signals: UnboundedReceiver<(Member, Signal)>,
    clock: Clock,
    reporter: Reporter,
) -> Result<Arc<SharedEngine>> {
    let (memory, redis) = match store {
        Store::Memory(memory) => (Some(memory), None),
        Store::Redis(redis) => (None, Some(redis)),
    };
    let shared = Arc::new(SharedEngine::new(engine, memory, clock, reporter));
    // Made out here, since a runtime that has shut down drops the driver without polling it.
    let running = StopOnDrop(shared.clone());
    let driver = async move {
        let (shared, mut tasks) = (&running.0, JoinSet::new());
        tasks.spawn(timers::run(shared.clone()));
        if let Some(redis) = redis {
            tasks.spawn(io::run(shared.clone(), redis.clone(), signals));
            tasks.spawn(async move { redis.maintain().await });
        } else {
            let shared = shared.clone();
            tasks.spawn(async move {
                while let Some((member, signal)) = signals.recv().await {
                    shared.signal(member, signal);
                }
            });
        }
        tasks.join_next().await;
        drop(running);
    };
    match &shared.clock().0 {
        Some(runtime) => drop(runtime.spawn(driver)),
        None => crate::thread::spawn("batchlock", driver).map_err(|error| {
            Error::unavailable(format_args!("the locker's thread cannot start: {error}"))
        })?,
    }
    Ok(shared)
}

struct StopOnDrop(Arc<SharedEngine>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
