//! Times a hold, for the `released` event and the metrics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::held::Held;
use crate::driver::Clock;
use crate::protocol::{ErrorKind, Label};
use crate::support::{Function, RequestOutcome, events};

/// All the guards of a hold share one timer, which reports when the last of them is dropped.
pub(crate) struct HoldTimer {
    label: Label,
    function: Function,
    keys: usize,
    clock: Clock,
    since: Instant,
    is_lost: AtomicBool,
}

impl HoldTimer {
    /// Returns `None` if no metric or event would use the time.
    pub(crate) fn begin(held: &Held, label: Label, function: Function) -> Option<Arc<Self>> {
        (cfg!(feature = "metrics") || events::wants_releases()).then(|| {
            let (keys, clock, since) = (held.keys().len(), held.clock.clone(), held.clock.now());
            Arc::new(Self { label, function, keys, clock, since, is_lost: AtomicBool::new(false) })
        })
    }

    pub(crate) fn note_loss(&self) {
        self.is_lost.store(true, Ordering::Relaxed);
    }
}

impl Drop for HoldTimer {
    fn drop(&mut self) {
        // A guard may be dropped during a panic, or as its thread exits. A second panic would then
        // abort the process.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let held = self.clock.now() - self.since;
            self.function.held(held);
            if *self.is_lost.get_mut() {
                self.function.count(RequestOutcome::Failed(ErrorKind::Lost));
            }
            events::released(&self.label, self.keys, held.as_millis() as u64);
        }));
    }
}
