//! Runs a body under a guard, stops it if the lock is lost, and releases the keys after it.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use super::scope::Scope;
use crate::api::guard::Guard;
use crate::api::held::Held;
use crate::api::on_lost::OnLost;
use crate::protocol::{ErrorKind, Result};

/// How a body is run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RunOptions {
    pub(crate) on_lost: OnLost,
    /// The body runs to its end in one poll, and nothing can borrow from it.
    pub(crate) is_blocking: bool,
    /// If this is false, the caller asks only for a guard.
    pub(crate) has_body: bool,
}

/// A body that stays where its caller pinned it, so that it is never copied. It is dropped with
/// this handle, so its locals are dropped before the release.
pub(crate) struct Body<'a, F>(pub(crate) Pin<&'a mut Option<F>>);

/// The body's value, its loss, or its panic.
pub(crate) type BodyResult<T> = std::thread::Result<Result<T>>;

impl<F: Future> Body<'_, F> {
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.0.as_mut().as_pin_mut().map_or(Poll::Pending, |body| body.poll(cx))
    }
}

impl<F> Drop for Body<'_, F> {
    fn drop(&mut self) {
        self.0.set(None);
    }
}

/// Runs a body under a guard, and then releases the guard.
pub(crate) async fn to_the_end<F: Future>(
    guard: Guard,
    run_options: RunOptions,
    body: impl FnOnce(Held) -> F,
) -> Result<F::Output> {
    let body = pin!(Some(body(guard.held())));
    let ending = supervise(&guard, run_options, Body(body)).await;
    release_then(guard, run_options, ending).await
}

pub(crate) async fn supervise<F: Future>(
    guard: &Guard,
    run_options: RunOptions,
    mut body: Body<'_, F>,
) -> BodyResult<F::Output> {
    let (mut over, mut scope) =
        (pin!(guard.grant().over()), Scope::new(guard, run_options.is_blocking));
    poll_fn(move |cx| {
        if run_options.on_lost != OnLost::Finish {
            // The waker is registered first, so that a loss just after the check is not missed.
            let _ = over.as_mut().poll(cx);
            if let Err(lost) = guard.check() {
                return Poll::Ready(Ok(Err(lost)));
            }
        }
        match catch_unwind(AssertUnwindSafe(|| scope.poll(cx, |cx| body.poll(cx)))) {
            Ok(poll) if run_options.on_lost != OnLost::Finish => {
                poll.map(|it| Ok(guard.check().map(|()| it)))
            }
            Ok(poll) => poll.map(|value| Ok(Ok(value))),
            Err(panic) => Poll::Ready(Err(panic)),
        }
    })
    .await
}

pub(crate) async fn release_then<T>(
    guard: Guard,
    run_options: RunOptions,
    ending: BodyResult<T>,
) -> Result<T> {
    if run_options.on_lost == OnLost::Fail && matches!(ending, Ok(Ok(_))) {
        guard.verify().await;
    }
    match guard.release().await {
        Err(lost) if lost.kind() == ErrorKind::Lost && run_options.on_lost != OnLost::Finish => {
            deliver(ending).and(Err(lost))
        }
        // A release that was not confirmed shows no loss, and the engine has already logged it.
        _ => deliver(ending),
    }
}

pub(crate) fn deliver<T>(ending: BodyResult<T>) -> Result<T> {
    ending.unwrap_or_else(|panic| resume_unwind(panic))
}
