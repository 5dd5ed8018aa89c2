//! Waits for replicas. `WAIT` blocks its connection, and covers everything that was written on it
//! before. So a link has one `WAIT` in flight, and the calls that are answered meanwhile share the
//! next.
//!
//! A `WAIT` that is sent together with its script is brief, because the link may turn out to be
//! dead. Any later one takes all the time that is left. Many short ones would never catch up with a
//! replica that lags, because each waits for the latest write.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::{Cmd, ServerError, Value};
use tokio::time::Instant;

use super::address::Address;
use super::link::{Link, Waits};
use super::replies;
use super::socket::pipeline;
use crate::protocol::{Error, Fault, Result};

const MAX_BRIEF: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub(crate) replicas: u32,
    pub(crate) limit: Duration,
}

impl Wait {
    pub(crate) fn command(self) -> Cmd {
        // A limit of 0 would mean no limit.
        redis::cmd("WAIT").arg((self.replicas, self.limit.as_millis().max(1) as u64)).take()
    }

    pub(crate) fn is_short(self, reply: &Value) -> bool {
        matches!(reply, Value::Int(count) if *count < self.replicas.into())
    }
}

pub(crate) fn wait_refusal(address: &Address, error: &ServerError) -> Error {
    Error::rejected(format_args!(
        "min_replicas needs the command WAIT, and the ACL right +wait, but {address} answered {}",
        replies::quote(error)
    ))
}

impl Link {
    /// Returns the replies to `commands`, and the reply to a `WAIT` that covers them. If the one at
    /// `position` gets an error, there is nothing to wait for.
    pub(crate) async fn send_and_wait(
        &self,
        (commands, position): (impl Iterator<Item = Cmd>, usize),
        wait: Wait,
        allowance: Duration,
    ) -> Result<(Vec<Value>, Result<Value, Fault>), Fault> {
        let give_up_at = Instant::now() + wait.limit;
        let brief = Wait { limit: MAX_BRIEF.min(wait.limit / 8), ..wait };
        let has_run = |replies: &[Value]| replies::error_of(&replies[position]).is_none();
        let (replies, mut confirmed) = if let Ok(_in_flight) = self.waits.latest.try_lock() {
            let all = pipeline(commands.chain([brief.command()]));
            let mut replies = self.send_all(&all, allowance + brief.limit).await?;
            let confirmed = replies.pop().unwrap_or(Value::Nil);
            (replies, Ok(confirmed))
        } else {
            let replies = self.send_all(&pipeline(commands), allowance).await?;
            if !has_run(&replies) {
                return Ok((replies, Ok(Value::Nil)));
            }
            (replies, self.join_wait(brief, give_up_at).await)
        };
        // The shared `WAIT` may have been sent for a call with less time, so this call may need
        // another.
        while has_run(&replies)
            && confirmed.as_ref().is_ok_and(|count| wait.is_short(count))
            && Instant::now() < give_up_at
        {
            confirmed = self.join_wait(brief, give_up_at).await;
        }
        Ok((replies, confirmed))
    }

    /// Returns the reply to the next `WAIT` that is sent. If this call sends it, it lasts at least
    /// as long as `least`.
    async fn join_wait(&self, least: Wait, give_up_at: Instant) -> Result<Value, Fault> {
        let Waits { answered, latest } = &self.waits;
        let number = answered.fetch_add(1, Relaxed);
        match &mut *latest.lock().await {
            Some((covered, confirmed)) if number < *covered => confirmed.clone(),
            stale => {
                let wait = Wait { limit: least.limit.max(give_up_at - Instant::now()), ..least };
                let covered = answered.load(Relaxed);
                stale.insert((covered, self.send(&wait.command(), wait.limit).await)).1.clone()
            }
        }
    }
}
