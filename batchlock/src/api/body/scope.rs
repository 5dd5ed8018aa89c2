//! Tracks which locked bodies enclose the code that this thread is polling.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task;

use super::relay::{Relay, WakerTrace};
use crate::api::guard::Guard;
use crate::api::shared_locker::SharedLocker;
use crate::driver::Grant;
use crate::manager::{Ancestors, Nesting};
use crate::protocol::RequestId;

/// A body, or a future that a guard lends its keys to.
pub(crate) struct Scope<'a> {
    guard: &'a Guard,
    is_blocking: bool,
    /// Its own relay. It needs none while it is polled with the relay of the body around it.
    relay: Option<Relay>,
    trace: WakerTrace,
    traced: Option<Traced>,
}

/// What a trace has found. It stays true while the enclosing body and the scope's waker stay the
/// same.
struct Traced {
    outer: Relay,
    waker: usize,
    is_awaited: bool,
}

/// One poll of a [`Scope`].
struct Frame {
    locker: *const SharedLocker,
    request: RequestId,
    grant: Arc<Grant>,
    /// The guards that its guard has been nested in. They lend their keys with it.
    outer_guards: Ancestors,
    /// The task that polls it. A body can poll other tasks through a `LocalSet`, and those inherit
    /// nothing.
    task: Option<task::Id>,
    is_blocking: bool,
    relay: Relay,
    /// Whether the frame beneath it awaits it.
    is_awaited: bool,
    /// This request and the ones around it. It is worked out when something inside first asks.
    nesting: Option<Nesting>,
}

thread_local! {
    /// The scopes that are being polled, outermost first. It may be gone while the thread exits,
    /// and then nothing counts as nested.
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

impl<'a> Scope<'a> {
    pub(crate) fn new(guard: &'a Guard, is_blocking: bool) -> Self {
        let (relay, trace, traced) = Default::default();
        Self { guard, is_blocking, relay, trace, traced }
    }

    /// Runs `poll` inside this scope. It may first have to yield.
    pub(crate) fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                let _left = FRAMES.try_with(|frames| frames.borrow_mut().pop());
            }
        }
        let (relay, is_awaited) = match innermost_relay() {
            Some(outer) if outer.is(cx.waker()) => (outer, true),
            outer => {
                let is_awaited = match outer.filter(|_| !self.is_blocking) {
                    Some(outer) => ready!(self.poll_is_awaited(cx, outer)),
                    None => false,
                };
                let own = self.relay.get_or_insert_with(Relay::new);
                own.begin_poll(cx.waker());
                (own.clone(), is_awaited)
            }
        };
        let frame = Frame {
            locker: self.guard.locker(),
            request: self.guard.request(),
            grant: self.guard.grant().clone(),
            outer_guards: self.guard.outer_guards().clone(),
            task: task::try_id(),
            is_blocking: self.is_blocking,
            relay: relay.clone(),
            is_awaited,
            nesting: None,
        };
        let _ = FRAMES.try_with(|frames| frames.borrow_mut().push(frame));
        let _leave = Leave;
        poll(&mut Context::from_waker(relay.waker()))
    }

    /// Whether the body whose relay is `outer` awaits this scope.
    fn poll_is_awaited(&mut self, cx: &Context<'_>, outer: Relay) -> Poll<bool> {
        let waker = cx.waker().data().addr();
        let known =
            self.traced.as_ref().filter(|it| it.waker == waker && it.outer.is(outer.waker()));
        if let Some(traced) = known {
            return Poll::Ready(traced.is_awaited);
        }
        let is_awaited = ready!(self.trace.poll(cx, &outer));
        (self.trace, self.traced) =
            (WakerTrace::default(), Some(Traced { outer, waker, is_awaited }));
        Poll::Ready(is_awaited)
    }
}

/// The bodies of `locker` that enclose the future which awaits this.
pub(crate) async fn nesting(locker: &SharedLocker, is_blocking: bool) -> Nesting {
    let mut trace = WakerTrace::default();
    poll_fn(|cx| {
        let nesting = enclosing(locker);
        if is_blocking || nesting.ancestors.is_empty() {
            return Poll::Ready(sealed(nesting));
        }
        let is_awaited = innermost_relay().map_or(Poll::Ready(false), |body| trace.poll(cx, &body));
        Poll::Ready(if ready!(is_awaited) { nesting } else { unrelated(nesting) })
    })
    .await
}

pub(crate) fn is_in_a_body(locker: &SharedLocker) -> bool {
    !enclosing(locker).ancestors.is_empty()
}

/// The grant of the innermost body of `locker` that encloses the calling code and has `key`.
pub(crate) fn innermost_grant(locker: &SharedLocker, key: &str) -> Option<Arc<Grant>> {
    let search = |frames: &RefCell<Vec<Frame>>| {
        for frame in frames.borrow().iter().rev().take_while(|it| it.task == task::try_id()) {
            if std::ptr::eq(frame.locker, locker) && frame.grant.fence(key).is_some() {
                return Some(frame.grant.clone());
            }
            // An async body that the next outer body does not await is unrelated to it. For a blocking
            // body that cannot be known, so the search goes on.
            if !frame.is_awaited && !frame.is_blocking {
                break;
            }
        }
        None
    };
    FRAMES.try_with(search).ok().flatten()
}

/// The relay of the innermost body, of any locker, if that body is in this task.
fn innermost_relay() -> Option<Relay> {
    let relay = |frames: &RefCell<Vec<Frame>>| {
        Some(frames.borrow().last().filter(|frame| frame.task == task::try_id())?.relay.clone())
    };
    FRAMES.try_with(relay).ok().flatten()
}

/// The bodies of `locker` on this thread's stack. Each frame caches its result, so a deep recursion
/// costs little at each level.
fn enclosing(locker: &SharedLocker) -> Nesting {
    let is_ours =
        |frame: &Frame| std::ptr::eq(frame.locker, locker) && frame.task == task::try_id();
    let found = FRAMES.try_with(|frames| {
        let mut frames = frames.borrow_mut();
        let known = frames.iter().rposition(|frame| frame.nesting.is_some() && is_ours(frame));
        frames[known.unwrap_or(0)..].iter_mut().fold(Nesting::default(), |outer, frame| {
            let outer = if frame.is_awaited { outer } else { unrelated(outer) };
            if !is_ours(frame) {
                return outer;
            }
            let nesting = frame.nesting.take().unwrap_or_else(|| within(outer, frame));
            frame.nesting.insert(nesting).clone()
        })
    });
    found.unwrap_or_default()
}

fn within(outer: Nesting, frame: &Frame) -> Nesting {
    let ancestors =
        outer.ancestors.with_all(&frame.outer_guards).with(frame.request, frame.grant.part());
    let nesting = Nesting { ancestors, ..outer };
    if frame.is_blocking { sealed(nesting) } else { nesting }
}

fn unrelated(nesting: Nesting) -> Nesting {
    Nesting { unrelated: nesting.ancestors.clone(), ..nesting }
}

fn sealed(nesting: Nesting) -> Nesting {
    Nesting { sealed: nesting.ancestors.clone(), ..unrelated(nesting) }
}
