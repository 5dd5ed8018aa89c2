//! Writes and reads what is stored under a held key. `docs/stored-format.md` describes it.
//!
//! ```text
//!     batchlock/1 <owner> <details>        an exclusive key
//!     <owner> <weight> <details>           the text of one share in a sorted set
//!
//!     batchlock/2 <mode> <expiry>          the shares of format 2, which are only read:
//!     <owner> <details> <expiry>           one string, with a line for each
//! ```
//!
//! An owner is `<locker>-<token>`, and the details are `<ms> <pid> <host> <label>`.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    Holder, HolderDetails, HolderId, Identity, Key, LeaseSummary, Mode, Process, Token,
};

const FAMILY: &str = "batchlock/";
const VERSION_1: &str = "batchlock/1 ";
const VERSION_2: &str = "batchlock/2 ";
const VERSION_3: &str = "batchlock/3 ";
const EXPIRY_DIGITS: usize = 13;
const RATE_DETAILS_BYTES: usize = 128;

/// Replaces `text` with the lease's stamp: the start of its record, up to the end of its owner.
pub(super) fn write_stamp<'a>(locker: &Identity, token: Token, text: &'a mut String) -> &'a str {
    text.clear();
    text.extend([VERSION_1, &locker.id, "-", itoa::Buffer::new().format(token.0), " "]);
    text
}

/// Replaces `text` with the record of an exclusive key. One buffer can then serve a whole call.
pub(super) fn write_exclusive(
    locker: &Identity,
    token: Token,
    acquired_ms: &str,
    label: &str,
    text: &mut String,
) {
    let Process { pid, host } = &locker.process;
    write_stamp(locker, token, text);
    text.extend([acquired_ms, " ", itoa::Buffer::new().format(*pid), " ", host, " ", label]);
}

pub(super) fn exclusive(locker: &Identity, token: Token, acquired_ms: u64, label: &str) -> String {
    let mut record = String::with_capacity(104 + locker.process.host.len() + label.len());
    write_exclusive(locker, token, itoa::Buffer::new().format(acquired_ms), label, &mut record);
    record
}

pub(super) fn share_details(locker: &Identity, acquired_ms: u64, label: &str) -> String {
    format!("{acquired_ms} {} {label}", locker.process)
}

/// The details of a rate's grant. They have its window in place of a time, and are cut short, as in
/// `shares.lua`.
pub(super) fn rate_details(locker: &Identity, window: Duration, label: &str) -> String {
    let rest = format!(" {} {label}", locker.process);
    let rest = String::from_utf8_lossy(&rest.as_bytes()[..rest.len().min(RATE_DETAILS_BYTES)]);
    format!("{}{rest}", window.as_millis())
}

/// Whether `value` is the record of an exclusive key that `owner` holds. The memory store asks this
/// for every key, so unlike [`owner_in`] it does not scan for the end of the owner.
pub(super) fn is_owned_by(value: &[u8], owner: &str) -> bool {
    let rest = value.strip_prefix(VERSION_1.as_bytes());
    rest.and_then(|it| it.strip_prefix(owner.as_bytes())).is_some_and(|it| it.starts_with(b" "))
}

/// The owner of `value`, if it is the record of an exclusive key.
pub(super) fn owner_in(value: &[u8]) -> Option<&[u8]> {
    let rest = value.strip_prefix(VERSION_1.as_bytes())?;
    Some(&rest[..rest.iter().position(|byte| *byte == b' ')?])
}

/// Reads the holders of a key that exists, and has no sorted set of shares. `value` is `None` if the
/// key is not a string.
pub(super) fn holders(key: &Key, value: Option<&[u8]>, ttl: Option<Duration>) -> Vec<Holder> {
    let text = value.map(String::from_utf8_lossy);
    let listed = text.zip(ttl).and_then(|(text, ttl)| holders_of_format_2(key, &text, ttl));
    listed.unwrap_or_else(|| vec![sole_holder(key, value, ttl)])
}

/// Reads the holder that a refusal names. A key that exists has one, even in its last millisecond.
pub(super) fn one_holder(key: &Key, value: Option<&[u8]>, ttl: Option<Duration>) -> Holder {
    let mut all = holders(key, value, ttl.map(|ttl| ttl.max(Duration::from_millis(1))));
    all.pop().unwrap_or_else(|| sole_holder(key, value, ttl))
}

