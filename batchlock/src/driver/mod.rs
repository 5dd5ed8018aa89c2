//! Runs the engine, which lies behind one mutex. Callers take the mutex for decisions that need no
//! store, and the driver's tasks take it for I/O and timers. There is no task, timer or connection
//! for each lock.
//!
//! This layer owns the threads and the clock, and knows no rule of locking.

mod callers;
mod clock;
mod grant;
#[cfg(test)]
mod growth;

mod inbox;
mod io;
mod job;
mod mailbox;
mod shared;
mod stats;
mod stores;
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
pub(crate) use self::shared::{Handle, SharedEngine};
pub(crate) use self::stats::Holding;
pub use self::stats::Stats;
pub(crate) use self::stores::Stores;
use crate::engine::Engine;
use crate::protocol::{Error, Result, Signal, StoreId};
use crate::support::{Reporter, Roaming, thread};

/// Starts the driver. It stops once the engine is closed and its work is done.
pub(crate) fn start(
    engine: Engine,
    stores: Stores,
    mut signals: UnboundedReceiver<(StoreId, Signal)>,
    clock: Clock,
    reporter: Reporter,
    roaming: Roaming,
) -> Result<Arc<SharedEngine>> {
    let stores = Arc::new(stores);
    let in_process = stores.are_in_process().then(|| stores.clone());
    let needs_io = in_process.is_none();
    let shared = Arc::new(SharedEngine::new(engine, in_process, clock, reporter));
    // This is made outside the future, because a runtime that has shut down drops the future
    // without polling it.
    let running = StopOnDrop(shared.clone());
    let driver = async move {
        let (shared, mut tasks) = (&running.0, JoinSet::new());
        tasks.spawn(timers::run(shared.clone()));
        if needs_io {
            let io = io::run(shared.clone(), stores.clone(), signals, roaming.clone());
            tasks.spawn(roaming.spawn(io));
            tasks.spawn(roaming.run());
            tasks.spawn(async move { stores.maintain().await });
        } else {
            let shared = shared.clone();
            tasks.spawn(async move {
                while let Some((store, signal)) = signals.recv().await {
                    shared.signal(store, signal);
                }
            });
        }
        tasks.join_next().await;
        drop(running);
    };
    match &shared.clock().0 {
        Some(runtime) => drop(runtime.spawn(driver)),
        None => thread::spawn("batchlock", driver).map_err(|error| {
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
