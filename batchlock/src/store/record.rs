//! The value stored under a held key: `batchlock/1 <locker>-<token> <ms> <pid> <host> <label>`.

use super::Token;

const FAMILY: &str = "batchlock/";
const VERSION_1: &str = "batchlock/1 ";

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

    /// The start of every record written with `token`, and of no other.
    pub(crate) fn stamp(&self, token: Token) -> String {
        self.start_record(token, 0)
    }

    /// The token of a record that this locker wrote.
    pub(crate) fn token_in(&self, value: &[u8]) -> Option<Token> {
        let rest = str::from_utf8(value).ok()?.strip_prefix(VERSION_1)?.strip_prefix(&self.id)?;
        rest.strip_prefix('-')?.split_once(' ')?.0.parse().ok().map(Token)
    }

    pub(crate) fn record(&self, token: Token, acquired_ms: u64, label: &str) -> Vec<u8> {
        let mut record = self.start_record(token, 22 + self.process.len() + label.len());
        record.extend([itoa::Buffer::new().format(acquired_ms), " ", &self.process, " ", label]);
        record.into_bytes()
    }

    /// The stamp, with `room` for more.
    fn start_record(&self, token: Token, room: usize) -> String {
        let mut stamp = String::with_capacity(64 + room);
        stamp.extend([VERSION_1, &self.id, "-", itoa::Buffer::new().format(token.0), " "]);
        stamp
    }
}

/// Whether a batchlock of any release wrote `value`, and so will send a wake-up on release.
pub(crate) fn is_ours(value: &[u8]) -> bool {
    value.starts_with(FAMILY.as_bytes())
}

#[derive(Debug, PartialEq)]
pub(crate) struct Record<'a> {
    pub(crate) acquired_ms: u64,
    pub(crate) pid: u32,
    pub(crate) host: &'a str,
    pub(crate) label: &'a str,
}

impl<'a> Record<'a> {
    pub(crate) fn parse(value: &'a str) -> Option<Self> {
        let mut fields = value.strip_prefix(VERSION_1)?.splitn(5, ' ').skip(1);
        Some(Self {
            acquired_ms: fields.next()?.parse().ok()?,
            pid: fields.next()?.parse().ok()?,
            host: fields.next()?,
            label: fields.next()?,
        })
    }
}
