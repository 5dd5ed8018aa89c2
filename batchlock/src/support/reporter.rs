//! Emits the events that happen outside any caller's task, on a thread of their own.
//!
//! A `tracing` subscriber is a user's code. If one blocked the driver, renewals would stop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};

use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

use super::events;

/// How many events may wait for a slow subscriber. Any more are counted, and dropped.
const CAPACITY: usize = 10_000;

type Event = Box<dyn FnOnce() + Send>;

/// The thread starts with the first event, and ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Reporter(Arc<EventQueue>);

struct EventQueue {
    sender: OnceLock<SyncSender<Event>>,
    dropped: Arc<AtomicU64>,
    /// The subscriber that was current when the locker was made. It may have been set for that
    /// thread only.
    subscriber: Option<Dispatch>,
}

impl Reporter {
    pub(crate) fn new() -> Self {
        let subscriber = Some(tracing::dispatcher::get_default(Dispatch::clone))
            .filter(|dispatch| !dispatch.is::<NoSubscriber>());
        Self(Arc::new(EventQueue { sender: OnceLock::new(), dropped: Arc::default(), subscriber }))
    }

    /// Queues an event, or drops it if the queue is full. It never blocks.
    pub(crate) fn report(&self, event: impl FnOnce() + Send + 'static) {
        if self.0.sender.get_or_init(|| self.0.start()).try_send(Box::new(event)).is_err() {
            self.0.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl EventQueue {
    /// Starts the thread. If that fails, every send finds the queue closed.
    fn start(&self) -> SyncSender<Event> {
        let (sender, queue) = sync_channel::<Event>(CAPACITY);
        let (subscriber, dropped) = (self.subscriber.clone(), self.dropped.clone());
        let _ = std::thread::Builder::new().name("batchlock-events".into()).spawn(move || {
            let _subscribed = subscriber.as_ref().map(tracing::dispatcher::set_default);
            for event in queue {
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    event();
                    if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                        events::events_dropped(count);
                    }
                }));
            }
        });
        sender
    }
}
