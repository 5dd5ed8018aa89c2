//! Keeps track of which servers are the primaries, and signals which slots each one owns.

use std::time::Duration;

use foldhash::HashMap;

use super::client::Redis;
use super::connect::address::Address;
use crate::protocol::{Fault, Result, ServerId, Signal, Slot};

const REFRESH_PAUSE: Duration = Duration::from_millis(100);

impl Redis {
    pub(super) async fn follow_primaries(&self) {
        loop {
            self.stale.notified().await;
            if self.refresh().await.is_ok() {
                self.links.close_all_but(&self.topology.primaries());
            }
            tokio::time::sleep(REFRESH_PAUSE).await;
        }
    }

    /// Signals each link that ends, because its server may have been replaced.
    pub(super) async fn report_endings(&self) {
        let mut ended = self.links.ended.lock().await;
        while let Some(address) = ended.recv().await {
            self.signals.send(Signal::MayHaveForgotten(self.id_of(&address)));
            self.stale.notify_one();
            self.recovery.link_ended.notify_one();
        }
    }

    pub(super) async fn refresh(&self) -> Result<(), Fault> {
        self.topology.refresh().await?;
        let (owners, mut map, mut ids) = (self.topology.owners(), Vec::new(), HashMap::default());
        for run in owners.chunk_by(|a, b| a == b) {
            let id = *ids.entry(run[0].as_deref()).or_insert(ServerId(map.len() as Slot));
            map.resize(map.len() + run.len(), id);
        }
        let known = ids.into_iter().filter_map(|(owner, id)| Some((id, owner?.clone())));
        let mut primaries: Vec<_> = known.collect();
        primaries.sort_by_key(|(id, _)| *id);
        if map.is_empty() {
            primaries.push((ServerId::default(), self.topology.route(&|| 0)));
        } else {
            self.signals.send(Signal::Owners(map.into()));
        }
        self.primaries.send_if_modified(|old| std::mem::replace(old, primaries) != *old);
        Ok(())
    }

    pub(super) fn id_of(&self, address: &Address) -> Option<ServerId> {
        self.primaries.borrow().iter().find(|(_, it)| it == address).map(|(id, _)| *id)
    }
}
