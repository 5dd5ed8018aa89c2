//! The clock that leases are judged by.

use std::time::Instant;

use tokio::runtime::Handle;

use super::suspension;

/// The driver's clock, which any thread can read. On a user's runtime it follows that runtime's
/// paused time. Unlike tokio's clock, it keeps counting while the machine is suspended, as Redis's
/// does.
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

    /// The time for which to set a tokio timer, so that it fires at `deadline` on this clock.
    pub(super) fn timer_for(deadline: Instant) -> tokio::time::Instant {
        deadline.checked_sub(suspension::read().1).unwrap_or(deadline).into()
    }
}
