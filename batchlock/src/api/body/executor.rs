//! Names what the calling future runs on, so that a blocking call can tell whom it would stop.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::run::RunOptions;
use crate::manager::{Caller, Executor};

pub(crate) fn caller(run_options: RunOptions) -> Caller {
    match current() {
        None => Caller::Free,
        Some(executor) if run_options.is_blocking => Caller::Blocks(executor),
        Some(executor) if run_options.has_body => Caller::Runs(executor),
        Some(executor) => Caller::Awaits(executor),
    }
}

/// The current task if tokio can move it to another thread, and otherwise the current thread.
/// Returns `None` outside tokio.
fn current() -> Option<Executor> {
    let has_one_thread =
        Handle::try_current().ok()?.runtime_flavor() == RuntimeFlavor::CurrentThread;
    let task = tokio::task::try_id().filter(|_| !has_one_thread);
    let thread = task.is_none().then(|| std::thread::current().id());
    Some(Executor(FixedState::default().hash_one((task, thread))))
}
