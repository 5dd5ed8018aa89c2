//! The visits that no call asks for: as a locker connects, and after a local server has gone away.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::protocol::{Fault, Result};
use crate::stores::recovery::Cause;
use crate::stores::redis::client::Redis;
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::links::Use;

/// This must be well within the half second for which a new local server waits.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

impl Redis {
    /// Waits until every primary is out of the grace that it is in now.
    pub(crate) async fn wait_out_graces(&self) -> Result<()> {
        let primaries = self.primaries_to_attend();
        let waited =
            join_all(primaries.iter().map(|address| self.wait_out_one_grace(address))).await;
        waited.into_iter().try_for_each(|result| result.map_err(|fault| fault.error()))
    }

    /// Goes back to each local primary that this locker has lost, even if the locker is idle. If that
    /// server has restarted empty, only a locker that knew it can tell the others.
    pub(crate) async fn watch_for_restarts(&self) {
        loop {
            self.recovery.link_ended.notified().await;
            loop {
                sleep(RECONNECT_PAUSE).await;
                let mut lost = self.primaries_to_attend();
                lost.retain(|it| {
                    it.is_local() && self.recovery.primary(it).lookout.lock().marker().is_some()
                });
                if join_all(lost.iter().map(|address| self.attend(address)))
                    .await
                    .iter()
                    .all(Result::is_ok)
                {
                    break;
                }
            }
        }
    }

    /// A grace that is extended meanwhile is not waited for, or a server that keeps evicting would
    /// hold this up for ever. A new server's is the exception: it may turn out to have restarted.
    async fn wait_out_one_grace(&self, address: &Address) -> Result<(), Fault> {
        while let Some((cause, left)) = self.attend(address).await? {
            sleep(left).await;
            if cause != Cause::NewServer {
                return self.attend(address).await.map(drop);
            }
        }
        Ok(())
    }

    /// Visits a primary unless its standing is known, and returns its grace.
    async fn attend(&self, address: &Address) -> Result<Option<(Cause, Duration)>, Fault> {
        self.take_over(address).await.map_err(Fault::NotRun)?;
        let link = self.links.get(address, Use::Work).await?;
        Ok(self.standing(&link).await?.and_then(|(_, standing)| standing.grace(Instant::now())))
    }

    fn primaries_to_attend(&self) -> Vec<Address> {
        if self.recovery.settings.grace.is_zero() { Vec::new() } else { self.topology.primaries() }
    }
}
