//! Runs a locker's I/O on the runtime of its callers while they keep it busy, and otherwise *at
//! home*, on the locker's own runtime.
//!
//! Waking another thread costs about as much as a round trip on loopback. So the I/O's futures are
//! not tokio's tasks. They are a set that either of two tasks can poll, one on each runtime, and a
//! wake-up goes to the task of the runtime on which it happens. While the I/O is *away*, the sockets
//! that callers wait on are registered with their runtime too.
//!
//! Nothing depends on that runtime. Every timer, task and new socket belongs to the home runtime,
//! whoever polls the future that makes it. And the I/O comes home once it has read nothing for a
//! tick, as when the callers' runtime is idle, blocked or gone. It also stays at home while it wakes
//! many callers at a time, since they share the cost of one hop.

mod itinerary;
mod roamer;
mod socket;
mod tasks;
#[cfg(all(test, unix))]
mod tests;

use std::sync::Arc;
use std::task::Waker;

use futures_util::FutureExt;
use futures_util::future::RemoteHandle;

use self::roamer::Roamer;
pub(crate) use self::socket::RoamingSocket;

#[derive(Clone)]
pub(crate) struct Roaming(Arc<Roamer>);

impl Roaming {
    /// Unless it `may_leave`, the I/O always stays at home.
    pub(crate) fn new(may_leave: bool) -> Self {
        // Only a panic shows that a runtime has no I/O driver, so the panic must be survivable.
        let may_leave = may_leave && cfg!(all(unix, panic = "unwind"));
        Self(Roamer::new(may_leave).into())
    }

    /// Adds a future to the set, until it ends or its handle is dropped.
    pub(crate) fn spawn(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> RemoteHandle<()> {
        let (work, handle) = work.remote_handle();
        self.0.tasks.add(Box::pin(work), self.0.clone().into());
        handle
    }

    /// Makes the [`RoamingSocket`] that `work` polls follow the I/O. Every poll of `work` must reach
    /// that socket.
    pub(crate) fn with_its_socket<F: Future>(
        &self,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        socket::follow(self.0.clone(), work)
    }

    /// Lets the runtime's other tasks run before the future that has this `waker` is polled again.
    /// tokio's `yield_now` would leave the waker with a runtime that may be about to block.
    pub(crate) fn yield_now(&self, waker: &Waker) {
        self.0.tasks.yield_now(waker);
    }

    /// Records how many callers the I/O has just woken, which decides whether it stays at home.
    pub(crate) fn note_callers(&self, count: usize) {
        if count > 0 {
            self.0.note_callers(count);
        }
    }

    /// Makes the current runtime the home, and polls the set there. Dropping this drops the set.
    pub(crate) async fn run(self) {
        self.0.stay_at_home().await;
    }
}
