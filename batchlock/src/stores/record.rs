//! Writes and reads the value that is stored under a held key. `docs/stored-format.md` describes
//! it.
//!
//! ```text
//!     batchlock/1 <owner> <details>        an exclusive key
//!
//!     batchlock/2 <mode> <expiry>          a shared or permit key,
//!     <owner> <details> <expiry>           with a line for each share
//! ```
//!
//! An owner is `<locker>-<token>`, and the details are `<ms> <pid> <host> <label>`.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    Holder, HolderDetails, HolderId, Identity, Key, LeaseSummary, Mode, Process, Token,
};

const FAMILY: &str = "batchlock/";
const VERSION_1: &str = "batchlock/1 ";
const VERSION_2: &str = "batchlock/2 ";
const EXPIRY_DIGITS: usize = 13;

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

/// The details of a share. They are escaped, because a newline in a label would forge another
/// share.
pub(super) fn share_details(locker: &Identity, acquired_ms: u64, label: &str) -> String {
    format!("{acquired_ms} {} {label}", locker.process).replace('\\', r"\\").replace('\n', r"\n")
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

/// Reads the holders of a key that exists, oldest first. `value` is `None` if it is not a string.
pub(super) fn holders(key: &Key, value: Option<&[u8]>, ttl: Option<Duration>) -> Vec<Holder> {
    let text = value.map(String::from_utf8_lossy);
    let Some((list, ttl)) = text.as_deref().and_then(ShareList::parse).zip(ttl) else {
        return vec![sole_holder(key, value, ttl)];
    };
    let mut holders = Vec::from_iter(list.holders(key, ttl));
    holders.sort_by_key(Holder::acquired_at);
    holders
}

/// Reads the holder that a refusal names. A key that exists has one, even in its last millisecond.
pub(super) fn one_holder(key: &Key, value: Option<&[u8]>, ttl: Option<Duration>) -> Box<Holder> {
    let mut all = holders(key, value, ttl.map(|ttl| ttl.max(Duration::from_millis(1))));
    all.pop().unwrap_or_else(|| sole_holder(key, value, ttl)).into()
}

/// Describes one of this locker's own leases as a store would, without asking the store.
pub(crate) fn own_holder(locker: &Identity, key: &Key, lease: LeaseSummary) -> Holder {
    let LeaseSummary { token, mode, label, acquired_ms, ttl } = lease;
    let owner = locker.owner(token);
    let value = if mode == Mode::Exclusive {
        exclusive(locker, token, acquired_ms, label)
    } else {
        let expiry = Duration::from_millis(acquired_ms) + ttl.unwrap_or_default();
        let details = share_details(locker, acquired_ms, label);
        ShareList::write(mode, [(&*owner, &*details, expiry)].into_iter())
    };
    let details =
        HolderDetails { acquired_ms, process: locker.process.clone(), label: label.into() };
    Holder {
        key: key.clone(),
        id: HolderId::Lease(owner.into()),
        mode,
        value: Some(value),
        ttl,
        details: Some(details.into()),
        sends_wake_up: true,
    }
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
    Holder { key: key.clone(), id, mode: Mode::Exclusive, value: text, ttl, details, sends_wake_up }
}

fn parse_details(text: &str) -> Option<Box<HolderDetails>> {
    let mut fields = text.splitn(4, ' ');
    Some(Box::new(HolderDetails {
        acquired_ms: fields.next()?.parse().ok()?,
        process: Process { pid: fields.next()?.parse().ok()?, host: fields.next()?.into() },
        label: fields.next()?.into(),
    }))
}

/// The value of a shared or permit key.
pub(super) struct ShareList<'a> {
    mode: Mode,
    /// The key's expiry, which is that of its latest share.
    expiry: Duration,
    shares: &'a str,
}

impl<'a> ShareList<'a> {
    fn parse(value: &'a str) -> Option<Self> {
        let (header, shares) = value.strip_prefix(VERSION_2)?.split_once('\n')?;
        let (name, expiry) = split_expiry(header)?;
        let mode = [Mode::Shared, Mode::Permit].into_iter().find(|mode| mode.name() == name)?;
        Some(Self { mode, expiry, shares })
    }

    /// Writes a whole value. Each share is given as its owner, its details and its expiry.
    pub(super) fn write<'b>(
        mode: Mode,
        shares: impl Iterator<Item = (&'b str, &'b str, Duration)> + Clone,
    ) -> String {
        let latest = shares.clone().map(|(.., expiry)| expiry).max().unwrap_or_default();
        let mut value = format!("{VERSION_2}{} {:013}\n", mode.name(), latest.as_millis());
        for (owner, details, expiry) in shares {
            let _ = writeln!(value, "{owner} {details} {:013}", expiry.as_millis());
        }
        value
    }

    /// The holders whose shares have not expired. Shares age with their key, which has `ttl` left.
    fn holders(&self, key: &Key, ttl: Duration) -> impl Iterator<Item = Holder> {
        self.shares().filter_map(move |share @ (owner, details, expiry)| {
            let ttl = (expiry + ttl).checked_sub(self.expiry).filter(|left| !left.is_zero())?;
            let pieces =
                Vec::from_iter(details.split(r"\\").map(|piece| piece.replace(r"\n", "\n")));
            Some(Holder {
                key: key.clone(),
                id: HolderId::Lease(owner.into()),
                mode: self.mode,
                value: Some(Self::write(self.mode, [share].into_iter())),
                ttl: Some(ttl),
                details: parse_details(&pieces.join(r"\")),
                sends_wake_up: true,
            })
        })
    }

    fn shares(&self) -> impl Iterator<Item = (&'a str, &'a str, Duration)> + use<'a> {
        self.shares.split_terminator('\n').filter_map(|line| {
            let (rest, expiry) = split_expiry(line)?;
            let (owner, details) = rest.split_once(' ')?;
            Some((owner, details, expiry))
        })
    }
}

fn split_expiry(line: &str) -> Option<(&str, Duration)> {
    let (rest, digits) = line.rsplit_once(' ').filter(|(_, it)| it.len() == EXPIRY_DIGITS)?;
    Some((rest, Duration::from_millis(digits.parse().ok()?)))
}
