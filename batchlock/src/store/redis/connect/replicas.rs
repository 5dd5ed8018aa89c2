//! Waits for replicas. `WAIT` blocks its connection, and covers all that was written on it before.
//! So a link has one in flight, and the calls that are answered meanwhile share the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use redis::{Cmd, Value};
use tokio::sync::Mutex;

use super::dial::pipeline;
use super::link::Link;
use crate::store::Fault;

#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub(crate) replicas: u32,
    pub(crate) limit: Duration,
}

#[derive(Default)]
pub(super) struct Waits {
    /// How many calls have been answered that need a later `WAIT`.
    answered: AtomicU64,
    /// How many of those the latest covered, and its reply. It is locked while one is in flight.
    latest: Mutex<Option<(u64, Result<Value, Fault>)>>,
}

impl Link {
    /// The reply to the last of `commands`, and that of a `WAIT` that covers it.
    pub(crate) async fn send_and_wait(
        &self,
        commands: impl Iterator<Item = Cmd>,
        Wait { replicas, limit }: Wait,
        allowance: Duration,
    ) -> Result<(Value, Value), Fault> {
        let Waits { answered, latest } = &self.waits;
        let wait = redis::cmd("WAIT").arg((replicas, limit.as_millis() as u64)).take();
        let last = |replies: &mut Vec<Value>| replies.pop().unwrap_or(Value::Nil);
        if let Ok(_in_flight) = latest.try_lock() {
            let both = pipeline(commands.chain([wait]));
            let replies = &mut self.send_all(&both, allowance + limit).await?;
            let confirmed = last(replies);
            return Ok((last(replies), confirmed));
        }
        let reply = last(&mut self.send_all(&pipeline(commands), allowance).await?);
        let number = answered.fetch_add(1, Relaxed);
        let confirmed = match &mut *latest.lock().await {
            Some((covered, confirmed)) if number < *covered => confirmed.clone(),
            stale => {
                stale.insert((answered.load(Relaxed), self.send(&wait, limit).await)).1.clone()
            }
        };
        Ok((reply, confirmed?))
    }
}
