//! Sends one call's script on one link, waits for replicas if the locker asks for that, and reads
//! the reply.

use std::time::Duration;

use redis::{Cmd, ServerError, Value};
use tokio::time::Instant;

use super::client::Redis;
use super::connect::link::Link;
use super::connect::replicas::{Wait, wait_refusal};
use super::connect::replies::{self, strange_reply};
use super::connect::socket::pipeline;
use super::script::Form;
use crate::protocol::{Acquire, Admin, Call, Error, Fault, Op, Reply, Result, Route};

/// Redis ends a `WAIT` up to 100 ms late, and a call may have two.
const WAIT_OVERRUN: Duration = Duration::from_millis(250);
/// The time allowed for each key of a call. It is generous, because it only delays the suspicion
/// that a busy connection is dead.
const TIME_PER_KEY: Duration = Duration::from_micros(30);

/// A script's reply, or the error with which the server refused or redirected it.
pub(super) type ServerReply = Result<Reply, ServerError>;

/// How a call is sent on one hop of its way.
#[derive(Clone, Copy)]
pub(super) struct Sending {
    pub(super) route: Route,
    pub(super) form: Form,
    /// The call follows an `ASK` redirect.
    pub(super) is_asking: bool,
}

impl Redis {
    /// The commands of `check` run just after the script, and their replies are returned too.
    pub(super) async fn exchange(
        &self,
        link: &Link,
        call: &Call,
        how: Sending,
        check: Vec<Cmd>,
    ) -> Result<(ServerReply, Vec<Value>), Fault> {
        let script = self.scripts.encode(call, how.route, how.form);
        let (wait, allowance) = (self.replica_wait(call), self.allowance_for(call));
        let (value, found, confirmation) = if wait.is_none() && !how.is_asking && check.is_empty() {
            (link.send(&script, allowance).await?, Vec::new(), Ok(Duration::ZERO))
        } else {
            let asking = how.is_asking.then(|| redis::cmd("ASKING"));
            let (position, commands) =
                (usize::from(how.is_asking), asking.into_iter().chain([script]).chain(check));
            // Like every rare path here, this is boxed to keep each call's future small.
            let (mut replies, confirmation) =
                Box::pin(self.exchange_several(link, (commands, position), wait, allowance))
                    .await?;
            let found = replies.split_off(position + 1);
            (replies.swap_remove(position), found, confirmation)
        };
        if let Value::ServerError(error) = value {
            return Ok((Err(error), found));
        }
        let reply = self.scripts.decode(call, &value, confirmation);
        Ok((Ok(reply.ok_or_else(|| strange_reply(&link.address))?), found))
    }

    /// Returns the replies, and whether enough replicas have the writes of the script at `position`.
    /// `WAIT` covers only the writes of its own connection, so both go by the same link.
    async fn exchange_several(
        &self,
        link: &Link,
        (commands, position): (impl Iterator<Item = Cmd>, usize),
        wait: Option<Wait>,
        allowance: Duration,
    ) -> Result<(Vec<Value>, Result<Duration>), Fault> {
        let Some(wait) = wait else {
            return Ok((link.send_all(&pipeline(commands), allowance).await?, Ok(Duration::ZERO)));
        };
        let sent = Instant::now();
        let (replies, confirmed) =
            link.send_and_wait((commands, position), wait, allowance).await?;
        let confirmed = self.check_replicas(link, wait, confirmed.map_err(|fault| fault.error()));
        Ok((replies, confirmed.map(|()| sent.elapsed().min(wait.limit))))
    }

    /// Only a refusal of `WAIT` itself is `Rejected`, because that fails a request at once.
    fn check_replicas(&self, link: &Link, wait: Wait, confirmed: Result<Value>) -> Result<()> {
        let address = &link.address;
        match confirmed? {
            count if wait.is_short(&count) => Err(Error::unreplicated()),
            Value::Int(_) => Ok(()),
            Value::ServerError(error) => Err(match self.fault_on(link, &error) {
                Fault::Rejected(_) => wait_refusal(address, &error),
                _ => Error::unavailable(format_args!(
                    "{address} answered WAIT with {}",
                    replies::quote(&error)
                )),
            }),
            _ => Err(strange_reply(address).error()),
        }
    }

    /// How long a call may go unanswered before its connection is suspected of being dead. Listing or
    /// freeing one key can involve 100,000 holders, so those calls get half the response timeout. The other
    /// half is left for another try.
    fn allowance_for(&self, call: &Call) -> Duration {
        let is_about_holders =
            |op: &Op<Admin>| matches!(op.action, Admin::Inspect | Admin::Free(_));
        match call {
            Call::Admin(ops) if ops.iter().any(is_about_holders) => {
                allowance(call.key_count()).max(self.links.dialer.response_timeout / 2)
            }
            _ => allowance(call.key_count()),
        }
    }

    /// How long a call waits for replicas, if it does. The answer must come before the response
    /// timeout, and must leave a good part of the lease. A renewal starts with a third of its lease
    /// already used. A call waits as long as its longest lease allows, and each shorter lease is
    /// then judged by the time that this took.
    fn replica_wait(&self, call: &Call) -> Option<Wait> {
        let ttl = call.longest_ttl().filter(|_| self.min_replicas > 0)?;
        let most = if call.kind().is_upkeep() { ttl / 3 } else { Acquire::time_to_replicate(ttl) };
        let timeout = self.links.dialer.response_timeout;
        let limit = most.min(timeout - WAIT_OVERRUN.clamp(timeout / 4, timeout / 4 * 3));
        Some(Wait { replicas: self.min_replicas, limit })
    }
}

/// How long a healthy server may take over a script with this many keys.
pub(super) fn allowance(key_count: usize) -> Duration {
    TIME_PER_KEY * key_count as u32
}
