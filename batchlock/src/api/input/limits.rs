//! The limits on users' input, and the errors that name them.

use std::time::Duration;

use crate::protocol::{Error, ErrorKind, MAX_SPAN, Result};

pub(crate) const MAX_TEXT_BYTES: usize = 4096;
/// The limit on the value of `try_set`. Redis sends that value back to every request that its key
/// refuses.
const MAX_VALUE_BYTES: usize = 1 << 20;
const MIN_LEASE: Duration = Duration::from_millis(100);

pub(crate) fn check_permit(key: &str, limit: u32, weight: u64) -> Result<()> {
    let what = match limit {
        0 => "has limit 0, so nobody could have it; give it a limit of at least 1".to_owned(),
        _ if weight > limit.into() => format!(
            "is wanted with weight {weight}, over its limit of {limit}, so it could never be granted; \
             split the work, or raise the limit"
        ),
        _ => return Ok(()),
    };
    Err(Error::on_key(ErrorKind::InvalidInput, key, what))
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
