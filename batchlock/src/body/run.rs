//! Runs a body under a guard: lends it the keys, stops it on loss, and releases after it.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use crate::{ErrorKind, Guard, OnLost, Result};

/// How a body is run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Manner {
    pub(crate) on_lost: OnLost,
    /// It runs to its end in one poll, and nothing borrows from it.
    pub(crate) is_blocking: bool,
    /// Otherwise the caller asks only for a guard.
    pub(crate) has_body: bool,
}

impl Manner {
    /// Whether a loss that is found after the body has ended takes the place of its value.
    fn minds_a_late_loss(self) -> bool {
        match self.on_lost {
            OnLost::Cancel => self.is_blocking,
            OnLost::Finish => false,
            OnLost::Fail => true,
        }
    }
}

/// A body that stays where its caller pinned it, so that no layer copies it, and that is dropped
/// with this handle, so that its locals go before the release.
pub(crate) struct Body<'a, F>(pub(crate) Pin<&'a mut Option<F>>);

/// The body's value, its loss, or its panic.
pub(crate) type Ending<T> = std::thread::Result<Result<T>>;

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

pub(crate) async fn supervise<F: Future>(
    guard: &Guard,
    manner: Manner,
    mut body: Body<'_, F>,
) -> Ending<F::Output> {
    let (mut over, mut scope) = (pin!(guard.grant().over()), guard.scope(manner.is_blocking));
    poll_fn(move |cx| {
        if manner.on_lost != OnLost::Finish {
            // The waker is registered first, so that a loss just after the check is not missed.
            let _ = over.as_mut().poll(cx);
            if let Err(lost) = guard.check() {
                return Poll::Ready(Ok(Err(lost)));
            }
        }
        match catch_unwind(AssertUnwindSafe(|| scope.poll(cx, |cx| body.poll(cx)))) {
            Ok(poll) if manner.minds_a_late_loss() => poll.map(|it| Ok(guard.check().map(|()| it))),
            Ok(poll) => poll.map(|value| Ok(Ok(value))),
            Err(panic) => Poll::Ready(Err(panic)),
        }
    })
    .await
}

pub(crate) async fn release_then<T>(guard: Guard, manner: Manner, ending: Ending<T>) -> Result<T> {
    if manner.on_lost == OnLost::Fail && matches!(ending, Ok(Ok(_))) {
        guard.verify().await;
    }
    match guard.release().await {
        Err(lost) if lost.kind() == ErrorKind::Lost && manner.minds_a_late_loss() => {
            deliver(ending).and(Err(lost))
        }
        // The body has ended, so its value stands. The engine has logged any failure.
        _ => deliver(ending),
    }
}

pub(crate) fn deliver<T>(ending: Ending<T>) -> Result<T> {
    ending.unwrap_or_else(|panic| resume_unwind(panic))
}
