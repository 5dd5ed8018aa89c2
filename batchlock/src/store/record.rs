//! The value stored under a held key. `docs/stored-format.md` describes both kinds.
//!
//! ```text
//! batchlock/1 <owner> <who>            an exclusive key
//!
//! batchlock/2 <mode> <expiry>          a shared or permit key,
//! <owner> <who> <expiry>               with a row for each lease
//! ```
//!
//! An owner is `<locker>-<token>`, and who is `<ms> <pid> <host> <label>`.

use std::fmt::Write;
use std::time::Duration;

use super::Token;
use crate::Mode;

const FAMILY: &str = "batchlock/";
const VERSION_1: &str = "batchlock/1 ";
const VERSION_2: &str = "batchlock/2 ";
const EXPIRY_DIGITS: usize = 13;

/// Who a locker is, in records and queues.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) id: String,
    /// `<pid> <host>`
    pub(crate) process: String,
}

impl Identity {
    pub(crate) fn new(id: [u8; 12]) -> Self {
        let host = gethostname::gethostname().to_string_lossy().replace(' ', "_");
        Self {
            id: id.map(|byte| format!("{byte:02x}")).concat(),
            process: format!("{} {host}", std::process::id()),
        }
    }

    pub(crate) fn owner(&self, token: Token) -> String {
        [&self.id, "-", itoa::Buffer::new().format(token.0)].concat()
    }

    /// Replaces `text` with the start of every record written with `token`, and of no other.
    pub(crate) fn stamp<'a>(&self, token: Token, text: &'a mut String) -> &'a str {
        text.clear();
        text.extend([VERSION_1, &self.id, "-", itoa::Buffer::new().format(token.0), " "]);
        text
    }

    /// This locker's tokens in a value.
    pub(crate) fn tokens_in(&self, value: &[u8]) -> Vec<Token> {
        let value = String::from_utf8_lossy(value);
        let exclusive = value.strip_prefix(VERSION_1).and_then(|rest| rest.split(' ').next());
        let shares = Shares::parse(&value);
        let token = |owner: &str| owner.strip_prefix(&self.id)?.strip_prefix('-')?.parse().ok();
        let owners = exclusive.into_iter().chain(shares.iter().flat_map(Shares::owners));
        owners.filter_map(token).map(Token).collect()
    }

    pub(crate) fn record(&self, token: Token, acquired_ms: u64, label: &str) -> Vec<u8> {
        let mut record = String::with_capacity(96 + self.process.len() + label.len());
        self.write_record(token, itoa::Buffer::new().format(acquired_ms), label, &mut record);
        record.into_bytes()
    }

    /// Replaces `text`, so that one buffer serves a whole call.
    pub(crate) fn write_record(
        &self,
        token: Token,
        acquired_ms: &str,
        label: &str,
        text: &mut String,
    ) {
        self.stamp(token, text);
        text.extend([acquired_ms, " ", &self.process, " ", label]);
    }

    /// It is escaped, since a newline would forge a row.
    pub(crate) fn who_in_a_row(&self, acquired_ms: u64, label: &str) -> String {
        format!("{acquired_ms} {} {label}", self.process).replace('\\', r"\\").replace('\n', r"\n")
    }
}

/// Whether a batchlock of any release wrote `value`, and so will send a wake-up on release.
pub(crate) fn is_ours(value: &[u8]) -> bool {
    value.starts_with(FAMILY.as_bytes())
}

/// What stays the same in a holder's value on each member of a quorum. Their times differ.
pub(crate) fn stamp_in(value: &[u8]) -> &[u8] {
    let owner = value.strip_prefix(VERSION_1.as_bytes());
    let end = owner.and_then(|rest| rest.iter().position(|byte| *byte == b' '));
    end.map_or(value, |end| &value[..=VERSION_1.len() + end])
}

/// Whether `value` is the record of an exclusive key that `owner` has.
pub(crate) fn is_owned_by(value: &[u8], owner: &str) -> bool {
    let mut parts = [VERSION_1, owner, " "].into_iter();
    parts.try_fold(value, |rest, part| rest.strip_prefix(part.as_bytes())).is_some()
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Who {
    pub(crate) acquired_ms: u64,
    pub(crate) pid: u32,
    pub(crate) host: String,
    pub(crate) label: String,
}

impl Who {
    /// The holder of an exclusive key.
    pub(crate) fn in_record(value: &str) -> Option<Self> {
        Self::parse(value.strip_prefix(VERSION_1)?.split_once(' ')?.1)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(4, ' ');
        Some(Self {
            acquired_ms: fields.next()?.parse().ok()?,
            pid: fields.next()?.parse().ok()?,
            host: fields.next()?.into(),
            label: fields.next()?.into(),
        })
    }
}

/// The value of a shared or permit key.
pub(crate) struct Shares<'a> {
    pub(crate) mode: Mode,
    /// That of the key, and so of its latest row.
    expiry: Duration,
    rows: &'a str,
}

/// A row that has not expired.
pub(crate) struct LiveRow {
    /// The key's value, if this were its only row.
    pub(crate) value: String,
    pub(crate) who: Option<Who>,
    pub(crate) ttl: Duration,
}

impl<'a> Shares<'a> {
    pub(crate) fn parse(value: &'a str) -> Option<Self> {
        let (header, rows) = value.strip_prefix(VERSION_2)?.split_once('\n')?;
        let (name, expiry) = split_expiry(header)?;
        let mode = [Mode::Shared, Mode::Permit].into_iter().find(|mode| mode.name() == name)?;
        Some(Self { mode, expiry, rows })
    }

    /// Each row is an owner, who that is, and its expiry.
    pub(crate) fn write<'b>(
        mode: Mode,
        rows: impl Iterator<Item = (&'b str, &'b str, Duration)> + Clone,
    ) -> String {
        let latest = rows.clone().map(|(.., expiry)| expiry).max().unwrap_or_default();
        let mut value = format!("{VERSION_2}{} {:013}\n", mode.name(), latest.as_millis());
        for (owner, who, expiry) in rows {
            let _ = writeln!(value, "{owner} {who} {:013}", expiry.as_millis());
        }
        value
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.rows().map(|(owner, ..)| owner)
    }

    /// The rows age with their key, which has `ttl` left.
    pub(crate) fn live_rows(&self, ttl: Duration) -> impl Iterator<Item = LiveRow> {
        self.rows().filter_map(move |row @ (_, who, expiry)| {
            let ttl = (expiry + ttl).checked_sub(self.expiry).filter(|left| !left.is_zero())?;
            let pieces = Vec::from_iter(who.split(r"\\").map(|piece| piece.replace(r"\n", "\n")));
            let value = Self::write(self.mode, [row].into_iter());
            Some(LiveRow { value, who: Who::parse(&pieces.join(r"\")), ttl })
        })
    }

    fn rows(&self) -> impl Iterator<Item = (&'a str, &'a str, Duration)> + use<'a> {
        self.rows.split_terminator('\n').filter_map(|line| {
            let (rest, expiry) = split_expiry(line)?;
            let (owner, who) = rest.split_once(' ')?;
            Some((owner, who, expiry))
        })
    }
}

fn split_expiry(line: &str) -> Option<(&str, Duration)> {
    let (rest, digits) = line.rsplit_once(' ').filter(|(_, it)| it.len() == EXPIRY_DIGITS)?;
    Some((rest, Duration::from_millis(digits.parse().ok()?)))
}
