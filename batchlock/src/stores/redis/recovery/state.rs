//! What a Redis store remembers for recovery.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::stores::recovery::{Endorsement, Generations, Lookout, RecoverySettings};
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::visits::Primary;

pub(crate) struct Recovery {
    pub(crate) settings: RecoverySettings,
    generations: Generations,
    primaries: Mutex<HashMap<Address, Arc<Primary>>>,
    /// Notified when a link has ended.
    pub(crate) link_ended: Notify,
    /// Until when a lease that is longer than the grace may be held.
    pub(super) long_leases_end: Mutex<Option<Instant>>,
    pub(super) long_lease_taken: Notify,
    /// Present if an old primary can outlive a failover, and the locker guards against that.
    pub(super) endorser: Option<Endorser>,
}

#[derive(Default)]
pub(super) struct Endorser {
    pub(super) latest: Mutex<Option<Endorsement<Address>>>,
    /// When the latest question that failed was asked, and about whom. It is locked while a question
    /// is out, so that all the calls that need one share it.
    pub(super) failed: tokio::sync::Mutex<Option<(Instant, Address)>>,
    /// Notified when a call is about to need a newer endorsement.
    pub(super) wanted: Notify,
}

impl Recovery {
    pub(crate) fn new(settings: RecoverySettings, generations: Generations) -> Self {
        let (primaries, link_ended, long_leases_end, long_lease_taken) = Default::default();
        let endorser = settings.needs_endorsement().then(Endorser::default);
        Self {
            settings,
            generations,
            primaries,
            link_ended,
            long_leases_end,
            long_lease_taken,
            endorser,
        }
    }

    pub(super) fn primary(&self, address: &Address) -> Arc<Primary> {
        let new = || Primary {
            lookout: Lookout::new(self.settings, self.generations.clone()).into(),
            has_several_runs: AtomicBool::new(false),
        };
        self.primaries.lock().entry(address.clone()).or_insert_with(|| new().into()).clone()
    }
}
