//! What a link has learned about the incarnation to which it leads.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::info::ServerStatus;
use crate::protocol::Generation;
use crate::stores::recovery::Lookout;

/// What is known about the primary at one address. It outlasts every link.
pub(crate) struct Primary {
    pub(crate) lookout: Mutex<Lookout>,
    /// Two connections have given different `run_id`s at once, so those mean nothing.
    pub(crate) has_several_runs: AtomicBool,
}

/// A link's looks at its server's marker.
#[derive(Default)]
pub(crate) struct Visits {
    pub(crate) latest: Mutex<Option<Arc<Visit>>>,
    /// Held during a visit or a full check, so that all the calls that need one share it.
    pub(crate) turn: tokio::sync::Mutex<()>,
}

/// What a link's server showed at one look.
pub(crate) struct Visit {
    pub(crate) primary: Arc<Primary>,
    pub(crate) incarnation: u64,
    pub(crate) met_in: Generation,
    pub(crate) info: ServerStatus,
    pub(crate) marker_name: Vec<u8>,
    /// The marker's text, which is empty if there is none or it is out of reach.
    pub(crate) marker: Vec<u8>,
    /// Something has happened that calls for another look.
    pub(crate) is_in_doubt: AtomicBool,
}

impl Visit {
    pub(crate) fn doubt(&self) {
        self.is_in_doubt.store(true, Relaxed);
    }
}

impl Visits {
    /// Makes the next call look at the marker first.
    pub(crate) fn doubt(&self) {
        self.doubt_if(|_| true);
    }

    pub(crate) fn doubt_if(&self, is_outdated: impl FnOnce(&Visit) -> bool) {
        if let Some(visit) = self.latest.lock().as_deref().filter(|visit| is_outdated(visit)) {
            visit.doubt();
        }
    }
}
