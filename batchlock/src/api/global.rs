use once_cell::sync::OnceCell;

use super::locker::Locker;
use crate::protocol::{Error, ErrorKind, Result};

static GLOBAL: OnceCell<Locker> = OnceCell::new();

tokio::task_local! {
    static STAND_IN: Locker;
}

/// Sets the global locker, which `#[locked]` uses unless it is given another.
///
/// The global is never dropped. End `main` with `batchlock::global()?.close().await`, or the keys
/// of holders cancelled at exit stay in Redis for one lease.
///
/// # Errors
///
/// `InvalidInput` if it is already set.
pub fn init(locker: Locker) -> Result<()> {
    let twice = "batchlock::init was already called; call it once, or use with_locker in tests";
    GLOBAL.set(locker).map_err(|_| Error::invalid(twice))
}

/// The global locker, or the one standing in for it under [`with_locker`].
///
/// # Errors
///
/// `NotConfigured` before [`init`].
pub fn global() -> Result<Locker> {
    STAND_IN
        .try_with(Locker::clone)
        .or_else(|_| GLOBAL.get().cloned().ok_or_else(|| ErrorKind::NotConfigured.into()))
}

/// Runs `future` with `locker` standing in for the global one, so that each test can have its own.
///
/// Tasks spawned by `future` do not inherit it; wrap them too.
///
/// ```
/// # #[tokio::main] async fn main() {
/// let locker = batchlock::Locker::in_memory();
/// batchlock::with_locker(locker, async { assert!(batchlock::global().is_ok()) }).await;
/// # }
/// ```
pub fn with_locker<F: IntoFuture>(locker: Locker, future: F) -> impl Future<Output = F::Output> {
    STAND_IN.scope(locker, future.into_future())
}
