//! Watches the primaries for holders whose lease is longer than the grace.
//!
//! Such a holder's next renewal may come only after a grace has ended, and not every fault closes a
//! connection. So its locker looks at each primary several times in every grace. That is one small
//! call, where renewing more often would cost Redis time for each key.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::visit::current_standing;
use crate::protocol::{Call, Fault, Signal};
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::links::Use;

const LOOKS_IN_A_GRACE: u32 = 4;

impl Redis {
    /// Starts or prolongs the watch, if `call` takes or renews a lease that is longer than the grace.
    pub(crate) fn note_long_leases(&self, call: &Call) {
        let grace = self.recovery.settings.grace;
        if let Some(ttl) = longest_lease(call).filter(|ttl| grace < *ttl && !grace.is_zero()) {
            let mut end = self.recovery.long_leases_end.lock();
            *end = end.max(Some(Instant::now() + ttl));
            self.recovery.long_lease_taken.notify_one();
        }
    }

    pub(crate) async fn watch_for_long_leases(&self) {
        let pause = self.recovery.settings.grace / LOOKS_IN_A_GRACE;
        loop {
            self.recovery.long_lease_taken.notified().await;
            while Some(Instant::now()) < *self.recovery.long_leases_end.lock() {
                sleep(pause).await;
                let primaries = self.topology.primaries();
                let looks = primaries.iter().map(|address| timeout(pause, self.is_calm(address)));
                // A renewal finds out where its keys are now, and restores them if it must. A slot may
                // have moved since the last one, so every lease is renewed.
                if join_all(looks).await.iter().any(|it| !matches!(it, Ok(Ok(true)))) {
                    self.signals.send(Signal::MayHaveForgotten(None));
                    self.stale.notify_one();
                }
            }
        }
    }

    /// Whether the server is still a primary, and is in no grace. A recent look will do.
    async fn is_calm(&self, address: &Address) -> Result<bool, Fault> {
        self.take_over(address).await.map_err(Fault::NotRun)?;
        let (link, now) = (self.links.get(address, Use::Work).await?, Instant::now());
        if current_standing(&link, now).is_some_and(|(_, standing)| standing.is_aging(now)) {
            link.visits.doubt();
        }
        Ok(self.standing(&link).await?.is_some_and(|(_, standing)| standing.grace(now).is_none()))
    }
}

/// Detached keys and those of `try_set` have no holder, so their TTLs do not count.
fn longest_lease(call: &Call) -> Option<Duration> {
    match call {
        Call::Lock { acquires, .. } => {
            let held = acquires.iter().filter(|op| op.action.take.takes_a_fence());
            held.map(|op| op.action.ttl).max()
        }
        Call::Renew(_) => call.longest_ttl(),
        Call::Heartbeat(_) | Call::Probe(_) | Call::Admin(_) => None,
    }
}
