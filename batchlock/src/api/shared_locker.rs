//! What a locker's clones, requests and guards have in common. The locker closes when the last of
//! them is dropped.

use std::fmt;
use std::sync::Arc;

use super::on_lost::OnLost;
use crate::driver::SharedEngine;
use crate::manager::Options;
use crate::protocol::{Capabilities, Identity};
use crate::support::Reported;

pub(crate) struct SharedLocker {
    pub(crate) engine: Arc<SharedEngine>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) prefix: Arc<String>,
    pub(crate) defaults: Defaults,
    pub(crate) capabilities: Capabilities,
    pub(crate) reported: Reported,
}

/// What a request starts from.
#[derive(Clone, Debug)]
pub(crate) struct Defaults {
    pub(crate) options: Options,
    pub(crate) on_lost: OnLost,
    pub(crate) max_keys: usize,
}

impl Drop for SharedLocker {
    fn drop(&mut self) {
        self.engine.close_and_linger();
    }
}

impl fmt::Debug for SharedLocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = *self.engine.stats().lock();
        f.debug_struct("Locker")
            .field("defaults", &self.defaults)
            .field("stats", &stats)
            .finish_non_exhaustive()
    }
}
