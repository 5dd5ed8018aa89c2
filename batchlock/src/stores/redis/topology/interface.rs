//! What the store needs to know about any arrangement of servers.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use crate::protocol::{Diagnosis, Fault, Result, Slot};
use crate::stores::redis::connect::address::Address;

pub(crate) trait Topology: Send + Sync {
    /// The primary for a slot. The slot is computed only if it matters.
    fn route(&self, slot: &dyn Fn() -> Slot) -> Address;

    fn primaries(&self) -> Vec<Address> {
        vec![self.route(&|| 0)]
    }

    /// The primary of each slot, or nothing if one server has them all.
    fn owners(&self) -> Vec<Option<Arc<Address>>> {
        Vec::new()
    }

    /// A name for a cluster's node, which stays the same through a restart.
    fn node_id(&self, _address: &Address) -> Option<u64> {
        None
    }

    /// Finds out which servers are the primaries now.
    fn refresh(&self) -> BoxFuture<'_, Result<(), Fault>> {
        Box::pin(async { Ok(()) })
    }

    /// Notifies `stale` of changes that no failed call would reveal.
    fn watch<'a>(&'a self, _stale: &'a Notify) -> BoxFuture<'a, ()> {
        Box::pin(std::future::pending())
    }

    /// Whether a majority of those who choose the primary names this one now.
    fn is_named<'a>(&'a self, _primary: &'a Address) -> BoxFuture<'a, bool> {
        Box::pin(async { true })
    }

    /// How many replicas could replace the primary, as far as that is known.
    fn replica_count(&self) -> u32 {
        0
    }

    /// Describes the set-up, and any problem that is not with one of its primaries.
    fn diagnose(&self) -> BoxFuture<'_, Diagnosis> {
        let kind = if self.owners().is_empty() { "one server" } else { "a cluster" };
        let facts = vec![format!("set-up: {kind}")];
        Box::pin(async { Diagnosis { facts, ..Diagnosis::empty() } })
    }

    /// Where a redirect from `from` to `host:port` leads. `moved` is the slot, if it has moved
    /// permanently.
    fn follow(&self, _from: &Address, _to: &str, _moved: Option<Slot>) -> Result<Address> {
        Err(crate::Error::invalid(
            "the server is a cluster node; reach it by host and port, \
             with batchlock's \"cluster\" feature on",
        ))
    }
}

/// One fixed server.
impl Topology for Address {
    fn route(&self, _slot: &dyn Fn() -> Slot) -> Address {
        self.clone()
    }
}
