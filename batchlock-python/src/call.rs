//! One of the crate's futures, and the two ways in which Python waits for it: by parking its thread,
//! or by reading a [`Doorbell`] in an event loop.

use std::future::poll_fn;
use std::os::fd::RawFd;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use batchlock::{ErrorKind, Guard};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pyo3::prelude::*;

use crate::events;
use crate::failure::{Failure, INHERITED, PANICKED};
use crate::options::duration;
use crate::output::Output;
use crate::pipe::Pipe;
use crate::process::{ProcessLocal, lock};

/// A block's guard. It is `None` before the grant, and after the block's end.
pub type GuardSlot = Arc<Mutex<Option<Guard>>>;

#[pyclass(frozen, from_py_object, module = "batchlock._native")]
#[derive(Clone)]
pub struct Call(Arc<ProcessLocal<Mutex<State>>>);

enum State {
    Running {
        future: BoxFuture<'static, Result<Output, Failure>>,
        /// The innermost block around the caller, which lends its keys to the future.
        parent: Option<GuardSlot>,
        waker: Waker,
    },
    Done(Result<Output, Failure>),
}

/// Tells an event loop which of its calls to poll again. The loop gives each call a number.
#[pyclass(frozen, module = "batchlock._native")]
pub struct Doorbell(ProcessLocal<Arc<Pipe<usize>>>);

struct Ring {
    doorbell: Arc<Pipe<usize>>,
    number: usize,
}

struct Unpark(Thread);

impl Call {
    /// Nothing is sent until the call is polled.
    pub fn new(
        parent: Option<GuardSlot>,
        future: impl Future<Output = batchlock::Result<Output>> + Send + 'static,
    ) -> Self {
        let future = AssertUnwindSafe(future).catch_unwind();
        let future = future.map(|result| Ok(result.map_err(|_| PANICKED)??)).boxed();
        let state = State::Running { future, parent, waker: Waker::noop().clone() };
        Self(Arc::new(ProcessLocal::new(Mutex::new(state))))
    }

    pub fn done(result: Result<Output, Failure>) -> Self {
        Self(Arc::new(ProcessLocal::new(Mutex::new(State::Done(result)))))
    }

    pub fn is_running(&self) -> bool {
        matches!(self.0.get().map(lock).as_deref(), Some(State::Running { .. }))
    }

    /// Sends the call now, though nobody waits for it yet.
    pub fn started(self) -> Self {
        self.poll_without_waker();
        self
    }

    /// Returns whether the call is done.
    pub fn poll_without_waker(&self) -> bool {
        self.poll_with(Waker::noop().clone())
    }

    /// Waits with the GIL, for when no other Python code will run.
    pub fn wait_until(&self, deadline: Instant) {
        while !self.poll_to_unpark() && Instant::now() < deadline {
            thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Drops the future of a call that is still running, which makes its result `Closed`. Returns the
    /// waker of whoever waits for it.
    pub fn stop(&self) -> Option<Waker> {
        let mut state = lock(self.0.get()?);
        let State::Running { waker, .. } = &*state else { return None };
        let waker = waker.clone();
        *state = State::Done(Err(Failure::Crate(ErrorKind::Closed.into())));
        Some(waker)
    }

    fn poll_to_unpark(&self) -> bool {
        self.poll_with(Arc::new(Unpark(thread::current())).into())
    }

    /// Returns whether the call is done.
    fn poll_with(&self, new_waker: Waker) -> bool {
        let Some(mut state) = self.0.get().map(lock) else { return true };
        let State::Running { future, parent, waker } = &mut *state else { return true };
        *waker = new_waker;
        events::mark_python_thread();
        let cx = &mut Context::from_waker(waker);
        // The loan lasts for one poll, so that the parent is free to end while this call waits.
        let polled = match parent.as_deref().map(lock).as_deref() {
            Some(Some(guard)) => pin!(guard.lend(poll_fn(|cx| future.poll_unpin(cx)))).poll(cx),
            _ => future.poll_unpin(cx),
        };
        let Poll::Ready(result) = polled else { return false };
        *state = State::Done(result);
        true
    }
}

#[pymethods]
impl Call {
    /// Parks this thread without the GIL, until the call wakes it or the time is up. Returns whether
    /// the call is done. It returns at once if the call has an event for the log.
    pub fn wait(&self, py: Python<'_>, seconds: f64) -> bool {
        if self.poll_to_unpark() {
            return true;
        }
        if !events::has_own_events() {
            py.detach(|| thread::park_timeout(duration(seconds)));
        }
        self.poll_to_unpark()
    }

    /// Returns whether the call is done. If not, `doorbell` will get `number` when it is time to ask
    /// again.
    fn poll(&self, doorbell: &Doorbell, number: usize) -> bool {
        let ring = |doorbell: &Arc<Pipe<_>>| Arc::new(Ring { doorbell: doorbell.clone(), number });
        doorbell.0.get().is_none_or(|doorbell| self.poll_with(ring(doorbell).into()))
    }

    /// The value of a call that is done.
    pub fn result(&self) -> Result<Output, Failure> {
        match self.0.get().map(lock).as_deref() {
            Some(State::Done(result)) => result.clone(),
            _ => Err(INHERITED),
        }
    }

    fn cancel(&self) {
        self.stop();
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        Ok(Self(ProcessLocal::new(Arc::new(Pipe::new()?))))
    }

    #[getter]
    fn is_inherited(&self) -> bool {
        self.0.get().is_none()
    }

    fn fileno(&self) -> Result<RawFd, Failure> {
        Ok(self.0.get().ok_or(INHERITED)?.fileno())
    }

    fn take(&self) -> Vec<usize> {
        self.0.get().map(|pipe| pipe.take()).unwrap_or_default()
    }
}

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        self.doorbell.send(self.number);
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
