//! The clock that leases are judged by.

use std::time::Instant;

use tokio::runtime::Handle;

use super::suspension;

/// The clock that the driver runs on, read from any thread. On a user's runtime it may be paused.
/// Unlike that runtime's own, it goes on while the machine is suspended, as Redis's does.
#[derive(Clone, Debug)]
pub(crate) struct Clock(pub(crate) Option<Handle>);

impl Clock {
    pub(crate) fn now(&self) -> Instant {
        // A guard may be dropped as its thread exits, when entering a runtime would panic.
        let can_enter = || !Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed());
        let (awake, suspended) = suspension::read();
        match &self.0 {
            Some(runtime) if can_enter() => {
                let _entered = runtime.enter();
                tokio::time::Instant::now().into_std() + suspended
            }
            _ => awake + suspended,
        }
    }

    /// When to set one of the runtime's timers for, so that it fires at `deadline`.
    pub(super) fn timer_for(deadline: Instant) -> tokio::time::Instant {
        deadline.checked_sub(suspension::read().1).unwrap_or(deadline).into()
    }
}
