//! Gets one call to the right server and back, through redirects and a flushed script cache.

use std::time::Duration;

use redis::{Cmd, Value};

use super::connect::dial::pipeline;
use super::connect::fault::{self, Refusal};
use super::connect::link::Link;
use super::names::slot_of;
use super::script::Form;
use super::{Redis, strange_reply};
use crate::Error;
use crate::store::{Action, Call, Fault, Reply, Response};

const MAX_HOPS: usize = 6;
const MAX_REPLICA_WAIT: Duration = Duration::from_millis(250);
/// Generous: it only delays suspicion of a connection that is busy with a large call.
const TIME_PER_KEY: Duration = Duration::from_micros(30);

impl Redis {
    pub(crate) async fn call(&self, call: &Call) -> Result<Response, Fault> {
        self.introduce().await?;
        let result = self.deliver(call).await;
        match &result {
            Ok(response) if joins_a_line(call, response) => self.someone_waits.notify_one(),
            Err(Fault::NotRun(_) | Fault::Unanswered(_)) => self.stale.notify_one(),
            _ => {}
        }
        result
    }

    async fn deliver(&self, call: &Call) -> Result<Response, Fault> {
        let first_key = call.ops.iter().find_map(|op| op.keys.first()).map_or("", |key| key);
        let slot = || call.slot.unwrap_or_else(|| slot_of(&self.script.names.prefix, first_key));
        let (mut address, mut form, mut asking) = (self.topology.route(&slot), Form::Hash, false);
        for _ in 0..MAX_HOPS {
            let link = self.links.get(&address).await?;
            let (reply, replicas) = self.exchange(&link, call, form, asking).await?;
            let error = match (&reply, &replicas) {
                (Value::ServerError(error), _) | (_, Some(Value::ServerError(error))) => error,
                _ => {
                    let wanted = i64::from(self.min_replicas);
                    let is_enough = |count| matches!(count, Value::Int(count) if count >= wanted);
                    let response = self.script.decode(call, &reply, replicas.is_none_or(is_enough));
                    return response.ok_or_else(|| strange_reply(&address));
                }
            };
            let follow = |to: &str, moved| {
                self.topology.follow(&address, to, moved).map_err(Fault::Rejected)
            };
            match fault::of_reply(&address, error) {
                Refusal::NoScript => form = Form::Source,
                Refusal::Ask(to) => (address, asking) = (follow(&to, None)?, true),
                Refusal::Moved(to) => {
                    (address, asking) = (follow(&to, Some(slot()))?, false);
                    self.stale.notify_one();
                }
                Refusal::Demoted(fault) => {
                    // The name may lead to the new primary by now.
                    link.close();
                    return Err(fault);
                }
                Refusal::Other(fault) => return Err(fault),
            }
        }
        Err(Fault::NotRun(Error::unavailable("the cluster's nodes keep redirecting to each other")))
    }

    /// The script's reply, and `WAIT`'s if there is one. `WAIT` covers only its own connection's
    /// writes, so the two are always sent together.
    async fn exchange(
        &self,
        link: &Link,
        call: &Call,
        form: Form,
        asking: bool,
    ) -> Result<(Value, Option<Value>), Fault> {
        let script = self.script.encode(call, form);
        let allowance = TIME_PER_KEY * call.key_count() as u32;
        let wait = self.replica_wait(call);
        if wait.is_none() && !asking {
            return Ok((link.send(&script, allowance).await?, None));
        }
        let wait_command = |wait: Duration| {
            redis::cmd("WAIT").arg((self.min_replicas, wait.as_millis() as u64)).take()
        };
        let commands: [Option<Cmd>; 3] =
            [asking.then(|| redis::cmd("ASKING")), Some(script), wait.map(wait_command)];
        let pipeline = pipeline(commands.into_iter().flatten());
        let replies = link.send_all(&pipeline, allowance + wait.unwrap_or_default()).await?;
        let mut replies = replies.into_iter().skip(asking.into());
        Ok((replies.next().unwrap_or(Value::Nil), replies.next()))
    }

    /// `WAIT` blocks its connection, renewals included, so it gets only a small part of the lease.
    fn replica_wait(&self, call: &Call) -> Option<Duration> {
        let ttl = call
            .ops
            .iter()
            .filter(|_| self.min_replicas > 0)
            .filter_map(|op| op.action.ttl())
            .min()?;
        Some(
            (ttl / 10)
                .min(self.links.dialer.response_timeout / 4)
                .clamp(Duration::from_millis(1), MAX_REPLICA_WAIT),
        )
    }
}

fn joins_a_line(call: &Call, response: &Response) -> bool {
    call.ops.iter().zip(&response.replies).any(|(op, reply)| {
        matches!(
            (&op.action, reply),
            (Action::Stand(Some(_)), _)
                | (Action::Acquire { queue: true, .. }, Reply::Refused { .. })
        )
    })
}
