//! The locker that `with_locker` puts in the global one's place, for one future.

use std::sync::Arc;

use super::shared_locker::SharedLocker;

tokio::task_local! {
    static STAND_IN: Option<Arc<SharedLocker>>;
}

pub(crate) fn current() -> Option<Arc<SharedLocker>> {
    STAND_IN.try_with(Option::clone).ok().flatten()
}

pub(crate) fn scope<F: Future>(
    locker: Option<Arc<SharedLocker>>,
    future: F,
) -> impl Future<Output = F::Output> {
    STAND_IN.scope(locker, future)
}
