//! Which locked bodies enclose the code that this thread is polling.

use std::cell::RefCell;
use std::sync::Arc;

use tokio::task;

use crate::Locker;
use crate::api::locker::Inner;
use crate::engine::{Ancestors, RequestId};
use crate::input::keys::Key;

struct Frame {
    locker: *const Inner,
    request: RequestId,
    /// The one key that it lends, if its guard was split.
    only: Option<Key>,
    /// A body can poll other tasks, through a `LocalSet`. They inherit nothing.
    task: Option<task::Id>,
    is_blocking: bool,
    /// This request and those around it, once something inside has asked.
    chain: Option<Enclosing>,
}

#[derive(Clone, Default)]
pub(crate) struct Enclosing {
    pub(crate) all: Ancestors,
    /// The innermost blocking body, and those around it. What runs on top of such a body may have
    /// nothing to do with it.
    pub(crate) sealed: Ancestors,
}

impl Enclosing {
    fn with(self, frame: &Frame) -> Self {
        let all = self.all.with(frame.request, frame.only.clone());
        Self { sealed: if frame.is_blocking { all.clone() } else { self.sealed }, all }
    }
}

thread_local! {
    /// It may be gone while the thread exits, and then nothing counts as nested.
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs `poll` inside the body of `request`.
pub(crate) fn inside<T>(
    locker: &Locker,
    request: RequestId,
    only: Option<Key>,
    is_blocking: bool,
    poll: impl FnOnce() -> T,
) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            let _ = FRAMES.try_with(|frames| frames.borrow_mut().pop());
        }
    }
    let (locker, task) = (Arc::as_ptr(&locker.0), task::try_id());
    let frame = Frame { locker, request, only, task, is_blocking, chain: None };
    let _ = FRAMES.try_with(|frames| frames.borrow_mut().push(frame));
    let _leave = Leave;
    poll()
}

/// Each level of a recursion builds on the chain of the level around it.
pub(crate) fn enclosing(locker: &Locker) -> Enclosing {
    let is_ours =
        |frame: &Frame| frame.locker == Arc::as_ptr(&locker.0) && frame.task == task::try_id();
    let found = FRAMES.try_with(|frames| {
        let mut frames = frames.borrow_mut();
        let known = frames.iter().rposition(|frame| frame.chain.is_some() && is_ours(frame));
        let ours = frames[known.unwrap_or(0)..].iter_mut().filter(|frame| is_ours(frame));
        ours.fold(Enclosing::default(), |outer, frame| {
            let chain = frame.chain.take().unwrap_or_else(|| outer.with(frame));
            frame.chain.insert(chain).clone()
        })
    });
    found.unwrap_or_default()
}
