//! Gets one call to the right server and back, through redirects and a flushed script cache.

use std::time::Duration;

use redis::{Cmd, ServerError, Value};
use tokio::time::Instant;

use super::client::Redis;
use super::connect::link::Link;
use super::connect::links::Use;
use super::connect::replicas::{Wait, wait_refusal};
use super::connect::replies::{self, Meaning, strange_reply};
use super::connect::roster::ObservedIncarnation;
use super::connect::socket::pipeline;
use super::script::Form;
use crate::protocol::{
    Acquire, Call, Error, Fault, Reply, Result, Route, SetRow, Verdict, slot_of,
};

const MAX_HOPS: usize = 6;
/// Redis ends a `WAIT` up to 100 ms late, and a call may have two.
const WAIT_OVERRUN: Duration = Duration::from_millis(250);
/// The time allowed for each key of a call. It is generous, because it only delays the suspicion
/// that a busy connection is dead.
const TIME_PER_KEY: Duration = Duration::from_micros(30);

impl Redis {
    pub(super) async fn send(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        self.introduce().await?;
        let result = self.deliver(call, route).await;
        match &result {
            Ok(reply) if sets_a_row(call, reply) => _ = self.has_waited.send_replace(true),
            Err(fault) if fault.is_outage() => self.stale.notify_one(),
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
            let incarnation = link.incarnation.map(ObservedIncarnation::incarnation);
            let short = match call {
                Call::Heartbeat(ops) => Some(Box::pin(self.shorten_heartbeat(&link, ops)).await?),
                _ => None,
            };
            let call = short.as_ref().unwrap_or(call);
            let script = self.scripts.encode(call, route, form);
            let (value, confirmation) = self.exchange(&link, call, script, asking).await?;
            let Value::ServerError(error) = &value else {
                let reply = self.scripts.decode(call, &value, confirmation);
                return reply
                    .map(|reply| Reply { incarnation, ..reply })
                    .ok_or_else(|| strange_reply(&address));
            };
            let follow = |moved| {
                let to = replies::destination(error);
                self.topology.follow(&address, to, moved).map_err(Fault::Rejected)
            };
            match replies::meaning(error) {
                Meaning::NoScript => form = Form::Source,
                Meaning::Ask => (address, asking) = (follow(None)?, true),
                Meaning::Moved => {
                    (address, asking) = (follow(Some(slot()))?, false);
                    self.stale.notify_one();
                }
                Meaning::WrongType => {
                    return Err(Box::pin(self.name_bad_helper(&link, route)).await);
                }
                Meaning::CounterFull => return Err(self.name_full_counter(route)),
                _ => return Err(self.fault_on(&link, error)),
            }
        }
        Err(Fault::NotRun(Error::unavailable("the cluster's nodes keep redirecting to each other")))
    }

    /// Turns an error reply into a fault. It closes the link if a new one may do better: the host
    /// name may lead to the new primary by now, or the login may have expired.
    pub(super) fn fault_on(&self, link: &Link, error: &ServerError) -> Fault {
        let (meaning, fault) = (replies::meaning(error), replies::fault(&link.address, error));
        if matches!(meaning, Meaning::Demoted | Meaning::NeedsLogin) {
            link.close();
        }
        match meaning {
            Meaning::NeedsLogin => self.links.dialer.greeting.credentials.refused(fault.error()),
            _ => fault,
        }
    }

    /// Returns the script's reply, and whether enough replicas have its writes. `WAIT` covers only
    /// the writes of its own connection, so both go by the same link.
    async fn exchange(
        &self,
        link: &Link,
        call: &Call,
        script: Cmd,
        asking: bool,
    ) -> Result<(Value, Result<Duration>), Fault> {
        let allowance = TIME_PER_KEY * call.keys().count() as u32;
        let wait = self.replica_wait(call);
        if wait.is_none() && !asking {
            return Ok((link.send(&script, allowance).await?, Ok(Duration::ZERO)));
        }
        // Like every rare path here, this is boxed to keep each call's future small.
        Box::pin(self.exchange_several(link, script, wait, asking, allowance)).await
    }

    async fn exchange_several(
        &self,
        link: &Link,
        script: Cmd,
        wait: Option<Wait>,
        asking: bool,
        allowance: Duration,
    ) -> Result<(Value, Result<Duration>), Fault> {
        let commands = asking.then(|| redis::cmd("ASKING")).into_iter().chain([script]);
        let Some(wait) = wait else {
            let mut replies = link.send_all(&pipeline(commands), allowance).await?;
            return Ok((replies.pop().unwrap_or(Value::Nil), Ok(Duration::ZERO)));
        };
        let sent = Instant::now();
        let (reply, confirmed) = link.send_and_wait(commands, wait, allowance).await?;
        let confirmed = self.check_replicas(link, wait, confirmed.map_err(|fault| fault.error()));
        Ok((reply, confirmed.map(|()| sent.elapsed().min(wait.limit))))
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

    fn name_full_counter(&self, route: Route) -> Fault {
        let [_, counter] = self.scripts.names.helpers(route.slot);
        Fault::Rejected(Error::rejected(format_args!(
            "the fence counter has been set so high that fences cannot grow; delete the key \"{}\", \
             and fences start again from the server's clock",
            counter.escape_ascii()
        )))
    }

    /// The error for a helper key of the wrong type. Redis does not say which helper it was, so one
    /// of the two is tried.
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
