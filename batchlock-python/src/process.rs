//! Keeps the child of a `fork` away from its parent's locks.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A value that only the process which made it can use or drop.
///
/// A child has none of its parent's threads, so a mutex in the value may be locked for ever. And it
/// shares the parent's sockets, so it could take the parent's messages.
pub struct ProcessLocal<T> {
    /// It is `None` only during the drop.
    value: Option<T>,
    forks: forkguard::Guard,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), forks: forkguard::new() }
    }

    /// Returns `None` in a child.
    pub fn get(&self) -> Option<&T> {
        // A guard reports each fork only once, so a copy is asked.
        self.value.as_ref().filter(|_| !self.forks.clone().detected_fork())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Locks a mutex even if it is poisoned, so that one panic cannot keep a guard from being released.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
