//! The holder's view of a hold: its keys, their fences, and how long they are safe. It is read
//! without the engine's mutex.
//!
//! The manager decides that a hold is lost, and this is where that is published. The one thing
//! decided here is that the published time has passed, because a frozen engine could not say so.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::select;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::stats::Holding;
use crate::protocol::{Error, Expiry, Key, Keys, RequestedModes, Result};
use crate::replication::Fences;

pub(crate) struct Grant {
    pub(crate) keys: Keys,
    pub(crate) modes: RequestedModes,
    /// A fence changes if its key is downgraded. The parts of a split grant read those of the whole.
    fences: SmallVec<[AtomicU64; 2]>,
    validity: Mutex<Validity>,
    over: Notify,
    /// Counts the hold in the stats. It is dropped before anyone can see that the grant is over.
    counted: Mutex<Option<Holding>>,
    /// The grant from which this one was split. Only that one hears from the engine.
    whole: Option<Arc<Grant>>,
    /// It has been split. Its own holders see it as ended, but its validity still applies to its
    /// parts.
    is_split: AtomicBool,
    parts_left: AtomicUsize,
}

/// Only `Valid` ever changes, so a loss is final.
enum Validity {
    Valid { until: Option<Expiry> },
    Lost(Error),
    Ended,
}

impl Grant {
    pub(super) fn new(
        keys: Keys,
        modes: RequestedModes,
        fences: Fences,
        until: Option<Expiry>,
    ) -> Self {
        let (validity, (over, counted, whole, is_split, parts_left)) =
            (Mutex::new(Validity::Valid { until }), Default::default());
        let fences = fences.into_iter().map(AtomicU64::new).collect();
        Self { keys, modes, fences, validity, over, counted, whole, is_split, parts_left }
    }

    /// Holds on to `counted` until the grant is lost, or its last guard ends.
    pub(crate) fn count_while_held(&self, counted: Holding) {
        *self.counted.lock() = Some(counted);
        self.stop_counting_if_over();
    }

    /// Ends the grant, and returns a new grant for each of its keys. It must have at least one key.
    pub(crate) fn split(self: &Arc<Self>) -> Vec<Arc<Self>> {
        let whole = self.whole.as_ref().unwrap_or(self);
        whole
            .parts_left
            .fetch_add(self.keys.len() - usize::from(self.whole.is_some()), Ordering::SeqCst);
        self.is_split.store(true, Ordering::SeqCst);
        self.wake_watchers();
        let part = |key: &Key| {
            let part = Self::new([key.clone()].into(), self.modes.clone(), Fences::new(), None);
            Arc::new(Self { whole: Some(whole.clone()), ..part })
        };
        self.keys.iter().map(part).collect()
    }

    /// The grant's one key, if it was split from another.
    pub(crate) fn part(&self) -> Option<Key> {
        self.whole.as_ref().and(self.keys.first()).cloned()
    }

    pub(crate) fn fence(&self, key: &str) -> Option<u64> {
        self.position(key).map(|position| self.fence_at(position))
    }

    /// The fence of the key that has this position in `keys`.
    pub(crate) fn fence_at(&self, position: usize) -> u64 {
        match &self.whole {
            Some(whole) => {
                whole.fence(&self.keys[position]).expect("a part has a key of its whole")
            }
            None => self.fences[position].load(Ordering::SeqCst),
        }
    }

    pub(super) fn set_fence(&self, key: &str, fence: u64) {
        self.fences[self.position(key).expect("the hold has the key")]
            .store(fence, Ordering::SeqCst);
    }

    fn position(&self, key: &str) -> Option<usize> {
        self.keys.binary_search_by(|held| (**held).cmp(key)).ok()
    }

    /// Fails if the grant is lost or has ended. The holder reads the clock itself, because the
    /// engine may have been frozen too.
    pub(crate) fn check(&self, now: Instant) -> Result<()> {
        if self.is_split.load(Ordering::SeqCst) {
            return Err(self.released());
        }
        self.check_validity(now)?;
        self.whole.as_ref().map_or(Ok(()), |whole| whole.check_validity(now))
    }

    /// Resolves once the grant is lost or ended.
    pub(crate) async fn over(&self) {
        let notified = self.over.notified();
        match &self.whole {
            _ if !self.is_valid() || self.is_split.load(Ordering::SeqCst) => {}
            None => notified.await,
            // This is boxed, because every locked function's future must have room for the largest
            // case.
            Some(whole) => {
                let of_whole = Box::pin(whole.over.notified());
                if whole.is_valid() {
                    select(pin!(notified), of_whole).await;
                }
            }
        }
    }

    pub(crate) fn end(&self) {
        self.finish(Validity::Ended);
        let is_last = |whole: &&Arc<Self>| whole.parts_left.fetch_sub(1, Ordering::SeqCst) == 1;
        if let Some(whole) = self.whole.as_ref().filter(is_last) {
            whole.counted.lock().take();
        }
        self.wake_watchers();
    }

    /// Marks the grant as lost. It wakes nobody, so it can be called under the engine's mutex.
    pub(super) fn lose(&self, error: Error) {
        self.finish(Validity::Lost(error));
    }

    /// How long the keys stay held if no further renewal succeeds. It is zero once the grant is
    /// over.
    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        match (self.check(now), &*self.whole.as_deref().unwrap_or(self).validity.lock()) {
            (Ok(()), Validity::Valid { until }) => {
                until.map_or(Duration::MAX, |until| until.at - now)
            }
            _ => Duration::ZERO,
        }
    }

    pub(super) fn known_loss(&self) -> Option<Error> {
        match &*self.validity.lock() {
            Validity::Lost(error) => Some(error.clone()),
            _ => None,
        }
    }

    pub(super) fn extend(&self, to: Option<Expiry>) {
        if let Validity::Valid { until } = &mut *self.validity.lock() {
            *until = to;
        }
    }

    pub(super) fn wake_watchers(&self) {
        self.stop_counting_if_over();
        self.over.notify_waiters();
    }

    fn check_validity(&self, now: Instant) -> Result<()> {
        let error = match &*self.validity.lock() {
            Validity::Valid { until: Some(until) } if until.at <= now => until.loss(&self.keys),
            Validity::Valid { .. } => return Ok(()),
            Validity::Lost(error) => error.clone(),
            Validity::Ended => return Err(self.released()),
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
        matches!(*self.validity.lock(), Validity::Valid { .. })
    }

    fn released(&self) -> Error {
        Error::lost_batch(&self.keys, "has been released")
    }

    fn finish(&self, last: Validity) {
        let mut validity = self.validity.lock();
        if matches!(*validity, Validity::Valid { .. }) {
            *validity = last;
        }
    }
}