/// Reads the `text` of one share. `expiry` and `now` are on the clock of the key's shares.
pub(super) fn share_holder(
    key: &Key,
    mode: Mode,
    text: &str,
    expiry: Duration,
    now: Duration,
) -> Holder {
    let mut fields = text.splitn(3, ' ');
    let (owner, weight) = (fields.next().unwrap_or_default(), fields.next());
    let mut details = fields.next().and_then(parse_details);
    if let (Some(details), Mode::Rate) = (&mut details, mode) {
        details.acquired_ms = (expiry.as_millis() as u64).saturating_sub(details.acquired_ms);
    }
    Holder {
        key: key.clone(),
        id: HolderId::Lease(owner.into()),
        mode,
        weight: weight.and_then(|it| it.parse().ok()).unwrap_or(1),
        value: Some(format!("{VERSION_3}{} {text}", mode.name())),
        ttl: Some(expiry.saturating_sub(now)),
        details,
        sends_wake_up: true,
    }
}

/// Describes one of this locker's own leases as a store would, without asking the store.
pub(crate) fn own_holder(locker: &Identity, key: &Key, lease: LeaseSummary) -> Holder {
    let LeaseSummary { token, mode, weight, label, acquired_ms, ttl } = lease;
    if mode == Mode::Exclusive {
        return sole_holder(
            key,
            Some(exclusive(locker, token, acquired_ms, label).as_bytes()),
            ttl,
        );
    }
    let details = share_details(locker, acquired_ms, label);
    let text = format!("{} {weight} {details}", locker.owner(token));
    share_holder(key, mode, &text, ttl.unwrap_or_default(), Duration::ZERO)
}

/// The holder of an exclusive or foreign key.
fn sole_holder(key: &Key, value: Option<&[u8]>, ttl: Option<Duration>) -> Holder {
    let text = value.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    let id = match value.and_then(owner_in).and_then(|owner| str::from_utf8(owner).ok()) {
        Some(owner) => HolderId::Lease(owner.into()),
        None => HolderId::Foreign(value.map(Arc::from)),
    };
    let after_owner = text.as_ref().and_then(|text| text.strip_prefix(VERSION_1)?.split_once(' '));
    let details = after_owner.and_then(|(_, details)| parse_details(details));
    let sends_wake_up = text.as_ref().is_some_and(|text| text.starts_with(FAMILY));
    let (mode, weight) = (Mode::Exclusive, 1);
    Holder { key: key.clone(), id, mode, weight, value: text, ttl, details, sends_wake_up }
}

fn parse_details(text: &str) -> Option<Box<HolderDetails>> {
    let mut fields = text.splitn(4, ' ');
    Some(Box::new(HolderDetails {
        acquired_ms: fields.next()?.parse().ok()?,
        process: Process { pid: fields.next()?.parse().ok()?, host: fields.next()?.into() },
        label: fields.next()?.into(),
    }))
}

/// The holders whose shares have not expired, if `value` is of format 2. Shares age with their key,
/// which has `ttl` left.
fn holders_of_format_2(key: &Key, value: &str, ttl: Duration) -> Option<Vec<Holder>> {
    let (header, lines) = value.strip_prefix(VERSION_2)?.split_once('\n')?;
    let (name, latest) = split_expiry(header)?;
    let mode = Mode::from_name(name).filter(|it| matches!(it, Mode::Shared | Mode::Permit))?;
    let holder = |line| {
        let (rest, expiry) = split_expiry(line)?;
        let (owner, details) = rest.split_once(' ')?;
        let left = (expiry + ttl).checked_sub(latest).filter(|left| !left.is_zero())?;
        let pieces = Vec::from_iter(details.split(r"\\").map(|piece| piece.replace(r"\n", "\n")));
        let text = format!("{owner} 1 {}", pieces.join(r"\"));
        let value = Some(format!("{VERSION_2}{name} {:013}\n{line}\n", expiry.as_millis()));
        Some(Holder { value, ..share_holder(key, mode, &text, left, Duration::ZERO) })
    };
    Some(lines.split_terminator('\n').filter_map(holder).collect())
}

fn split_expiry(line: &str) -> Option<(&str, Duration)> {
    let (rest, digits) = line.rsplit_once(' ').filter(|(_, it)| it.len() == EXPIRY_DIGITS)?;
    Some((rest, Duration::from_millis(digits.parse().ok()?)))
}
