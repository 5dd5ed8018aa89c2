//! Gets one call to the right server and back, through redirects and a flushed script cache.

use std::time::Duration;

use redis::{Cmd, Value};

use super::connect::dial::pipeline;
use super::connect::fault::{self, Remedy};
use super::connect::link::Link;
use super::connect::links::Use;
use super::connect::replicas::Wait;
use super::script::Form;
use super::{Redis, strange_reply};
use crate::Error;
use crate::store::{Call, Fault, Reply, Route, SetRow, Verdict, slot_of};

const MAX_HOPS: usize = 6;
const MAX_REPLICA_WAIT: Duration = Duration::from_millis(250);
/// Generous: it only delays suspicion of a connection that is busy with a large call.
const TIME_PER_KEY: Duration = Duration::from_micros(30);

impl Redis {
    pub(crate) async fn call(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        self.introduce().await?;
        let result = self.deliver(call, route).await;
        match &result {
            Ok(reply) if sets_a_row(call, reply) => _ = self.has_waited.send_replace(true),
            Err(Fault::NotRun(_) | Fault::Unanswered(_)) => self.stale.notify_one(),
            _ => {}
        }
        result
    }

    async fn deliver(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        let first_key = call.keys().next().map_or("", |key| key);
        let slot = || route.slot.unwrap_or_else(|| slot_of(&self.scripts.names.prefix, first_key));
        let (mut address, mut form, mut asking) = (self.topology.route(&slot), Form::Hash, false);
        let purpose = if call.kind().is_upkeep() { Use::Upkeep } else { Use::Work };
        for _ in 0..MAX_HOPS {
            let link = self.links.get(&address, purpose).await?;
            let short = match call {
                Call::Beat(ops) => Some(Box::pin(self.shorten_beat(&link, ops)).await?),
                _ => None,
            };
            let call = short.as_ref().unwrap_or(call);
            let script = self.scripts.encode(call, route, form);
            let (value, replicas) = self.exchange(&link, call, script, asking).await?;
            let error = match (&value, &replicas) {
                (Value::ServerError(error), _) | (_, Some(Value::ServerError(error))) => error,
                _ => {
                    let wanted = i64::from(self.min_replicas);
                    let is_enough = |count| matches!(count, Value::Int(count) if count >= wanted);
                    let reply = self.scripts.decode(call, &value, replicas.is_none_or(is_enough));
                    return reply.ok_or_else(|| strange_reply(&address));
                }
            };
            let follow = |to: &str, moved| {
                self.topology.follow(&address, to, moved).map_err(Fault::Rejected)
            };
            match fault::of_reply(&address, error) {
                Remedy::NoScript => form = Form::Source,
                Remedy::Ask(to) => (address, asking) = (follow(&to, None)?, true),
                Remedy::Moved(to) => {
                    (address, asking) = (follow(&to, Some(slot()))?, false);
                    self.stale.notify_one();
                }
                Remedy::Demoted(fault) => {
                    // The name may lead to the new primary by now.
                    link.close();
                    return Err(fault);
                }
                Remedy::WrongType => return Err(self.name_bad_helper(&link, route).await),
                // The error is `WAIT`'s, and the script has run.
                Remedy::Other(Fault::NotRun(error)) if !matches!(value, Value::ServerError(_)) => {
                    return Err(Fault::Unanswered(error));
                }
                Remedy::Other(fault) => return Err(fault),
            }
        }
        Err(Fault::NotRun(Error::unavailable("the cluster's nodes keep redirecting to each other")))
    }

    /// The script's reply, and `WAIT`'s if there is one. `WAIT` covers only its own connection's
    /// writes, so the two always go by the same link.
    async fn exchange(
        &self,
        link: &Link,
        call: &Call,
        script: Cmd,
        asking: bool,
    ) -> Result<(Value, Option<Value>), Fault> {
        let allowance = TIME_PER_KEY * call.keys().count() as u32;
        let wait = self.replica_wait(call);
        if wait.is_none() && !asking {
            return Ok((link.send(&script, allowance).await?, None));
        }
        let commands = asking.then(|| redis::cmd("ASKING")).into_iter().chain([script]);
        let Some(wait) = wait else {
            let mut replies = link.send_all(&pipeline(commands), allowance).await?;
            return Ok((replies.pop().unwrap_or(Value::Nil), None));
        };
        let (reply, confirmed) = link.send_and_wait(commands, wait, allowance).await?;
        Ok((reply, Some(confirmed)))
    }

    /// `WAIT` blocks its connection, so it gets only a small part of the lease.
    fn replica_wait(&self, call: &Call) -> Option<Wait> {
        let ttl = call.shortest_ttl().filter(|_| self.min_replicas > 0)?;
        let limit = (ttl / 10)
            .min(self.links.dialer.response_timeout / 4)
            .clamp(Duration::from_millis(1), MAX_REPLICA_WAIT);
        Some(Wait { replicas: self.min_replicas, limit })
    }

    /// Redis does not say which key had the wrong type, so one of the two is tried.
    async fn name_bad_helper(&self, link: &Link, route: Route) -> Fault {
        let [queues, fence] = self.scripts.names.helpers(route.slot);
        let read = redis::cmd("HMGET").arg((&queues, "")).take();
        let (name, kind) = match link.send(&read, Duration::ZERO).await {
            Ok(Value::ServerError(_)) => (queues, "a hash"),
            Ok(_) => (fence, "a string"),
            Err(fault) => return fault,
        };
        Fault::Rejected(Error::rejected(format_args!(
            "batchlock needs the key \"{}\" to be {kind}, but it has another type; \
             delete it, or give the locker another prefix",
            name.escape_ascii()
        )))
    }
}

fn sets_a_row(call: &Call, reply: &Reply) -> bool {
    let Call::Lock { rows, acquires, .. } = call else { return false };
    let mut acquired = acquires.iter().rev().zip(reply.verdicts.iter().rev());
    rows.iter().any(|op| matches!(op.action, SetRow::Post(_)))
        || acquired.any(|(op, it)| op.action.enqueue && matches!(it, Verdict::Refused { .. }))
}
