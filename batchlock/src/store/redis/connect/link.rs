//! One connection, and the watch that ends it when it goes silent.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, RedisError, Value};
use tokio::sync::Notify;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::dial::Dialer;
use super::greeting::say_hello;
use super::replicas::Waits;
use super::roll::Seen;
use super::url::Address;
use crate::Error;
use crate::store::Fault;

/// The longest that calls go unanswered before the connection comes under suspicion.
const MAX_PATIENCE: Duration = Duration::from_millis(200);

pub(crate) struct Link {
    pub(crate) address: Address,
    pub(crate) seen: Option<Seen>,
    connection: MultiplexedConnection,
    shared: Arc<Shared>,
    pub(super) waits: Waits,
    /// Its one task ends when the link is dropped.
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    traffic: Mutex<Traffic>,
    call_sent: Notify,
    /// Why the connection ended, or is about to.
    ended: Mutex<Option<String>>,
    close: Notify,
}

#[derive(Default)]
struct Traffic {
    pending: usize,
    finished: u64,
    /// How long the pending calls may take on a healthy server.
    allowance: Duration,
}

/// Counts one call as pending, until it is answered or dropped.
struct Pending<'a>(&'a Shared, Duration);

impl Link {
    pub(crate) async fn open(
        dialer: Arc<Dialer>,
        address: Address,
        on_end: impl FnOnce(String) + Send + 'static,
    ) -> Result<Self, Fault> {
        let (connection, mut run, seen) = dialer.connect(&address).await?;
        let shared = Arc::new(Shared::default());
        let mut task = JoinSet::new();
        task.spawn({
            let (shared, address) = (shared.clone(), address.clone());
            async move {
                let reason = tokio::select! {
                    biased;
                    () = &mut run => format!("the connection to {address} closed"),
                    () = shared.close.notified() => format!("{address} can no longer be used"),
                    () = shared.silence(&dialer, &address) => format!("no answer from {address}"),
                };
                shared.ended.lock().replace(reason.clone());
                on_end(reason);
            }
        });
        Ok(Self { address, seen, connection, shared, waits: Waits::default(), _task: task })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.shared.ended.lock().is_none()
    }

    /// Fails the calls in flight.
    pub(crate) fn close(&self) {
        self.shared.ended.lock().get_or_insert_default();
        self.shared.close.notify_one();
    }

    pub(crate) async fn send(&self, command: &Cmd, allowance: Duration) -> Result<Value, Fault> {
        let (_pending, mut connection) =
            (Pending::new(&self.shared, allowance), self.connection.clone());
        connection.send_packed_command(command).await.map_err(|error| self.unanswered(&error))
    }

    pub(crate) async fn send_all(
        &self,
        pipeline: &Pipeline,
        allowance: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let (_pending, mut connection) =
            (Pending::new(&self.shared, allowance), self.connection.clone());
        let replies = connection.send_packed_commands(pipeline, 0, pipeline.len()).await;
        replies.map_err(|error| self.unanswered(&error))
    }

    fn unanswered(&self, error: &RedisError) -> Fault {
        let reason = self.shared.ended.lock().clone().filter(|reason| !reason.is_empty());
        let broke = || format!("the connection to {} broke: {error}", self.address);
        Fault::Unanswered(Error::unavailable(reason.unwrap_or_else(broke)))
    }
}

impl Shared {
    /// Resolves when the connection has gone silent. It sleeps while there are no calls, and
    /// needs no timer for each call.
    async fn silence(&self, dialer: &Dialer, address: &Address) {
        let patience = MAX_PATIENCE.min(dialer.response_timeout / 8);
        loop {
            self.call_pending().await;
            let (since, finished) = (Instant::now(), self.traffic.lock().finished);
            let is_quiet = || {
                let traffic = self.traffic.lock();
                traffic.pending > 0 && traffic.finished == finished
            };
            sleep(patience).await;
            let mut probe_time = patience;
            while is_quiet() {
                let allowance = self.traffic.lock().allowance;
                if since.elapsed() >= dialer.response_timeout {
                    return;
                }
                if since.elapsed() < allowance {
                    sleep(patience / 4).await;
                    continue;
                }
                // A slow server or network delays a new connection too. If that one is answered
                // first, with time to spare, the fault is this connection's.
                let began = Instant::now();
                let probe = timeout(probe_time, dialer.knock(address, say_hello)).await;
                let is_reachable = matches!(probe, Ok(Ok(_)));
                sleep(if is_reachable { began.elapsed() + patience / 4 } else { patience }).await;
                // If this thread was held up, an answer may have been read and not yet counted.
                yield_now().await;
                if is_reachable && since.elapsed() > patience + allowance && is_quiet() {
                    return;
                }
                probe_time =
                    (2 * probe_time).min(dialer.response_timeout.saturating_sub(since.elapsed()));
            }
        }
    }

    /// A notice may be left from a call that has been answered since.
    async fn call_pending(&self) {
        while self.traffic.lock().pending == 0 {
            self.call_sent.notified().await;
        }
    }
}

impl<'a> Pending<'a> {
    fn new(shared: &'a Shared, allowance: Duration) -> Self {
        let mut traffic = shared.traffic.lock();
        traffic.pending += 1;
        traffic.allowance += allowance;
        shared.call_sent.notify_one();
        Self(shared, allowance)
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let mut traffic = self.0.traffic.lock();
        traffic.pending -= 1;
        traffic.finished += 1;
        traffic.allowance -= self.1;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn silence_is_not_timed_from_a_call_that_has_been_answered() {
        let shared = Shared::default();
        drop(Pending::new(&shared, Duration::ZERO));
        let mut watch = Box::pin(shared.call_pending());
        assert!(watch.as_mut().now_or_never().is_none());
        let _next = Pending::new(&shared, Duration::ZERO);
        assert!(watch.now_or_never().is_some());
    }
}
