use std::time::Instant;

use tokio::runtime::Handle;

/// The clock that the driver runs on, read from any thread. On a user's runtime it may be paused.
#[derive(Clone, Debug)]
pub(crate) struct Clock(pub(crate) Option<Handle>);

impl Clock {
    pub(crate) fn now(&self) -> Instant {
        match &self.0 {
            Some(runtime) => {
                let _entered = runtime.enter();
                tokio::time::Instant::now().into_std()
            }
            None => Instant::now(),
        }
    }
}
