//! Which locked bodies enclose the code that this thread is polling.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::task;

use crate::Locker;
use crate::api::locker::Inner;
use crate::engine::{Ancestors, RequestId};

struct Frame {
    locker: *const Inner,
    request: RequestId,
    /// A body can poll other tasks, through a `LocalSet`. They inherit nothing.
    task: Option<task::Id>,
}

thread_local! {
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

/// Runs `poll` inside the body of `request`.
pub(crate) fn inside<T>(locker: &Locker, request: RequestId, poll: impl FnOnce() -> T) -> T {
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

pub(crate) fn enclosing(locker: &Locker) -> Ancestors {
    let is_ours =
        |frame: &&Frame| frame.locker == Arc::as_ptr(&locker.0) && frame.task == task::try_id();
    let requests: SmallVec<[_; 8]> =
        FRAMES.with_borrow(|frames| frames.iter().filter(is_ours).map(|it| it.request).collect());
    // The default is shared, so a request that is not nested allocates nothing.
    if requests.is_empty() { Ancestors::default() } else { requests[..].into() }
}
