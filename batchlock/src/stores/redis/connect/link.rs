//! A *link* is one connection, with a task that ends it when it goes silent.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::future::RemoteHandle;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisError, Value};
use tokio::sync::Notify;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::address::Address;
use super::dial::Dialer;
use super::greeting::say_hello;
use super::visits::Visits;
use crate::protocol::{Error, Fault, Result};

/// The longest that calls go unanswered before the connection is suspected of being dead.
const MAX_PATIENCE: Duration = Duration::from_millis(200);

pub(crate) struct Link {
    /// The future that runs the connection. It is dropped first, so that it reports no end.
    _task: RemoteHandle<()>,
    pub(crate) address: Address,
    pub(crate) visits: Visits,
    connection: MultiplexedConnection,
    health: Arc<Health>,
    pub(super) waits: Waits,
}

#[derive(Default)]
struct Health {
    activity: Mutex<Activity>,
    call_sent: Notify,
    /// Why the connection ended, or is about to.
    ended: Mutex<Option<String>>,
    close: Notify,
}

#[derive(Default)]
struct Activity {
    pending: usize,
    finished: u64,
    /// How long the pending calls may take on a healthy server.
    allowance: Duration,
}

#[derive(Default)]
pub(super) struct Waits {
    /// How many calls that need a later `WAIT` have been answered.
    pub(super) answered: AtomicU64,
    /// How many of those calls the latest `WAIT` covered, and its reply. It is locked while a
    /// `WAIT` is in flight.
    pub(super) latest: tokio::sync::Mutex<Option<(u64, Result<Value, Fault>)>>,
}

/// Counts one call as pending, until it is answered or dropped.
struct CallInFlight<'a>(&'a Health, Duration);

impl Link {
    /// If callers wait on the link, its socket `roams` to their runtime.
    pub(crate) async fn open(
        dialer: Arc<Dialer>,
        address: Address,
        roams: bool,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Self, Fault> {
        let (connection, mut run) = dialer.connect(&address).await?;
        if roams {
            run = Box::pin(dialer.roaming.with_its_socket(run));
        }
        let (health, mut silence) = (Arc::new(Health::default()), JoinSet::new());
        silence.spawn({
            let (health, dialer, address) = (health.clone(), dialer.clone(), address.clone());
            async move { health.silence(&dialer, &address).await }
        });
        let task = dialer.roaming.spawn({
            let (health, address) = (health.clone(), address.clone());
            async move {
                let reason = tokio::select! {
                    biased;
                    () = &mut run => format!("the connection to {address} closed"),
                    () = health.close.notified() => format!("{address} can no longer be used"),
                    _ = silence.join_next() => format!("no answer from {address}"),
                };
                health.ended.lock().replace(reason.clone());
                on_end(reason);
            }
        });
        let (visits, waits) = Default::default();
        Ok(Self { address, visits, connection, health, waits, _task: task })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.health.ended.lock().is_none()
    }

    /// Closes the link, which fails the calls in flight.
    pub(crate) fn close(&self) {
        self.health.ended.lock().get_or_insert_default();
        self.health.close.notify_one();
    }

    pub(crate) async fn send(&self, command: &Cmd, allowance: Duration) -> Result<Value, Fault> {
        let (_pending, mut connection) =
            (CallInFlight::new(&self.health, allowance), self.connection.clone());
        connection.send_packed_command(command).await.map_err(|error| self.unanswered(&error))
    }

    pub(crate) async fn send_all(
        &self,
        pipeline: &Pipeline,
        allowance: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let (_pending, mut connection) =
            (CallInFlight::new(&self.health, allowance), self.connection.clone());
        let replies = connection.send_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.map_err(|error| self.unanswered(&error))
    }

    fn unanswered(&self, error: &RedisError) -> Fault {
        let reason = self.health.ended.lock().clone().filter(|reason| !reason.is_empty());
        let broke = || format!("the connection to {} broke: {error}", self.address);
        Fault::Unanswered(Error::unavailable(reason.unwrap_or_else(broke)))
    }
}

impl Health {
    /// Resolves when the connection has gone silent. It sleeps while there are no calls, and
    /// needs no timer for each call.
    async fn silence(&self, dialer: &Dialer, address: &Address) {
        let patience = MAX_PATIENCE.min(dialer.response_timeout / 8);
        loop {
            self.call_pending().await;
            let (since, finished) = (Instant::now(), self.activity.lock().finished);
            let is_quiet = || {
                let activity = self.activity.lock();
                activity.pending > 0 && activity.finished == finished
            };
            sleep(patience).await;
            let mut knock_time = patience;
            while is_quiet() {
                let allowance = self.activity.lock().allowance;
                if since.elapsed() >= dialer.response_timeout {
                    return;
                }
                if since.elapsed() < allowance {
                    sleep(patience / 4).await;
                    continue;
                }
                // A slow server or network would delay a new connection too. So if a new one is
                // answered first, with time to spare, the fault is in this connection.
                let began = Instant::now();
                let knock = timeout(knock_time, dialer.knock(address, say_hello)).await;
                let is_reachable = matches!(knock, Ok(Ok(_)));
                sleep(if is_reachable { began.elapsed() + patience / 4 } else { patience }).await;
                // If this thread was held up, an answer may have been read and not yet counted.
                yield_now().await;
                if is_reachable && since.elapsed() > patience + allowance && is_quiet() {
                    return;
                }
                knock_time =
                    (2 * knock_time).min(dialer.response_timeout.saturating_sub(since.elapsed()));
            }
        }
    }

    /// Waits until a call is pending. It loops, because a notification may be left over from a call
    /// that has since been answered.
    async fn call_pending(&self) {
        while self.activity.lock().pending == 0 {
            self.call_sent.notified().await;
        }
    }
}

impl<'a> CallInFlight<'a> {
    fn new(health: &'a Health, allowance: Duration) -> Self {
        let mut activity = health.activity.lock();
        activity.pending += 1;
        activity.allowance += allowance;
        health.call_sent.notify_one();
        Self(health, allowance)
    }
}

impl Drop for CallInFlight<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.pending -= 1;
        activity.finished += 1;
        activity.allowance -= self.1;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn silence_is_not_timed_from_a_call_that_has_been_answered() {
        let health = Health::default();
        drop(CallInFlight::new(&health, Duration::ZERO));
        let mut watch = Box::pin(health.call_pending());
        assert!(watch.as_mut().now_or_never().is_none());
        let _next = CallInFlight::new(&health, Duration::ZERO);
        assert!(watch.now_or_never().is_some());
    }
}
