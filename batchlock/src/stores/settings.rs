//! The settings with which a locker opens its stores.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::Identity;
use crate::support::{Reporter, Roaming};

pub(crate) struct StoreSettings {
    pub(crate) prefix: String,
    pub(crate) response_timeout: Duration,
    /// The locker's own lease, which is a quorum's default grace.
    pub(crate) lease: Duration,
    pub(crate) recovery: RecoveryOptions,
    pub(crate) identity: Arc<Identity>,
    pub(crate) reporter: Reporter,
    pub(crate) roaming: Roaming,
}

/// What the builder or a URL says about recovery.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RecoveryOptions {
    pub(crate) grace: Option<Duration>,
    pub(crate) allows_eviction: bool,
}
