//! Gets the [`Endorsement`] of a primary that Sentinels watch. Either of two things gives it: a
//! majority of all the Sentinels names the primary, or all its replicas confirm a write. So losing
//! only the Sentinels, or only a replica, stops nothing.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use redis::Value;
use tokio::time::{sleep, timeout};

use super::state::Endorser;
use crate::protocol::{Call, Error, Fault, Reply, Result, Verdict};
use crate::stores::recovery::{Endorsement, HANDOVER, oldest_endorsement};
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::links::Use;
use crate::stores::redis::connect::replicas::Wait;
use crate::stores::redis::connect::socket::pipeline;

/// How long the Sentinels have to answer before the replicas are asked too.
const HEAD_START: Duration = Duration::from_millis(50);
/// A write that leaves nothing. A full server allows `DEL` as a first write, and then `SET` too.
const WRITE: &str = "for _, command in ipairs({ { 'DEL', KEYS[1] }, { 'SET', KEYS[1], '' }, \
                     { 'DEL', KEYS[1] } }) do redis.call(unpack(command)) end return 1";

impl Redis {
    /// Waits until the primary may be sent `call`. Returns `false` if the primary is not endorsed,
    /// and the call only releases keys: that does no harm anywhere.
    pub(super) async fn await_handover(
        &self,
        address: &Address,
        call: &Call,
    ) -> Result<bool, Fault> {
        let Some(endorser) = &self.recovery.endorser else { return Ok(true) };
        let oldest = oldest_endorsement(call, self.recovery.settings.grace);
        // Asking now, beside the call, keeps the question out of the call's latency.
        if oldest.is_some_and(|age| !endorser.covers(address, age / 2, Instant::now())) {
            endorser.wanted.notify_one();
        }
        match self.take_over(address).await {
            Err(error) if oldest.is_some() => Err(Fault::NotRun(error)),
            result => Ok(result.is_ok()),
        }
    }

    /// Before the first use of a primary, waits for its endorsement and for the handover.
    pub(super) async fn take_over(&self, address: &Address) -> Result<()> {
        let Some(endorser) = &self.recovery.endorser else { return Ok(()) };
        let usable_at =
            || Some(endorser.latest.lock().as_ref().filter(|it| it.server == *address)?.usable_at);
        if usable_at().is_none() {
            Box::pin(self.endorse(endorser, address, HANDOVER)).await?;
        }
        let left = usable_at().map_or(HANDOVER, |at| at - Instant::now());
        if !left.is_zero() {
            Box::pin(sleep(left)).await;
        }
        Ok(())
    }

    /// Marks the writes of a call that has just run as unconfirmed, unless its primary is endorsed.
    pub(super) async fn require_endorsement(
        &self,
        address: &Address,
        call: &Call,
        reply: &mut Reply,
    ) {
        if let Some(endorser) = &self.recovery.endorser
            && let Some(age) = oldest_endorsement(call, self.recovery.settings.grace)
            && !endorser.covers(address, age, Instant::now())
            && !reply.verdicts.iter().all(|verdict| matches!(verdict, Verdict::Paused { .. }))
            && let Err(error) = Box::pin(self.endorse(endorser, address, age)).await
        {
            reply.confirmation = Err(error);
        }
    }

    /// Renews the endorsement whenever a call has asked for that.
    pub(crate) async fn keep_endorsed(&self) {
        while let Some(endorser) = &self.recovery.endorser {
            endorser.wanted.notified().await;
            let _ = self.endorse(endorser, &self.topology.route(&|| 0), HANDOVER / 2).await;
        }
    }

    /// Makes sure that the primary has an endorsement that is at most `age` old now.
    async fn endorse(&self, endorser: &Endorser, address: &Address, age: Duration) -> Result<()> {
        let now = Instant::now();
        if endorser.covers(address, age, now) {
            return Ok(());
        }
        let mut failed = endorser.failed.lock().await;
        if endorser.covers(address, age, now) {
            return Ok(());
        }
        let asked_at = Instant::now();
        if !failed.as_ref().is_some_and(|(at, whom)| now <= *at && whom == address) {
            let limit = self.links.dialer.response_timeout / 3;
            if timeout(limit, self.is_current(address, limit)).await == Ok(true) {
                let mut latest = endorser.latest.lock();
                *latest = Some(Endorsement::after(
                    latest.take(),
                    address.clone(),
                    asked_at,
                    Instant::now(),
                ));
                return Ok(());
            }
            *failed = Some((asked_at, address.clone()));
            self.stale.notify_one();
        }
        Err(Error::unavailable(format_args!(
            "{address} may have been replaced by a failover, since no majority of the Sentinels \
             names it and not all its replicas confirm a write; locks resume when either does"
        )))
    }

    async fn is_current(&self, address: &Address, limit: Duration) -> bool {
        let mut sentinels = self.topology.is_named(address);
        let replicas = pin!(self.do_replicas_follow(address, limit));
        match timeout(HEAD_START, &mut sentinels).await {
            Ok(is_named) => is_named || replicas.await,
            Err(_) => match select(sentinels, replicas).await {
                Either::Left((is_named, replicas)) => is_named || replicas.await,
                Either::Right((do_follow, sentinels)) => do_follow || sentinels.await,
            },
        }
    }

    /// A replica that confirms a new write has not been promoted.
    async fn do_replicas_follow(&self, address: &Address, limit: Duration) -> bool {
        let wait =
            Wait { replicas: self.topology.replica_count().max(1), limit: HANDOVER.min(limit) };
        let write = redis::cmd("EVAL").arg((WRITE, 1, self.scripts.names.scratch())).take();
        let Ok(link) = self.links.get(address, Use::Endorsement).await else { return false };
        match link.send_all(&pipeline([write, wait.command()]), wait.limit).await.as_deref() {
            Ok([Value::Int(1), count @ Value::Int(_)]) => !wait.is_short(count),
            _ => false,
        }
    }
}

impl Endorser {
    fn covers(&self, address: &Address, age: Duration, at: Instant) -> bool {
        self.latest.lock().as_ref().is_some_and(|latest| latest.covers(address, age, at))
    }
}
