//! The limits on users' input, and the errors that name them.

use std::time::Duration;

use crate::protocol::{Error, MAX_SPAN, Result};

pub(crate) const MAX_TEXT_BYTES: usize = 4096;
/// The limit on the value of `try_set`. Redis sends that value back to every request that its key
/// refuses.
const MAX_VALUE_BYTES: usize = 1 << 20;
/// All of a key's permits are in one value, which every call on that key reads whole.
const MAX_PERMITS: u32 = 1000;
const MIN_LEASE: Duration = Duration::from_millis(100);

pub(crate) fn check_permits(limit: u32) -> Result<()> {
    if (1..=MAX_PERMITS).contains(&limit) {
        return Ok(());
    }
    Err(Error::invalid(format_args!("limit is {limit}, but must be from 1 to {MAX_PERMITS}")))
}

pub(crate) fn check_key_count(count: usize, max_keys: usize) -> Result<()> {
    if count <= max_keys {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "the batch has more than {max_keys} keys; split it or raise max_keys"
    )))
}

pub(crate) fn check_lease(lease: Duration) -> Result<()> {
    check_between("lease", lease, MIN_LEASE)
}

/// The longest `keep`: a key is kept only until its first renewal is due.
pub(crate) fn most_keep(lease: Duration) -> Duration {
    lease / 3
}

pub(crate) fn check_keep(keep: Duration, lease: Duration) -> Result<()> {
    if keep <= most_keep(lease) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "keep is {keep:?}, over a third of the lease of {lease:?}; lower it, or raise the lease"
    )))
}

/// A `max_hold` of over 10 years is taken as 10 years.
pub(crate) fn check_max_hold(max_hold: Duration) -> Result<()> {
    check_span("max_hold", max_hold.min(MAX_SPAN))
}

pub(crate) fn check_span(name: &str, span: Duration) -> Result<()> {
    check_between(name, span, Duration::from_millis(1))
}

fn check_between(name: &str, span: Duration, min: Duration) -> Result<()> {
    if (min..=MAX_SPAN).contains(&span) {
        return Ok(());
    }
    let min = min.as_millis();
    Err(Error::invalid(format_args!(
        "{name} is {span:?}, but must be at least {min} ms and at most 10 years"
    )))
}

pub(crate) fn check_value(value: &str) -> Result<()> {
    match value.len() {
        ..=MAX_VALUE_BYTES => Ok(()),
        length => Err(Error::invalid(format_args!(
            "the value has {length} bytes, over the limit of 1 MiB; store it elsewhere, and set its id"
        ))),
    }
}

pub(crate) fn check_length(name: &str, text: &str) -> Result<()> {
    if text.len() <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let (start, length) = (text.chars().take(32).collect::<String>(), text.len());
    Err(Error::invalid(format_args!(
        "the {name} starting {start:?} has {length} bytes, \
         over the limit of {MAX_TEXT_BYTES} (4 KiB); shorten or hash it"
    )))
}
