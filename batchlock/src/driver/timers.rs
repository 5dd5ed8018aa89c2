//! The task that wakes the engine at its deadlines, with one alarm for all of them.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use tokio::time::{Instant, sleep_until};

use super::clock::Clock;
use super::shared::SharedEngine;

/// Returns when the engine has stopped.
pub(super) async fn run(shared: Arc<SharedEngine>) {
    let mut alarm = pin!(sleep_until(Instant::now()));
    poll_fn(|cx| {
        while let Some(deadline) = shared.tick(cx.waker()) {
            let Some(deadline) = deadline else { return Poll::Pending };
            alarm.as_mut().reset(Clock::timer_for(deadline));
            ready!(alarm.as_mut().poll(cx));
        }
        Poll::Ready(())
    })
    .await;
}
