use once_cell::sync::OnceCell;

use super::locker::Locker;
use super::stand_in;
use crate::protocol::{Error, ErrorKind, Result};

static GLOBAL: OnceCell<Locker> = OnceCell::new();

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
    stand_in::current()
        .map(Locker)
        .or_else(|| GLOBAL.get().cloned())
        .ok_or_else(|| ErrorKind::NotConfigured.into())
}

/// Runs `future` with `locker` standing in for the global one, so that each test can have its own.
///
/// Tasks spawned by `future` do not inherit it; wrap them too. A body that
/// [outlives its caller](crate::Request::spawn) does keep it.
///
/// ```
/// # #[tokio::main] async fn main() {
/// let locker = batchlock::Locker::in_memory();
/// batchlock::with_locker(locker, async { assert!(batchlock::global().is_ok()) }).await;
/// # }
/// ```
pub fn with_locker<F: IntoFuture>(locker: Locker, future: F) -> impl Future<Output = F::Output> {
    stand_in::scope(Some(locker.0), future.into_future())
}
