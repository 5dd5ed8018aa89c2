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
    /// This request and those around it, once something inside has asked.
    chain: Option<Ancestors>,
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
    poll: impl FnOnce() -> T,
) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            let _ = FRAMES.try_with(|frames| frames.borrow_mut().pop());
        }
    }
    let frame =
        Frame { locker: Arc::as_ptr(&locker.0), request, only, task: task::try_id(), chain: None };
    let _ = FRAMES.try_with(|frames| frames.borrow_mut().push(frame));
    let _leave = Leave;
    poll()
}

/// Each level of a recursion builds on the chain of the level around it.
pub(crate) fn enclosing(locker: &Locker) -> Ancestors {
    let is_ours =
        |frame: &Frame| frame.locker == Arc::as_ptr(&locker.0) && frame.task == task::try_id();
    let found = FRAMES.try_with(|frames| {
        let mut frames = frames.borrow_mut();
        let known = frames.iter().rposition(|frame| frame.chain.is_some() && is_ours(frame));
        let ours = frames[known.unwrap_or(0)..].iter_mut().filter(|frame| is_ours(frame));
        ours.fold(Ancestors::default(), |outer, frame| {
            frame.chain.get_or_insert_with(|| outer.with(frame.request, frame.only.clone())).clone()
        })
    });
    found.unwrap_or_default()
}
