//! A *visit* reads a primary's marker and its `INFO`, and writes the marker if it must change.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redis::{Cmd, Script, Value, from_redis_value_ref};

use crate::protocol::{Error, Fault, Signal, Slot};
use crate::stores::recovery::{Cause, Lookout, Marker, RecoverySettings, Sighting, Standing};
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::info::{Info, ServerStatus};
use crate::stores::redis::connect::link::Link;
use crate::stores::redis::connect::replies::{self, Meaning, strange_reply};
use crate::stores::redis::connect::socket::pipeline;
use crate::stores::redis::connect::visits::{Primary, Visit};
use crate::stores::redis::script::MARKER;

/// Each try fails only if another locker's has succeeded, and that leaves less to change.
const MAX_TRIES: usize = 8;

/// One reading of a primary.
struct Look {
    info: ServerStatus,
    seen: Sighting,
    at: Instant,
    /// The marker's text, or `None` if its slot is moving and it is out of reach.
    text: Option<Vec<u8>>,
    marker: Option<Marker>,
}

impl Redis {
    /// The standing of a link's primary, after a visit if one is needed. A replica has none.
    pub(super) async fn standing(
        &self,
        link: &Link,
    ) -> Result<Option<(Arc<Visit>, Standing)>, Fault> {
        if let Some(current) = current_standing(link, Instant::now()) {
            return Ok(Some(current));
        }
        let _turn = link.visits.turn.lock().await;
        match current_standing(link, Instant::now()) {
            None => self.visit(link).await,
            current => Ok(current),
        }
    }

    /// The grace that a locker with these `settings` would find on a primary. Nothing is written.
    pub(crate) async fn find_grace(
        &self,
        link: &Link,
        settings: RecoverySettings,
    ) -> Result<Option<(Cause, Duration)>, Fault> {
        let (name, primary) =
            (self.marker_name(&link.address), self.recovery.primary(&link.address));
        let Look { info, seen, at, marker, .. } = self.look(link, &primary, &name).await?;
        let stranger = Lookout::new(settings, Default::default());
        let standing = stranger.judge(&stranger.propose(marker, &seen, at), &seen, at);
        Ok(standing.grace(at).filter(|_| !info.is_replica))
    }

    async fn visit(&self, link: &Link) -> Result<Option<(Arc<Visit>, Standing)>, Fault> {
        let (name, primary) =
            (self.marker_name(&link.address), self.recovery.primary(&link.address));
        for _ in 0..MAX_TRIES {
            let mut look = self.look(link, &primary, &name).await?;
            if look.info.is_replica {
                return Ok(None);
            }
            let marker = primary.lookout.lock().propose(look.marker, &look.seen, look.at);
            let must_write = look.marker != Some(marker) || look.seen.run.is_none();
            if let Some(old) =
                look.text.as_ref().filter(|_| must_write && !self.recovery.settings.grace.is_zero())
            {
                let new = marker.to_string().into_bytes();
                let commands = [
                    load_witness(marker.id),
                    redis::cmd("EVAL").arg((MARKER, 1, &name, old, &new)).take(),
                ];
                let replies = link.send_all(&pipeline(commands), Duration::ZERO).await?;
                look.text = self.read_marker(link, &replies[1])?;
                if look.text.as_ref().is_some_and(|text| *text != new) {
                    continue;
                }
            }
            return Ok(Some(self.conclude_visit(link, (primary, name), marker, look)));
        }
        let cause = format_args!("other lockers keep changing the marker on {}", link.address);
        Err(Fault::NotRun(Error::unavailable(cause)))
    }

    fn conclude_visit(
        &self,
        link: &Link,
        (primary, marker_name): (Arc<Primary>, Vec<u8>),
        marker: Marker,
        Look { info, seen, at, text, .. }: Look,
    ) -> (Arc<Visit>, Standing) {
        let review = primary.lookout.lock().accept(marker, &seen, at);
        let standing @ Standing { id: incarnation, met_in, .. } = review.standing;
        let (marker, is_in_doubt) = (text.unwrap_or_default(), false.into());
        let visit = Arc::new(Visit {
            primary,
            incarnation,
            met_in,
            info,
            marker_name,
            marker,
            is_in_doubt,
        });
        *link.visits.latest.lock() = Some(visit.clone());
        // This look postpones the next one for every link. So a link that last saw a different eviction
        // policy must look again now.
        for other in self.links.open(&link.address) {
            other.visits.doubt_if(|visit| visit.info.can_evict != info.can_evict);
        }
        if review.has_changed {
            // Behind a host name, another link may still lead to the old primary.
            let is_older = |other: &&Arc<Link>| {
                other.visits.latest.lock().as_ref().is_some_and(|it| it.met_in < met_in)
            };
            self.links.open(&link.address).iter().filter(is_older).for_each(|other| other.close());
        }
        if review.has_changed || review.is_new_grace {
            self.signals.send(Signal::MayHaveForgotten(self.id_of(&link.address)));
        }
        if let Some((cause, left)) = standing.grace(at).filter(|_| review.is_new_grace) {
            cause.report(&self.links.reporter, link.address.clone(), left);
        }
        (visit, standing)
    }

