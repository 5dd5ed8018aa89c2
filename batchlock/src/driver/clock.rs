use std::time::Instant;

use tokio::runtime::Handle;

/// The clock that the driver runs on, read from any thread. On a user's runtime it may be paused.
#[derive(Clone, Debug)]
pub(crate) struct Clock(pub(crate) Option<Handle>);

impl Clock {
    pub(crate) fn now(&self) -> Instant {
        // A guard may be dropped as its thread exits, when entering a runtime would panic.
        let can_enter = || !Handle::try_current().is_err_and(|it| it.is_thread_local_destroyed());
        match &self.0 {
            Some(runtime) if can_enter() => {
                let _entered = runtime.enter();
                tokio::time::Instant::now().into_std()
            }
            _ => Instant::now(),
        }
    }
}
