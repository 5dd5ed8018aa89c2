//! Every `tracing` event. Their names and fields are API, listed in the deployment page.

use std::fmt::Display;

use tracing::{Level, debug, info, warn};

use crate::{Error, Holder};

const TARGET: &str = "batchlock";

pub(crate) fn acquired(label: &str, keys: usize, waited_ms: u64) {
    debug!(target: TARGET, event = "acquired", label, keys, waited_ms, "lock acquired");
}

pub(crate) fn wants_refusals() -> bool {
    tracing::enabled!(target: TARGET, Level::DEBUG)
}

pub(crate) fn waiting(label: &str, key: &str, attempt: u32, waited_ms: u64, by: Option<Holder>) {
    let holder = by.map(tracing::field::display);
    debug!(target: TARGET, event = "waiting", label, key, attempt, waited_ms, holder, "refused");
}

pub(crate) fn long_wait(label: &str, key: &str, waited_ms: u64, by: Option<Holder>) {
    let holder = by.map(tracing::field::display);
    warn!(target: TARGET, event = "long_wait", label, key, waited_ms, holder, "still waiting");
}

pub(crate) fn lost(label: &str, error: &Error) {
    warn!(target: TARGET, event = "lost", label, %error, "lock lost");
}

pub(crate) fn release_failed(label: &str, error: &Error) {
    let message = "release failed; the keys expire with their lease";
    warn!(target: TARGET, event = "release_failed", label, %error, "{message}");
}

pub(crate) fn disconnected(address: &dyn Display, reason: &str) {
    info!(target: TARGET, event = "disconnected", %address, reason, "connection to Redis ended");
}

pub(crate) fn reconnect(address: &dyn Display) {
    info!(target: TARGET, event = "reconnect", %address, "reconnected to Redis");
}

pub(crate) fn eviction_policy(address: &dyn Display, policy: &str) {
    let message = "Redis may evict locks when it is full; set maxmemory-policy to noeviction";
    warn!(target: TARGET, event = "eviction_policy", %address, policy, "{message}");
}

pub(crate) fn events_dropped(count: u64) {
    let message = "the tracing subscriber fell behind, so some events were dropped";
    warn!(target: TARGET, event = "events_dropped", count, "{message}");
}
