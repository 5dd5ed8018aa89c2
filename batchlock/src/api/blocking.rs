//! The calls for code that is not async. Each parks its thread on the async one, which needs no
//! runtime.

use pollster::block_on;

use super::guard::Guard;
use super::held::Held;
use super::request::Request;
use crate::protocol::Result;

impl Request {
    /// Blocks this thread until the keys are held. It needs no runtime, and works on plain threads,
    /// under rayon and in `spawn_blocking`.
    ///
    /// ```
    /// # fn main() -> batchlock::Result<()> {
    /// // Unlike `connect`, this is not async.
    /// let locker = batchlock::Locker::builder().connect_lazy("memory://")?;
    /// let guard = locker.lock(["row:7"]).blocking()?;
    /// assert!(locker.try_lock(["row:7"]).blocking().is_err());
    /// guard.release_blocking()?;
    /// # Ok(()) }
    /// ```
    ///
    /// Blocking calls do not re-enter. rayon can run an unrelated call on top of a body, on the
    /// same thread, so borrowing would give a key two holders. A call for a key that a body on its
    /// own thread holds, in any mode, is `Busy` at once, with
    /// [`is_deadlock`](crate::Error::is_deadlock). So is a call that blocks the tokio task or
    /// one-thread runtime on which an async body holds the key.
    ///
    /// # Errors
    ///
    /// Those of [`Request`]. `InvalidInput` if the locker has a [runtime](crate::Builder::runtime),
    /// which blocking could stop.
    pub fn blocking(mut self) -> Result<Guard> {
        self.run_options.is_blocking = true;
        block_on(self)
    }

    /// Takes the keys as [`blocking`](Self::blocking) does, runs `body`, and releases them. This is
    /// what `#[locked(blocking)]` does.
    ///
    /// The body cannot be cancelled, so it runs to its end. A long one should look at
    /// [`Held::is_lost`] now and then.
    ///
    /// ```
    /// # fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let fence = locker.lock(["doc:7"]).run_blocking(|held| held.fence("doc:7"))?;
    /// assert!(fence.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Any error of `blocking`, in which case the body has not started. `Lost` after the body has
    /// ended, if the lock was lost and the request does not have
    /// [`OnLost::Finish`](crate::OnLost::Finish).
    pub fn run_blocking<T>(mut self, body: impl FnOnce(Held) -> T) -> Result<T> {
        self.run_options.is_blocking = true;
        block_on(self.run(async |held| body(held)))
    }
}

impl Guard {
    /// [Releases](Self::release) the keys, and blocks this thread until Redis confirms it.
    ///
    /// # Errors
    ///
    /// Those of `release`. `InvalidInput` if the locker has a [runtime](crate::Builder::runtime),
    /// and then the guard is dropped.
    pub fn release_blocking(self) -> Result<()> {
        self.locker().engine.check_blocking()?;
        block_on(self.release())
    }
}
