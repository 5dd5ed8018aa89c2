//! The one task that runs the engine against a store.
//!
//! There is no task, timer or connection per lock. Whatever is ready when the driver wakes goes
//! out at once, with no delay to collect more.

mod clock;
mod thread;

use std::pin::pin;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

pub(crate) use self::clock::Clock;
use crate::engine::{Engine, Flight, Input};
use crate::input::keys::Key;
use crate::store::{Event, Store};
use crate::{Error, Result};

/// How many messages are taken in before the calls they cause are sent.
const MESSAGES_PER_TURN: usize = 1024;

pub(crate) type Mailbox = mpsc::UnboundedSender<Message>;

pub(crate) enum Message {
    Engine(Input),
    Store(Job),
}

/// Work for the store alone, which needs no place in the order of operations.
pub(crate) enum Job {
    Introduce(oneshot::Sender<Result<()>>),
    Scan { prefix: String, limit: usize, reply: oneshot::Sender<Result<Vec<Key>>> },
}

/// Starts the driver. It stops once it is closed, or its mailbox is dropped, and its work is done.
pub(crate) fn start(
    engine: Engine,
    store: Store,
    events: mpsc::UnboundedReceiver<Event>,
    clock: &Clock,
) -> Result<Mailbox> {
    let (mailbox, messages) = mpsc::unbounded_channel();
    let driver = async move {
        // A set of its own, so that it is polled only when it was woken.
        let mut background = FuturesUnordered::from_iter([store.maintain()]);
        tokio::select! {
            biased;
            () = drive(engine, &store, messages, events) => {}
            _ = background.next() => {}
        }
    };
    match &clock.0 {
        Some(runtime) => drop(runtime.spawn(driver)),
        None => thread::spawn(driver).map_err(|error| {
            Error::unavailable(format_args!("the locker's thread cannot start: {error}"))
        })?,
    }
    Ok(mailbox)
}

async fn drive(
    mut engine: Engine,
    store: &Store,
    mut messages: mpsc::UnboundedReceiver<Message>,
    mut events: mpsc::UnboundedReceiver<Event>,
) {
    let (mut flights, mut jobs) = (FuturesUnordered::new(), FuturesUnordered::new());
    let mut alarm = pin!(tokio::time::sleep_until(Instant::now()));
    let mut received = Vec::new();
    std::future::poll_fn(|cx| {
        let mut has_new_flights = false;
        loop {
            let now = || Instant::now().into_std();
            while let Poll::Ready(Some(())) = jobs.poll_next_unpin(cx) {}
            while let Poll::Ready(Some(landed)) = flights.poll_next_unpin(cx) {
                engine.handle(now(), landed);
            }
            if has_new_flights {
                // Lets the connections write them, so that Redis works while we take in more.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            while let Poll::Ready(Some(event)) = events.poll_recv(cx) {
                engine.handle(now(), Input::Event(event));
            }
            let mail = messages.poll_recv_many(cx, &mut received, MESSAGES_PER_TURN);
            for message in received.drain(..) {
                match message {
                    Message::Engine(input) => engine.handle(now(), input),
                    Message::Store(job) => jobs.push(run_job(store, job)),
                }
            }
            let ready = engine.poll(now());
            if (mail == Poll::Ready(0) || engine.is_closing()) && engine.is_idle() {
                return Poll::Ready(());
            }
            has_new_flights = !ready.is_empty();
            let has_more = has_new_flights || matches!(mail, Poll::Ready(1..));
            flights.extend(ready.into_iter().map(|flight| fly(store, flight)));
            let deadline = engine.deadline();
            if has_more || deadline.is_some_and(|deadline| deadline <= now()) {
                continue;
            }
            let Some(deadline) = deadline.map(Instant::from_std) else { return Poll::Pending };
            // An early alarm is harmless, and cheaper than moving it for every lock.
            if alarm.is_elapsed() || deadline < alarm.deadline() {
                alarm.as_mut().reset(deadline);
            }
            std::task::ready!(alarm.as_mut().poll(cx));
        }
    })
    .await;
    // A message that raced with the end must be dropped too, or its caller would wait for ever.
    messages.close();
    while messages.recv().await.is_some() {}
}

async fn fly(store: &Store, flight: Flight) -> Input {
    let result = store.call(&flight.call).await;
    Input::Landed(flight, result)
}

async fn run_job(store: &Store, job: Job) {
    match job {
        Job::Introduce(reply) => drop(reply.send(store.introduce().await)),
        Job::Scan { prefix, limit, reply } => drop(reply.send(store.scan(&prefix, limit).await)),
    }
}
