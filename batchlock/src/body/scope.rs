//! Which locked bodies enclose the code that this thread is polling.

use std::cell::RefCell;
use std::sync::Arc;

use tokio::task;

use crate::Locker;
use crate::api::locker::Inner;
use crate::engine::Id;

struct Frame {
    locker: *const Inner,
    request: Id,
    /// A body can poll other tasks, through a `LocalSet`. They inherit nothing.
    task: Option<task::Id>,
}

thread_local! {
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs `poll` inside the body of `request`.
pub(crate) fn inside<T>(locker: &Locker, request: Id, poll: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            FRAMES.with_borrow_mut(Vec::pop);
        }
    }
    let frame = Frame { locker: Arc::as_ptr(&locker.0), request, task: task::try_id() };
    FRAMES.with_borrow_mut(|frames| frames.push(frame));
    let _leave = Leave;
    poll()
}

pub(crate) fn enclosing(locker: &Locker) -> Vec<Id> {
    let is_ours =
        |frame: &&Frame| frame.locker == Arc::as_ptr(&locker.0) && frame.task == task::try_id();
    FRAMES.with_borrow(|frames| frames.iter().filter(is_ours).map(|frame| frame.request).collect())
}
