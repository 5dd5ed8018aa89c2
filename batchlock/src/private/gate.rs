//! Where a locked function's body waits for its keys.
//!
//! The body begins by taking its arguments and naming its keys, exactly as plain code would, and
//! then stops at [`Gate::enter`]. Outside it, [`Gate::run`] takes the lock and lets it go on. So
//! the arguments drop with the body, in their usual order, and before the release.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::task::Poll;

use parking_lot::Mutex;

use crate::body::run::{self, Body, Ending, Manner};
use crate::{Guard, Held, Request, Result};

#[derive(Debug, Default)]
pub struct Gate {
    request: Mutex<Option<Result<Request>>>,
    held: Mutex<Option<Held>>,
}

pub fn gate() -> Gate {
    Gate::default()
}

impl Gate {
    /// Needs no waker: `run` polls the body again once it has the keys.
    pub fn enter(&self, request: Result<Request>) -> impl Future<Output = Held> {
        *self.request.lock() = Some(request);
        poll_fn(|_| self.held.lock().take().map_or(Poll::Pending, Poll::Ready))
    }

    pub async fn run<F: Future>(&self, body: Pin<&mut Option<F>>) -> Result<F::Output> {
        let (guard, manner, ending) = match self.run_body(Body(body)).await {
            Continue(ran) => ran,
            Break(result) => return result,
        };
        run::release_then(guard, manner, ending).await
    }

    /// Keeps no value across an `.await`, so the value need not be `Send`.
    pub async fn run_releasing_in_background<F: Future>(
        &self,
        body: Pin<&mut Option<F>>,
    ) -> Result<F::Output> {
        match self.run_body(Body(body)).await {
            Continue((_guard, _, ending)) => run::deliver(ending),
            Break(result) => result,
        }
    }

    /// Breaks if the keys were never held.
    async fn run_body<F: Future>(
        &self,
        mut body: Body<'_, F>,
    ) -> ControlFlow<Result<F::Output>, (Guard, Manner, Ending<F::Output>)> {
        let (manner, acquire) = poll_fn(|cx| match body.poll(cx) {
            // A `?` in the keys.
            Poll::Ready(value) => Poll::Ready(Break(Ok(value))),
            Poll::Pending => match self.request.lock().take() {
                Some(Ok(request)) => Poll::Ready(Continue((request.manner, request.into_future()))),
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
        let ending = run::supervise(&guard, manner, body).await;
        Continue((guard, manner, ending))
    }
}
