//! Runs a future inside a guard's scope, as if it were that guard's body.

use std::future::poll_fn;
use std::pin::pin;

use super::scope::Scope;
use crate::api::guard::Guard;

impl Guard {
    /// Runs `future` so that the requests it makes on this locker borrow this guard's keys.
    ///
    /// A key is lent to one request at a time, but your own code is not paused meanwhile. Spawned
    /// tasks inherit nothing.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let guard = locker.lock(["cart:1"]).await?;
    /// assert!(locker.try_lock(["cart:1"]).await.is_err());
    /// assert!(guard.lend(locker.try_lock(["cart:1"])).await.is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn lend<F: IntoFuture>(&self, future: F) -> F::Output {
        let (mut future, mut scope) = (pin!(future.into_future()), Scope::new(self, false));
        poll_fn(|cx| scope.poll(cx, |cx| future.as_mut().poll(cx))).await
    }
}
