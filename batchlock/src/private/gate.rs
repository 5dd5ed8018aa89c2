//! Where a locked function's body waits for its keys.
//!
//! The body begins by taking its arguments and naming its keys, exactly as plain code would, and
//! then stops at [`Gate::enter`]. Outside it, [`Gate::run`] takes the lock and lets it go on. So
//! the arguments drop with the body, in their usual order, and before the release.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::ops::ControlFlow::{Break, Continue};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use parking_lot::Mutex;

use crate::api::body::run::{self, Body, BodyResult, RunOptions};
use crate::api::guard::Guard;
use crate::api::held::Held;
use crate::api::request::Request;
use crate::protocol::Result;

#[derive(Debug, Default)]
pub struct Gate {
    request: Mutex<Option<Result<Request>>>,
    held: Mutex<Option<Held>>,
    has_opened: AtomicBool,
}

pub fn gate() -> Gate {
    Gate::default()
}

impl Gate {
    /// It needs no waker, because `run` polls the body again once it has the keys.
    pub fn enter(&self, request: Result<Request>) -> impl Future<Output = Held> {
        *self.request.lock() = Some(request);
        poll_fn(|_| self.held.lock().take().map_or(Poll::Pending, Poll::Ready))
    }

    pub async fn run<F: Future>(&self, body: Pin<&mut Option<F>>) -> Result<F::Output> {
        let (guard, run_options, ending) = match self.run_body(Body(body)).await {
            Continue(ran) => ran,
            Break(result) => return result,
        };
        run::release_then(guard, run_options, ending).await
    }

    /// It holds no value across an `.await`, so the value need not be `Send`.
    pub async fn run_releasing_in_background<F: Future>(
        &self,
        body: Pin<&mut Option<F>>,
    ) -> Result<F::Output> {
        match self.run_body(Body(body)).await {
            Continue((_guard, _, ending)) => run::deliver(ending),
            Break(result) => result,
        }
    }

    /// Whether the body has got its keys.
    pub(super) fn has_opened(&self) -> bool {
        self.has_opened.load(Ordering::Relaxed)
    }

    /// Runs the body under its keys. It breaks early if the keys were never held.
    async fn run_body<F: Future>(
        &self,
        mut body: Body<'_, F>,
    ) -> ControlFlow<Result<F::Output>, (Guard, RunOptions, BodyResult<F::Output>)> {
        let (run_options, acquire) = poll_fn(|cx| match body.poll(cx) {
            // The body has returned before the gate, through a `?` in its key expressions.
            Poll::Ready(value) => Poll::Ready(Break(Ok(value))),
            Poll::Pending => match self.request.lock().take() {
                Some(Ok(request)) => {
                    Poll::Ready(Continue((request.run_options, request.into_future())))
                }
                Some(Err(error)) => Poll::Ready(Break(Err(error))),
                None => Poll::Pending,
            },
        })
        .await?;
        let guard = match acquire.await {
            Ok(guard) => guard,
            Err(error) => return Break(Err(error)),
        };
        *self.held.lock() = Some(guard.held());
        self.has_opened.store(true, Ordering::Relaxed);
        let ending = run::supervise(&guard, run_options, body).await;
        Continue((guard, run_options, ending))
    }
}
