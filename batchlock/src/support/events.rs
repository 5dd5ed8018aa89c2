//! Every `tracing` event. Their names and fields are part of the API, and `docs/monitoring.md`
//! lists them.

use std::collections::BTreeSet;
use std::fmt::Display;

use tracing::field::display;
use tracing::{Level, debug, info, trace, warn};

use crate::protocol::{Error, Holder, Label};

const TARGET: &str = "batchlock";
const LABELS_NAMED: usize = 20;

pub(crate) fn acquired(label: &str, keys: usize, waited_ms: u64) {
    debug!(target: TARGET, event = "acquired", label, keys, waited_ms, "lock acquired");
}

pub(crate) fn wants_refusals() -> bool {
    tracing::enabled!(target: TARGET, Level::DEBUG)
}

pub(crate) fn waiting(
    label: &str,
    key: &str,
    holder: Option<&Holder>,
    attempt: u32,
    waited_ms: u64,
) {
    let holder = holder.map(display);
    debug!(target: TARGET, event = "waiting", label, key, attempt, waited_ms, holder, "refused");
}

pub(crate) fn long_wait(
    label: &str,
    key: &str,
    holder: Option<&Holder>,
    holding: Option<&str>,
    hint: Option<&str>,
    waited_ms: u64,
) {
    let (holder, holding) = (holder.map(display), holding.map(display));
    warn!(
        target: TARGET, event = "long_wait", label, key, waited_ms, holder, holding, hint,
        "still waiting"
    );
}

pub(crate) fn deadlock(label: &str, key: &str, cycle: Option<&str>, waited_ms: u64) {
    let cycle = cycle.map(display);
    let message =
        "nested requests waited for each other, so this one fails; name their keys in one batch";
    warn!(target: TARGET, event = "deadlock", label, key, waited_ms, cycle, "{message}");
}

pub(crate) fn busy(label: &str, error: &Error, waited_ms: u64) {
    let (key, holder) = (error.key(), error.holder().map(display));
    debug!(target: TARGET, event = "busy", label, key, waited_ms, holder, %error, "gave up");
}

pub(crate) fn wants_releases() -> bool {
    tracing::enabled!(target: TARGET, Level::TRACE)
}

/// This is below the debug level, so that an uneventful lock makes exactly one debug event.
pub(crate) fn released(label: &str, keys: usize, held_ms: u64) {
    trace!(target: TARGET, event = "released", label, keys, held_ms, "lock released");
}

pub(crate) fn slow_close(labels: &[Label]) {
    let (held, distinct) = (labels.len(), BTreeSet::from_iter(labels));
    let labels = Vec::from_iter(distinct.into_iter().take(LABELS_NAMED));
    let message = "close() is still waiting for these holders; stop them first";
    warn!(target: TARGET, event = "slow_close", held, ?labels, "{message}");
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

pub(crate) fn recovering(address: &dyn Display, cause: &str, resumes_in_ms: u64) {
    let message = "Redis may have forgotten locks, so new ones pause until their leases have ended";
    warn!(target: TARGET, event = "recovering", %address, cause, resumes_in_ms, "{message}");
}

pub(crate) fn restored(address: &dyn Display, keys: usize) {
    info!(target: TARGET, event = "restored", %address, keys, "held keys were put back in Redis");
}

pub(crate) fn eviction_policy(address: &dyn Display, policy: &str) {
    let message =
        "Redis evicts when it is full, which stops locks; set maxmemory-policy to noeviction";
    warn!(target: TARGET, event = "eviction_policy", %address, policy, "{message}");
}

pub(crate) fn events_dropped(count: u64) {
    let message = "the tracing subscriber fell behind, so some events were dropped";
    warn!(target: TARGET, event = "events_dropped", count, "{message}");
}
