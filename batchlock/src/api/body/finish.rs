//! Lets a call go on in a task of its own if its caller goes away.
//!
//! Until then the caller polls it, like any other call. So it costs no hop between tasks, and it
//! nests in the bodies around it as usual.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tracing::instrument::WithSubscriber;
use tracing::{Dispatch, Instrument, Span};

use crate::api::shared_locker::SharedLocker;
use crate::api::stand_in;
use crate::support::thread;

/// Polls `call`. If it is dropped while `has_started` is true, the rest of the call is spawned.
pub(crate) struct Finishing<F, S>
where
    F: Future + Send + 'static,
    S: Fn() -> bool,
{
    /// It is `None` once the call has returned or panicked.
    call: Option<Pin<Box<F>>>,
    has_started: S,
    surroundings: Surroundings,
}

/// What the call's own task takes over from the caller. It is read in advance, because a future can
/// be dropped anywhere.
struct Surroundings {
    runtime: Option<Handle>,
    span: Span,
    subscriber: Dispatch,
    stand_in: Option<Arc<SharedLocker>>,
}

impl<F: Future + Send + 'static, S: Fn() -> bool> Finishing<F, S> {
    /// This must be called where the caller is being polled.
    pub(crate) fn new(call: F, has_started: S) -> Self {
        let surroundings = Surroundings {
            runtime: Handle::try_current().ok(),
            span: Span::current(),
            subscriber: Dispatch::default(),
            stand_in: stand_in::current(),
        };
        Self { call: Some(Box::pin(call)), has_started, surroundings }
    }
}

impl<F: Future + Send + 'static, S: Fn() -> bool + Unpin> Future for Finishing<F, S> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut call = self.call.take().expect("a future is not polled after its end");
        let poll = call.as_mut().poll(cx);
        self.call = poll.is_pending().then_some(call);
        poll
    }
}

impl<F: Future + Send + 'static, S: Fn() -> bool> Drop for Finishing<F, S> {
    fn drop(&mut self) {
        let Some(call) = self.call.take().filter(|_| (self.has_started)()) else { return };
        let Surroundings { runtime, span, subscriber, stand_in } = &self.surroundings;
        let rest = stand_in::scope(stand_in.clone(), async { drop(call.await) });
        let rest = rest.instrument(span.clone()).with_subscriber(subscriber.clone());
        // If the runtime has shut down, or no thread can start, the call is dropped after all.
        match runtime {
            Some(runtime) => drop(runtime.spawn(rest)),
            None => drop(thread::spawn("batchlock-body", rest)),
        }
    }
}
