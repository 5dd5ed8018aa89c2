//! Where a caller waits for a message from the engine. It works on any executor.

use std::future::poll_fn;
use std::task::Poll;

use futures_channel::oneshot;

use crate::protocol::{Error, ErrorKind, Result};

// tokio's channel uses up its task's budget, and would then hang under another executor inside that
// task.

pub(super) type Sender<T> = oneshot::Sender<Result<T>>;

pub(crate) struct Inbox<T> {
    receiver: oneshot::Receiver<Result<T>>,
    must_yield: bool,
}

impl<T> Inbox<T> {
    pub(super) fn new() -> (Sender<T>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self { receiver, must_yield: true })
    }

    pub(super) fn failed(error: Error) -> Self {
        let (sender, inbox) = Self::new();
        drop(sender.send(Err(error)));
        inbox
    }

    /// Sets whether to yield once even if the message is already there, which is the default. The
    /// memory store then interleaves tasks as Redis does, and a loop that retries lets the holder
    /// run.
    pub(super) fn yielding(self, must_yield: bool) -> Self {
        Self { must_yield, ..self }
    }

    /// Fails with `Closed` if the engine has stopped.
    pub(crate) async fn receive(mut self) -> Result<T> {
        let Ok(Some(word)) = self.receiver.try_recv() else {
            return self.receiver.await.unwrap_or_else(|_| Err(ErrorKind::Closed.into()));
        };
        // tokio's `yield_now` would hang under another executor that runs inside a tokio task.
        poll_fn(|cx| {
            if !std::mem::take(&mut self.must_yield) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        word
    }
}
