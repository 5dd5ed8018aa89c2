//! How a lock error becomes a locked function's return value.

use crate::protocol::{Error, Result};

#[diagnostic::on_unimplemented(
    message = "a function that returns `{Self}` has no way to report a lock error",
    label = "taking the lock can fail",
    note = "return a `Result` whose error type implements `From<batchlock::Error>`",
    note = "or say what to return, with `on_error = |error| ...`"
)]
pub trait FromLockError {
    fn from_lock_error(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E: From<Error>> FromLockError for Result<T, E> {
    fn from_lock_error(error: Error) -> Self {
        Err(error.into())
    }
}

/// Gives a closure its argument and return types.
pub fn on_error<R, F: FnOnce(Error) -> R>(handler: F) -> F {
    handler
}
