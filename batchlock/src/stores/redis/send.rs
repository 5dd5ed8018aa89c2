//! Gets one call to the right server and back, through redirects and a flushed script cache.

use std::time::Duration;

use redis::{ServerError, Value};

use super::client::Redis;
use super::connect::link::Link;
use super::connect::links::Use;
use super::connect::replies::{self, Meaning};
use super::exchange::Sending;
use super::script::Form;
use crate::protocol::{Call, Error, Fault, Reply, Result, Route, SetRow, Verdict, slot_of};

const MAX_HOPS: usize = 6;
const SHARE_RIGHTS: &str = "shared keys, permits and rates need the ACL rights \
                            +zadd +zrem +zrange +zscore +zcard";

impl Redis {
    pub(super) async fn send(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        self.introduce().await?;
        self.note_long_leases(call);
        let lengthened = self.allow_for_clocks(call)?;
        let result = self.deliver(lengthened.as_ref().unwrap_or(call), route).await;
        match &result {
            Ok(reply) if sets_a_row(call, reply) => _ = self.has_waited.send_replace(true),
            Err(fault) if fault.is_outage() => self.stale.notify_one(),
            _ => {}
        }
        result
    }

    async fn deliver(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        let first_key = || call.keys().next().map_or("", |key| key);
        let slot =
            || route.slot.unwrap_or_else(|| slot_of(&self.scripts.names.prefix, first_key()));
        let (mut address, mut form, mut is_asking) =
            (self.topology.route(&slot), Form::Hash, false);
        let purpose = if call.kind().is_upkeep() { Use::Upkeep } else { Use::Work };
        for _ in 0..MAX_HOPS {
            let link = self.links.get(&address, purpose).await?;
            let short = match call {
                Call::Heartbeat(ops) => Some(Box::pin(self.shorten_heartbeat(&link, ops)).await?),
                _ => None,
            };
            let call = short.as_ref().unwrap_or(call);
            let error =
                &match self.supervise(&link, call, Sending { route, form, is_asking }).await? {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
            let follow = |moved| {
                let to = replies::destination(error);
                self.topology.follow(&address, to, moved).map_err(Fault::Rejected)
            };
            match replies::meaning(error) {
                Meaning::NoScript => {
                    // Behind a proxy, this may be the only sign of a restart.
                    link.visits.doubt();
                    form = Form::Source;
                }
                Meaning::Ask => (address, is_asking) = (follow(None)?, true),
                Meaning::Moved => {
                    (address, is_asking) = (follow(Some(slot()))?, false);
                    self.stale.notify_one();
                }
                Meaning::WrongType => {
                    return Err(Box::pin(self.name_bad_helper(&link, route)).await);
                }
                Meaning::CounterFull => return Err(self.name_full_counter(route)),
                Meaning::Denied if call.has_shares() => {
                    let error = self.fault_on(&link, error).error();
                    return Err(Fault::Rejected(error.with_context(SHARE_RIGHTS)));
                }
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
    let Call::Lock { rows, .. } = call else { return false };
    let has_posted = |it| matches!(it, &Verdict::Posted | &Verdict::Refused { has_row: true, .. });
    rows.iter().any(|op| matches!(op.action, SetRow::Post(_)))
        || reply.verdicts.iter().any(has_posted)
}
