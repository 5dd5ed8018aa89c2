//! Runs one call under its primary's standing: leases are restored before it, acquires are withheld
//! from it, and its grants are checked after it.
//!
//! Between faults this adds no round trip. A check travels behind the script, in the same write.

use std::sync::Arc;
use std::time::Instant;

use redis::{Cmd, Value};

use super::visit::{current_standing, marker_text};
use crate::protocol::{Call, Error, Fault, Reply, Route};
use crate::stores::recovery::{Restoration, Standing};
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::info::Info;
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
        let has_endorser = self.recovery.endorser.is_some();
        if !Standing::matters_to(call)
            || has_endorser && !Box::pin(self.await_handover(&link.address, call)).await?
        {
            return Ok(self.exchange(link, call, how, Vec::new()).await?.0);
        }
        loop {
            let mut now = Instant::now();
            let before = match current_standing(link, now) {
                // Like every rare path here, this is boxed to keep each call's future small.
                None => Box::pin(self.standing(link)).await.inspect(|_| now = Instant::now())?,
                known => known,
            };
            let answered = match &before {
                Some(before) => self.run_under(before, link, call, how, now).await?,
                None => Box::pin(self.run_on_a_replica(link, call, how)).await?,
            };
            let Ok(mut reply) = answered else { return Ok(answered) };
            if misses_a_good_lease(call, &reply) {
                // The look also writes the marker again after a `FLUSHALL`, so that no new locker
                // takes that for a restart.
                before.iter().for_each(|(visit, _)| visit.doubt());
                match (before, Box::pin(self.standing(link)).await?) {
                    (Some((_, before)), Some((_, after))) if before.id == after.id => {
                        reply.incarnation = Some(after.incarnation(now));
                    }
                    (_, Some(_)) => continue,
                    (_, None) => {}
                }
            }
            if has_endorser {
                Box::pin(self.require_endorsement(&link.address, call, &mut reply)).await;
            }
            return Ok(Ok(reply));
        }
    }

    async fn run_under(
        &self,
        (visit, standing): &(Arc<Visit>, Standing),
        link: &Link,
        call: &Call,
        how: Sending,
        now: Instant,
    ) -> Result<ServerReply, Fault> {
        if let Some(restoration) = standing.restoration(call, &self.scripts.identity, now) {
            Box::pin(self.restore(link, &restoration, how.route)).await?;
        }
        let screened = standing.screen(call);
        let rest = screened.as_deref().unwrap_or(call);
        // One call carries the full check for all, and does so before any has to wait for it.
        let is_due = rest.has_acquires() && standing.is_aging(now);
        let turn = is_due.then(|| link.visits.turn.try_lock().ok()).flatten();
        let check = self.check_for(rest, visit, turn.is_some());
        let allows_bids = standing.allows_bids(now) && check.is_empty() && self.min_replicas == 0;
        let how = Sending { route: Route { allows_bids, ..how.route }, ..how };
        let (mut reply, found) = match &screened {
            Some(rest) if rest.keys().next().is_none() => (Reply::new(Vec::new()), Vec::new()),
            _ => match self.exchange(link, rest, how, check).await? {
                (Ok(reply), found) => (reply, found),
                (redirect, _) => return Ok(redirect),
            },
        };
        if screened.is_some() {
            standing.complete(call, &mut reply, &link.address, now);
        }
        reply.incarnation = Some(standing.incarnation(now));
        let has_passed = passes(visit, &found, now);
        if !has_passed {
            visit.doubt();
        }
        let is_unchecked = is_due && turn.is_none() && standing.is_old(now);
        drop(turn);
        if !has_passed || is_unchecked {
            Box::pin(self.judge_again(link, (call, now), &found, &mut reply)).await?;
        }
        Ok(Ok(reply))
    }

    /// A replica redirects or refuses the call, unless it has been promoted just now.
    async fn run_on_a_replica(
        &self,
        link: &Link,
        call: &Call,
        how: Sending,
    ) -> Result<ServerReply, Fault> {
        let (sent, (mut answered, _)) =
            (Instant::now(), self.exchange(link, call, how, Vec::new()).await?);
        if let Ok(reply) = &mut answered {
            self.judge_again(link, (call, sent), &[], reply).await?;
        }
        Ok(answered)
    }

    /// The commands that must follow a grant, to show that nothing was forgotten before it.
    fn check_for(&self, call: &Call, visit: &Visit, is_full: bool) -> Vec<Cmd> {
        if is_full {
            vec![redis::cmd("MGET").arg(&visit.marker_name).take(), redis::cmd("INFO")]
        } else if visit.info.can_evict
            && self.recovery.settings.minds_eviction()
            && call.has_acquires()
        {
            vec![redis::cmd("INFO").arg("stats").take()]
        } else {
            Vec::new()
        }
    }

    /// Judges a call that has already run, and whose check `found` this, by a later look. Another
    /// call's look will do, if it explains what this one found.
    async fn judge_again(
        &self,
        link: &Link,
        (call, sent): (&Call, Instant),
        found: &[Value],
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        let unanswered = |fault: Fault| Fault::Unanswered(fault.error());
        drop(link.visits.turn.lock().await);
        let mut after = self.standing(link).await.map_err(unanswered)?;
        if let Some((visit, standing)) = &after
            && (standing.is_old(sent)
                || standing.grace(sent).is_none() && !passes(visit, found, sent))
        {
            visit.doubt();
            after = self.standing(link).await.map_err(unanswered)?;
        }
        let Some((_, standing)) = after else {
            let cause = format_args!("{} is no longer the primary", link.address);
            return Err(Fault::Unanswered(Error::unavailable(cause)));
        };
        standing.overrule((call, sent), reply, &link.address, Instant::now());
        reply.incarnation = Some(standing.incarnation(sent));
        Ok(())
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

/// Whether the replies to a check, which was `sent` then, show the server as the visit found it.
fn passes(visit: &Visit, found: &[Value], sent: Instant) -> bool {
    match found {
        [] => true,
        [stats] => Info::read(stats).evictions() == visit.info.evictions,
        [marker, info, ..] => {
            let is_unchanged = marker_text(marker).unwrap_or_default() == visit.marker
                && Info::read(info).status() == visit.info;
            if is_unchanged {
                visit.primary.lookout.lock().note_unchanged(sent);
            }
            is_unchanged
        }
    }
}

fn misses_a_good_lease(call: &Call, reply: &Reply) -> bool {
    let Call::Renew(ops) = call else { return false };
    ops.iter().zip(&reply.verdicts).any(|(op, it)| op.action.record.is_some() && !it.is_done())
}