    /// The marker is read first. So any eviction that it records is also in the reply to `INFO`.
    async fn look(&self, link: &Link, primary: &Primary, name: &[u8]) -> Result<Look, Fault> {
        let read = redis::cmd("MGET").arg(name).take();
        let commands = pipeline([read, redis::cmd("INFO"), redis::cmd("TIME")]);
        let replies = link.send_all(&commands, Duration::ZERO).await?;
        let (text, time) =
            (self.read_marker(link, &replies[0])?, self.read_time(link, &replies[2]).await?);
        let (at, whole_info) = (Instant::now(), Info::read(&replies[1]));
        let (info, uptime) = (whole_info.status(), whole_info.uptime().unwrap_or_default());
        let (marker, known) =
            (text.as_deref().and_then(Marker::parse), primary.lookout.lock().marker().copied());
        let mut seen = Sighting {
            time,
            run: info.run,
            promotion: info.promotion,
            uptime,
            evictions: info.evictions,
            is_local: link.address.is_local(),
            is_in_a_cluster: !self.topology.owners().is_empty(),
            recognized: None,
        };
        let is_other_run = |it: Marker| it.run.zip(info.run).is_some_and(|(old, new)| old != new);
        if marker.into_iter().chain(known).any(is_other_run)
            && !primary.has_several_runs.load(Relaxed)
        {
            primary.has_several_runs.store(self.has_several_runs(link, info).await?, Relaxed);
        }
        seen.run.take_if(|_| primary.has_several_runs.load(Relaxed));
        if seen.run.is_none() || marker.into_iter().chain(known).any(|it| it.run.is_none()) {
            seen.recognized = recognize(link, marker.or(known)).await?;
        }
        Ok(Look { info, seen, at, text, marker })
    }

    /// Whether a second connection gives another `run_id` while the link still lives, as some
    /// proxies do. Every new connection would then look like a restart.
    async fn has_several_runs(&self, link: &Link, info: ServerStatus) -> Result<bool, Fault> {
        let ask = redis::cmd("INFO").arg("server").take();
        let Ok(other) = self.links.dialer.ask(&link.address, [ask.clone()]).await else {
            return Ok(false);
        };
        if Info::read(&other[0]).status().run == info.run {
            return Ok(false);
        }
        link.send(&ask, Duration::ZERO).await.map(|_| true)
    }

    /// Some proxies pass `TIME` only from within a script.
    async fn read_time(&self, link: &Link, reply: &Value) -> Result<Duration, Fault> {
        let in_a_script = redis::cmd("EVAL").arg(("return redis.call('TIME')", 0)).take();
        let reply = match reply {
            Value::ServerError(_) => &link.send(&in_a_script, Duration::ZERO).await?,
            reply => reply,
        };
        if let Some(error) = replies::error_of(reply) {
            return Err(self.fault_on(link, error));
        }
        let (seconds, micros): (u32, u32) =
            from_redis_value_ref(reply).map_err(|_| strange_reply(&link.address))?;
        Ok(Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into()))
    }

    /// The marker's text, which is empty if there is none, or `None` if its slot is elsewhere.
    fn read_marker(&self, link: &Link, reply: &Value) -> Result<Option<Vec<u8>>, Fault> {
        let Some(error) = replies::error_of(reply) else {
            return marker_text(reply).map(Some).ok_or_else(|| strange_reply(&link.address));
        };
        match replies::meaning(error) {
            Meaning::Moved | Meaning::Ask | Meaning::Migrating => {
                self.stale.notify_one();
                Ok(None)
            }
            _ => Err(self.fault_on(link, error)),
        }
    }

    /// On a cluster, every locker must choose the same one of the primary's slots. The choice is
    /// scattered, because resharding moves the lowest slots first.
    fn marker_name(&self, address: &Address) -> Vec<u8> {
        const SCATTER: Slot = 40_503;
        let owners = self.topology.owners().into_iter().zip(0..);
        let slots = owners.filter(|(owner, _)| owner.as_deref() == Some(address));
        let slot =
            slots.map(|(_, slot)| slot).min_by_key(|slot: &Slot| (slot + 1).wrapping_mul(SCATTER));
        self.scripts.names.marker(slot, self.topology.node_id(address))
    }
}

/// The standing of a link's primary, unless that needs a visit.
pub(super) fn current_standing(link: &Link, now: Instant) -> Option<(Arc<Visit>, Standing)> {
    let visit = link.visits.latest.lock().clone().filter(|it| !it.is_in_doubt.load(Relaxed))?;
    let standing = *visit.primary.lookout.lock().standing(now)?;
    (standing.met_in == visit.met_in).then_some((visit, standing))
}

/// Finds out without a `run_id` whether the link leads to the incarnation of `marker`, or else to
/// the one that it has led to before.
async fn recognize(link: &Link, marker: Option<Marker>) -> Result<Option<u64>, Fault> {
    if let Some(Marker { id, .. }) = marker {
        let ask = redis::cmd("EVALSHA").arg((Script::new(&witness(id)).get_hash(), 0)).take();
        if replies::error_of(&link.send(&ask, Duration::ZERO).await?).is_none() {
            return Ok(Some(id));
        }
    }
    Ok(link.visits.latest.lock().as_ref().map(|visit| visit.incarnation))
}

/// A *witness* is a script that is loaded with a marker. The marker survives in a snapshot or on a
/// replica, and the script does not. So it shows a new incarnation to a user who is denied `INFO`.
fn witness(incarnation: u64) -> String {
    format!("return 1 -- batchlock {incarnation:x}")
}

fn load_witness(incarnation: u64) -> Cmd {
    redis::cmd("EVAL").arg((witness(incarnation), 0)).take()
}

/// Reads the reply to an `MGET` of a marker.
pub(super) fn marker_text(reply: &Value) -> Option<Vec<u8>> {
    match reply.as_sequence()? {
        [Value::BulkString(text)] => Some(text.clone()),
        [Value::Nil] => Some(Vec::new()),
        _ => None,
    }
}
