//! The two tasks that poll the I/O, one at home and one on the callers' runtime, and the third that
//! brings it home.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures_util::task::AtomicWaker;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::itinerary::{Homecoming, Itinerary, Poller, TICK};
use super::tasks::TaskSet;

pub(super) struct Roamer {
    pub(super) tasks: TaskSet,
    itinerary: Mutex<Itinerary>,
    home: OnceCell<Handle>,
    home_task: AtomicWaker,
    /// Whether a roaming socket has read anything since the last tick.
    pub(super) has_read: AtomicBool,
}

impl Roamer {
    pub(super) fn new(may_leave: bool) -> Self {
        let (tasks, home, home_task, has_read) = Default::default();
        Self { tasks, itinerary: Itinerary::new(may_leave).into(), home, home_task, has_read }
    }

    /// The current trip, if there is one, and the runtime that the I/O is on. Returns `None` if that
    /// trip is already `known`.
    pub(super) fn whereabouts_unless(&self, known: Option<u64>) -> Option<(Option<u64>, Handle)> {
        let itinerary = self.itinerary.lock();
        let (trip, away) = itinerary.destination().unzip();
        Some((trip, away.or(self.home.get()).filter(|_| trip != known)?.clone()))
    }

    pub(super) fn note_callers(&self, count: usize) {
        let is_crowded = self.itinerary.lock().note_callers(count);
        if is_crowded {
            self.come_home(None, Homecoming::Needless);
        }
    }

    /// The task at home.
    pub(super) async fn stay_at_home(self: Arc<Self>) {
        struct Stop(Arc<Roamer>);
        impl Drop for Stop {
            fn drop(&mut self) {
                self.0.come_home(None, Homecoming::ForGood);
                self.0.tasks.close();
            }
        }
        let roamer = &Stop(self).0;
        roamer.home.get_or_init(Handle::current);
        poll_fn(|cx| {
            roamer.home_task.register(cx.waker());
            if roamer.poll_tasks() {
                poll_again_later(cx);
            }
            Poll::Pending
        })
        .await
    }

    /// Returns whether some future must still be polled.
    fn poll_tasks(&self) -> bool {
        let _at_home = self.home.get().map(Handle::enter);
        self.tasks.poll()
    }

    /// The task on the callers' runtime. The I/O leaves only once this runs, so a runtime that is
    /// blocked never gets it.
    async fn travel(trip: Trip) {
        let Trip(roamer, number) = &trip;
        if !has_io_driver() {
            return roamer.come_home(None, Homecoming::ForGood);
        }
        let own_task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        if !roamer.itinerary.lock().leave(*number, Handle::current(), own_task) {
            return;
        }
        roamer.has_read.store(true, Relaxed);
        roamer.home.get().map(|home| home.spawn(roamer.clone().watch(*number)));
        roamer.tasks.wake_all();
        poll_fn(|cx| {
            let has_work = roamer.poll_tasks();
            if !roamer.itinerary.lock().is_on(*number) {
                return Poll::Ready(());
            }
            if has_work {
                poll_again_later(cx);
            }
            Poll::Pending
        })
        .await;
    }

    /// The task at home that ends a trip once its sockets have fallen silent.
    async fn watch(self: Arc<Self>, trip: u64) {
        while self.itinerary.lock().is_on(trip) && self.has_read.swap(false, Relaxed) {
            tokio::time::sleep(TICK).await;
        }
        let why = if self.tasks.is_woken() { Homecoming::Disturbed } else { Homecoming::Needless };
        self.come_home(Some(trip), why);
    }

    /// Ends this `trip`, or with `None`, any trip.
    fn come_home(&self, trip: Option<u64>, why: Homecoming) {
        let away_task = self.itinerary.lock().come_home(trip, why, Instant::now());
        away_task.into_iter().for_each(Waker::wake);
        // Each socket moves as it is next polled.
        self.tasks.wake_all();
        self.home_task.wake();
    }
}

/// Chooses who polls the set, after one of its futures has been woken.
impl Wake for Roamer {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let here = Handle::try_current().ok();
        let id = here.as_ref().map(Handle::id);
        if self.home.get().is_none_or(|home| id == Some(home.id())) {
            return self.home_task.wake();
        }
        let poller = self.itinerary.lock().note_wake_up(id, Instant::now);
        match (poller, here) {
            (Poller::Away(task), _) => task.wake(),
            (Poller::Recalled, _) => self.come_home(None, Homecoming::Disturbed),
            (Poller::Inviting(trip), Some(runtime)) => {
                self.home_task.wake();
                runtime.spawn(Self::travel(Trip(self.clone(), trip)));
            }
            _ => self.home_task.wake(),
        }
    }
}

/// Brings the I/O home when the task on the callers' runtime ends, or is dropped with that runtime.
struct Trip(Arc<Roamer>, u64);

impl Drop for Trip {
    fn drop(&mut self) {
        self.0.come_home(Some(self.1), Homecoming::Needless);
    }
}

/// Unlike a plain wake-up, this makes tokio look at the sockets first. Otherwise a stream of
/// requests would leave replies unread for dozens of turns.
fn poll_again_later(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// Whether sockets can be registered with the current runtime. tokio has no way to ask, and panics
/// if they cannot.
fn has_io_driver() -> bool {
    #[cfg(unix)]
    return std::panic::catch_unwind(|| drop(tokio::net::UnixStream::pair())).is_ok();
    #[cfg(not(unix))]
    false
}
