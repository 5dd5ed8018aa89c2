//! What a holder can see without the engine's mutex: the keys, their fences, and how long they
//! are safe.

use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::input::keys::Keys;
use crate::{Error, Result};

pub(crate) struct Grant {
    pub(crate) keys: Keys,
    /// One for each key.
    pub(crate) fences: Box<[u64]>,
    state: Mutex<State>,
    over: Notify,
}

/// Only `Valid` ever changes, so loss is final.
enum State {
    Valid { until: Option<Instant> },
    Lost(Error),
    Ended,
}

impl Grant {
    pub(super) fn new(keys: Keys, fences: Box<[u64]>, until: Option<Instant>) -> Self {
        Self { keys, fences, state: Mutex::new(State::Valid { until }), over: Notify::new() }
    }

    pub(crate) fn fence(&self, key: &str) -> Option<u64> {
        let index = self.keys.binary_search_by(|held| (**held).cmp(key)).ok()?;
        Some(self.fences[index])
    }

    /// The holder reads the clock for itself, because the engine may be as frozen as it was.
    pub(crate) fn check(&self, now: Instant) -> Result<()> {
        let error = match &*self.state.lock() {
            State::Valid { until } if until.is_none_or(|until| now < until) => return Ok(()),
            State::Valid { .. } => Error::ran_out(&self.keys),
            State::Lost(error) => return Err(error.clone()),
            State::Ended => return Err(Error::lost_batch(&self.keys, "has been released")),
        };
        self.lose(error.clone());
        self.wake_watchers();
        Err(error)
    }

    /// Resolves once the grant is lost or ended.
    pub(crate) async fn over(&self) {
        let notified = self.over.notified();
        if matches!(*self.state.lock(), State::Valid { .. }) {
            notified.await;
        }
    }

    pub(crate) fn end(&self) {
        self.finish(State::Ended);
        self.wake_watchers();
    }

    /// Wakes nobody, so that it can be called under the engine's mutex.
    pub(super) fn lose(&self, error: Error) {
        self.finish(State::Lost(error));
    }

    pub(super) fn known_loss(&self) -> Option<Error> {
        match &*self.state.lock() {
            State::Lost(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub(super) fn extend(&self, to: Option<Instant>) {
        if let State::Valid { until } = &mut *self.state.lock() {
            *until = to;
        }
    }

    pub(super) fn wake_watchers(&self) {
        self.over.notify_waiters();
    }

    fn finish(&self, last: State) {
        let mut state = self.state.lock();
        if matches!(*state, State::Valid { .. }) {
            *state = last;
        }
    }
}
