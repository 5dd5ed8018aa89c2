//! What a holder can see without the engine's mutex: the keys, their fences, and how long they
//! are safe.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::select;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::api::stats::Holding;
use crate::engine::{Expiry, Fences};
use crate::input::keys::{Key, Keys};
use crate::{Error, Result};

pub(crate) struct Grant {
    pub(crate) keys: Keys,
    pub(crate) fences: Fences,
    state: Mutex<State>,
    over: Notify,
    /// It is dropped before anyone can see that the grant is over.
    counted: Mutex<Option<Holding>>,
    /// The grant that it was split from. Only that one hears from the engine.
    whole: Option<Arc<Grant>>,
    /// To its own holders it has ended, though its state goes on for its parts.
    is_split: AtomicBool,
    parts_left: AtomicUsize,
}

/// Only `Valid` ever changes, so loss is final.
enum State {
    Valid { until: Option<Expiry> },
    Lost(Error),
    Ended,
}

impl Grant {
    pub(super) fn new(keys: Keys, fences: Fences, until: Option<Expiry>) -> Self {
        let (state, (over, counted, whole, is_split, parts_left)) =
            (Mutex::new(State::Valid { until }), Default::default());
        Self { keys, fences, state, over, counted, whole, is_split, parts_left }
    }

    /// Keeps `counted` until it is lost, or its last guard ends.
    pub(crate) fn count_while_held(&self, counted: Holding) {
        *self.counted.lock() = Some(counted);
        self.stop_counting_if_over();
    }

    /// Ends it, and gives a grant for each of its keys, of which it has at least one.
    pub(crate) fn split(self: &Arc<Self>) -> Vec<Arc<Self>> {
        let whole = self.whole.as_ref().unwrap_or(self);
        whole
            .parts_left
            .fetch_add(self.keys.len() - usize::from(self.whole.is_some()), Ordering::SeqCst);
        self.is_split.store(true, Ordering::SeqCst);
        self.wake_watchers();
        let part = |(key, fence): (&Key, &u64)| {
            let part = Self::new([key.clone()].into(), Fences::from_elem(*fence, 1), None);
            Arc::new(Self { whole: Some(whole.clone()), ..part })
        };
        self.keys.iter().zip(&self.fences).map(part).collect()
    }

    /// Its one key, if it was split from another.
    pub(crate) fn part(&self) -> Option<Key> {
        self.whole.as_ref().and(self.keys.first()).cloned()
    }

    pub(crate) fn fence(&self, key: &str) -> Option<u64> {
        let index = self.keys.binary_search_by(|held| (**held).cmp(key)).ok()?;
        Some(self.fences[index])
    }

    /// The holder reads the clock for itself, because the engine may be as frozen as it was.
    pub(crate) fn check(&self, now: Instant) -> Result<()> {
        if self.is_split.load(Ordering::SeqCst) {
            return Err(self.released());
        }
        self.check_state(now)?;
        self.whole.as_ref().map_or(Ok(()), |whole| whole.check_state(now))
    }

    /// Resolves once the grant is lost or ended.
    pub(crate) async fn over(&self) {
        let notified = self.over.notified();
        match &self.whole {
            _ if !self.is_valid() || self.is_split.load(Ordering::SeqCst) => {}
            None => notified.await,
            // Boxed, since every locked function's future has room for this one.
            Some(whole) => {
                let of_whole = Box::pin(whole.over.notified());
                if whole.is_valid() {
                    select(pin!(notified), of_whole).await;
                }
            }
        }
    }

    pub(crate) fn end(&self) {
        self.finish(State::Ended);
        let is_last = |whole: &&Arc<Self>| whole.parts_left.fetch_sub(1, Ordering::SeqCst) == 1;
        if let Some(whole) = self.whole.as_ref().filter(is_last) {
            whole.counted.lock().take();
        }
        self.wake_watchers();
    }

    /// Wakes nobody, so that it can be called under the engine's mutex.
    pub(super) fn lose(&self, error: Error) {
        self.finish(State::Lost(error));
    }

    /// How long its keys stay its own if no more renewals get through. It is zero once they are not.
    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        match (self.check(now), &*self.whole.as_deref().unwrap_or(self).state.lock()) {
            (Ok(()), State::Valid { until }) => until.map_or(Duration::MAX, |until| until.at - now),
            _ => Duration::ZERO,
        }
    }

    pub(super) fn known_loss(&self) -> Option<Error> {
        match &*self.state.lock() {
            State::Lost(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub(super) fn extend(&self, to: Option<Expiry>) {
        if let State::Valid { until } = &mut *self.state.lock() {
            *until = to;
        }
    }

    pub(super) fn wake_watchers(&self) {
        self.stop_counting_if_over();
        self.over.notify_waiters();
    }

    fn check_state(&self, now: Instant) -> Result<()> {
        let error = match &*self.state.lock() {
            State::Valid { until: Some(until) } if until.at <= now => until.loss(&self.keys),
            State::Valid { .. } => return Ok(()),
            State::Lost(error) => error.clone(),
            State::Ended => return Err(self.released()),
        };
        self.lose(error.clone());
        self.wake_watchers();
        Err(error)
    }

    /// A gauge is users' code, so this is never called under the engine's mutex.
    fn stop_counting_if_over(&self) {
        self.counted.lock().take_if(|_| !self.is_valid());
    }

    fn is_valid(&self) -> bool {
        matches!(*self.state.lock(), State::Valid { .. })
    }

    fn released(&self) -> Error {
        Error::lost_batch(&self.keys, "has been released")
    }

    fn finish(&self, last: State) {
        let mut state = self.state.lock();
        if matches!(*state, State::Valid { .. }) {
            *state = last;
        }
    }
}
