//! Frees every key as the interpreter exits.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use batchlock::Locker;
use pyo3::prelude::*;

use crate::call::Call;
use crate::hold::{Hold, HoldState};
use crate::output::Output;
use crate::process::{ProcessLocal, lock};

/// The longest that an exit waits for Redis. Any keys that are left expire with their leases.
const TIME_LIMIT: Duration = Duration::from_secs(1);

static REGISTRY: Mutex<Option<ProcessLocal<Mutex<Registry>>>> = Mutex::new(None);

#[derive(Default)]
struct Registry {
    lockers: Vec<Weak<Locker>>,
    holds: Vec<Weak<HoldState>>,
}

/// Ends every request and closes every locker of this process, when it is dropped.
///
/// The package keeps one in this module, which Python clears after it has stopped its daemon threads.
/// An `atexit` handler would be too early: it could free the keys of a body that is still running.
#[pyclass(frozen, module = "batchlock._native")]
pub struct ExitHook;

#[pymethods]
impl ExitHook {
    #[new]
    fn new() -> Self {
        Self
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let deadline = Instant::now() + TIME_LIMIT;
        let Registry { lockers, holds } = with_registry(std::mem::take);
        // Closing comes first, so that no waiter is granted the keys that the others release.
        let closing = Vec::from_iter(lockers.iter().map(|locker| close(locker.upgrade())));
        holds.iter().filter_map(Weak::upgrade).for_each(|hold| Hold(hold).abandon());
        closing.iter().for_each(|call| call.wait_until(deadline));
    }
}

/// Starts to close a locker, if there is one.
pub fn close(locker: Option<Arc<Locker>>) -> Call {
    let close = async move {
        if let Some(locker) = locker {
            locker.close().await;
        }
        Ok(Output::Nothing(()))
    };
    Call::new(None, close).started()
}

pub fn remember_locker(locker: &Arc<Locker>) {
    with_registry(|registry| remember(&mut registry.lockers, locker));
}

pub fn remember_hold(hold: &Arc<HoldState>) {
    with_registry(|registry| remember(&mut registry.holds, hold));
}

/// Entries that have been dropped are removed when the list is full, at a constant cost on average.
fn remember<T>(list: &mut Vec<Weak<T>>, entry: &Arc<T>) {
    if list.len() == list.capacity() {
        list.retain(|it| it.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(entry));
}

fn with_registry<T>(act: impl FnOnce(&mut Registry) -> T) -> T {
    let mut registry = lock(&REGISTRY);
    if let Some(ours) = registry.as_ref().and_then(ProcessLocal::get) {
        return act(&mut lock(ours));
    }
    let mut new = Registry::default();
    let value = act(&mut new);
    *registry = Some(ProcessLocal::new(Mutex::new(new)));
    value
}
