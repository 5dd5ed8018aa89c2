//! Tells a future that a body awaits from one that merely runs on top of that body, on its thread.
//!
//! While a body waits for rayon, rayon runs other jobs on its thread. If such a job blocks on a
//! request, that request is polled inside the body, and yet must not borrow from it. The difference
//! is in the wakers: only the waker of a future that the body awaits leads to the body's own.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

/// A future that is polled this many times without reaching the body is taken to have its own
/// executor.
const MOST_TRIES: u32 = 256;

/// The waker with which a body is polled. It passes each wake-up on, and counts those that come
/// from the thread that is polling the body.
#[derive(Clone)]
pub(super) struct Relay {
    counts: Arc<Counts>,
    waker: Waker,
}

#[derive(Default)]
struct Counts {
    outer: AtomicWaker,
    thread: AtomicUsize,
    polls: AtomicU64,
    /// The wake-ups since the latest poll began.
    wake_ups: AtomicU64,
}

/// Finds out whether the future that polls it is awaited by a body.
#[derive(Default)]
pub(super) struct WakerTrace {
    /// The body's relay, and the number of the body's poll in which the trace began.
    start: Option<(Relay, u64)>,
    tries: u32,
}

impl Relay {
    pub(super) fn new() -> Self {
        let counts = Arc::new(Counts::default());
        Self { waker: counts.clone().into(), counts }
    }

    /// The body is about to be polled on this thread. Its wake-ups are to go to `outer`.
    pub(super) fn begin_poll(&self, outer: &Waker) {
        self.counts.outer.register(outer);
        self.counts.thread.store(this_thread(), Relaxed);
        self.counts.polls.fetch_add(1, Relaxed);
        self.counts.wake_ups.store(0, Relaxed);
    }

    pub(super) fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Whether `waker` is this relay's. Unlike `Waker::will_wake`, this never misses a clone.
    pub(super) fn is(&self, waker: &Waker) -> bool {
        self.waker.data() == waker.data()
    }
}

impl Wake for Counts {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.thread.load(Relaxed) == this_thread() {
            self.wake_ups.fetch_add(1, Relaxed);
        }
        self.outer.wake();
    }
}

impl WakerTrace {
    /// Wakes the future's own waker, and returns whether that reaches the body.
    ///
    /// `FuturesUnordered` and similar combinators pass on only the first wake-up in each poll. So
    /// it also counts if the body has been woken by anything, and has returned from a poll since
    /// the trace began. Beneath another executor the body could not have returned. The first try
    /// never decides, so that futures which begin together keep their order.
    pub(super) fn poll(&mut self, cx: &Context<'_>, body: &Relay) -> Poll<bool> {
        if body.is(cx.waker()) {
            return Poll::Ready(true);
        }
        let Counts { polls, wake_ups, .. } = &*body.counts;
        let before = wake_ups.load(Relaxed);
        cx.waker().wake_by_ref();
        let (after, poll) = (wake_ups.load(Relaxed), polls.load(Relaxed));
        self.tries += 1;
        match self.start.as_ref().filter(|(relay, _)| relay.is(body.waker())) {
            Some((_, first)) if after > before || after > 0 && poll != *first => {
                return Poll::Ready(true);
            }
            Some(_) => {}
            None => self.start = Some((body.clone(), poll)),
        }
        if self.tries < MOST_TRIES { Poll::Pending } else { Poll::Ready(false) }
    }
}

/// A number for the current thread. Unlike a `ThreadId`, it fits in an atomic.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
