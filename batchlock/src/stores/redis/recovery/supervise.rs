//! Runs one call under its primary's standing: leases are restored before it, acquires are withheld
//! from it, and its grants are checked after it.
//!
//! Between faults this adds no round trip. A check travels behind the script, in the same write.

use std::sync::Arc;
use std::time::Instant;

use redis::{Cmd, Value};

use super::visit::marker_text;
use crate::protocol::{Call, Error, Fault, Reply, Route, Verdict};
use crate::stores::recovery::{Restoration, Standing};
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::info::{ServerInfo, evictions};
use crate::stores::redis::connect::link::Link;
use crate::stores::redis::connect::replies::{self, Meaning, strange_reply};
use crate::stores::redis::connect::visits::Visit;
use crate::stores::redis::exchange::{Sending, ServerReply, allowance};
use crate::stores::redis::script::Form;
use crate::support::events;

impl Redis {
    pub(crate) async fn supervise(
        &self,
        link: &Link,
        call: &Call,
        how: Sending,
    ) -> Result<ServerReply, Fault> {
        if !Standing::matters_to(call) || !self.await_handover(&link.address, call).await? {
            return Ok(self.exchange(link, call, how, Vec::new()).await?.0);
        }
        loop {
            let before = self.standing(link).await?;
            let mut reply = match self.run_under(before.as_ref(), link, call, how).await? {
                Ok(reply) => reply,
                redirect => return Ok(redirect),
            };
            if misses_a_good_lease(call, &reply) && Box::pin(self.has_changed(link, before)).await?
            {
                continue;
            }
            if reply.verdicts.iter().any(|verdict| !matches!(verdict, Verdict::Paused { .. })) {
                self.require_endorsement(&link.address, call, &mut reply).await;
            }
            return Ok(Ok(reply));
        }
    }

    async fn run_under(
        &self,
        before: Option<&(Arc<Visit>, Standing)>,
        link: &Link,
        call: &Call,
        how: Sending,
    ) -> Result<ServerReply, Fault> {
        let (now, mut screened, mut check) = (Instant::now(), None, Vec::new());
        if let Some((visit, standing)) = before {
            if let Some(restoration) = standing.restoration(call, &self.scripts.identity, now) {
                Box::pin(self.restore(link, &restoration, how.route)).await?;
            }
            screened = standing.screen(call);
            if screened.as_ref().unwrap_or(call).has_acquires() {
                check = self.check_for(visit, standing.is_old(now));
            }
        }
        let (mut reply, found) = match screened.as_ref() {
            Some(rest) if rest.keys().next().is_none() => (Reply::new(Vec::new()), Vec::new()),
            rest => match self.exchange(link, rest.unwrap_or(call), how, check).await? {
                (Ok(reply), found) => (reply, found),
                (redirect, _) => return Ok(redirect),
            },
        };
        if let Some((visit, standing)) = before {
            if screened.is_some() {
                standing.complete(call, &mut reply, &link.address, now);
            }
            reply.incarnation = Some(standing.incarnation(now));
            if self.passes(visit, &found, now) {
                return Ok(Ok(reply));
            }
        }
        if call.has_acquires() {
            Box::pin(self.judge_again(link, (call, now), &mut reply)).await?;
        }
        Ok(Ok(reply))
    }

    /// The commands that must follow a grant, to show that nothing was forgotten before it.
    fn check_for(&self, visit: &Visit, is_old: bool) -> Vec<Cmd> {
        if is_old {
            vec![redis::cmd("MGET").arg(&visit.marker_name).take(), redis::cmd("INFO")]
        } else if visit.info.can_evict && self.recovery.settings.minds_eviction() {
            vec![redis::cmd("INFO").arg("stats").take()]
        } else {
            Vec::new()
        }
    }

    /// Whether the replies to a check, which was `sent` then, show the server as the visit found it.
    fn passes(&self, visit: &Visit, found: &[Value], sent: Instant) -> bool {
        match found {
            [] => true,
            [stats] => evictions(stats) == visit.info.evictions,
            [marker, info, ..] => {
                let marker = marker_text(marker).unwrap_or_default();
                let is_unchanged = marker == visit.marker && ServerInfo::read(info) == visit.info;
                if is_unchanged {
                    visit.primary.lookout.lock().note_unchanged(sent);
                }
                is_unchanged
            }
        }
    }

    /// Judges a call that has already run by a new look at its primary.
    async fn judge_again(
        &self,
        link: &Link,
        (call, sent): (&Call, Instant),
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        link.visits.doubt();
        let after = self.standing(link).await.map_err(|fault| Fault::Unanswered(fault.error()))?;
        let Some((_, standing)) = after else {
            let cause = format_args!("{} is no longer the primary", link.address);
            return Err(Fault::Unanswered(Error::unavailable(cause)));
        };
        standing.overrule((call, sent), reply, &link.address, Instant::now());
        reply.incarnation = Some(standing.incarnation(sent));
        Ok(())
    }

    /// Whether the link has come to lead to another incarnation. The look also writes the marker
    /// again after a `FLUSHALL`, so that no new locker takes that for a restart.
    async fn has_changed(
        &self,
        link: &Link,
        before: Option<(Arc<Visit>, Standing)>,
    ) -> Result<bool, Fault> {
        link.visits.doubt();
        let after = self.standing(link).await?;
        Ok(after.is_some_and(|(_, after)| before.is_none_or(|(_, before)| before.id != after.id)))
    }

    /// Nothing is restored in a slot that is moving. The call that follows finds out what is there.
    async fn restore(
        &self,
        link: &Link,
        restoration: &Restoration<'_>,
        route: Route,
    ) -> Result<(), Fault> {
        let time = allowance(restoration.leases.iter().map(|lease| lease.keys.len()).sum());
        for form in [Form::Hash, Form::Source] {
            let script = self.scripts.encode_restoration(restoration, route.slot, form);
            match link.send(&script, time).await? {
                Value::Int(0) => return Ok(()),
                Value::Int(keys @ 1..) => {
                    let address = link.address.clone();
                    self.links.reporter.report(move || events::restored(&address, keys as usize));
                    return Ok(());
                }
                Value::ServerError(error) => match replies::meaning(&error) {
                    Meaning::NoScript => {}
                    Meaning::Moved | Meaning::Ask | Meaning::Migrating => return Ok(()),
                    _ => return Err(self.fault_on(link, &error)),
                },
                _ => break,
            }
        }
        Err(strange_reply(&link.address))
    }
}

fn misses_a_good_lease(call: &Call, reply: &Reply) -> bool {
    let Call::Renew(ops) = call else { return false };
    ops.iter().zip(&reply.verdicts).any(|(op, it)| op.action.provenance.is_some() && !it.is_done())
}
