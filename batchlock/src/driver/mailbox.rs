//! Where callers leave what only Redis can answer, for whoever takes the next turn at the engine.
//!
//! Such a caller gains nothing from a turn of its own, and under load it would drag the engine's
//! state from core to core.

use std::task::Waker;

use parking_lot::Mutex;

use super::callers::Progress;
use super::inbox::Sender;
use crate::engine::{Request, RequestId};

pub(super) enum Input {
    Request(RequestId, Request, Sender<Progress>),
    /// Ends a request, whatever state it is in. A holder may want the result of its release.
    End(RequestId, Option<Sender<()>>),
}

/// `None` once the engine has stopped.
pub(super) struct Mailbox(Mutex<Option<Contents>>);

#[derive(Default)]
struct Contents {
    inputs: Vec<Input>,
    idle_io_task: Option<Waker>,
}

impl Mailbox {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Contents::default())))
    }

    /// If the engine has stopped, the input is dropped, which tells its caller so.
    pub(super) fn post(&self, input: Input) {
        let io_task = self.0.lock().as_mut().and_then(|contents| {
            contents.inputs.push(input);
            contents.idle_io_task.take()
        });
        io_task.inspect(|task| task.wake_by_ref());
    }

    /// Oldest first.
    pub(super) fn take(&self) -> Vec<Input> {
        self.0.lock().as_mut().map(|it| std::mem::take(&mut it.inputs)).unwrap_or_default()
    }

    /// Has the I/O task woken by the next input, or at once if there is one already.
    pub(super) fn wait(&self, io_task: &Waker) {
        if let Some(contents) = self.0.lock().as_mut().filter(|it| it.inputs.is_empty()) {
            contents.idle_io_task.get_or_insert_with(|| io_task.clone());
            return;
        }
        io_task.wake_by_ref();
    }

    pub(super) fn close(&self) {
        let contents = self.0.lock().take();
        drop(contents);
    }
}
