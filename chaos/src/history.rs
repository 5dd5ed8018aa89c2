//! What the workers record, one line at a time, so that a killed worker loses nothing.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// Microseconds on a clock that all processes share.
pub type Time = u64;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as Time * 1_000_000 + time.tv_nsec as Time / 1000
}

/// The µs since 1970 at which that clock read zero, or a little less.
pub fn epoch() -> u64 {
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_1970.as_micros() as u64 - now() - 1
}

#[derive(Clone, Debug, Default)]
pub struct Grant {
    /// Redis granted it after this. For a request with a `keep`, that is before it was made.
    pub asked: Time,
    /// The lease was valid throughout `from..=until`, by its holder's own account.
    pub from: Time,
    pub until: Time,
    pub was_lost: bool,
    /// The ledger refused its write, having seen a higher fence.
    pub was_fenced_off: bool,
    pub keys: Vec<Key>,
    /// The other keys that may share its lease, with which it is lost.
    pub siblings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Key {
    pub name: String,
    pub fence: u64,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Exclusive,
    Shared,
    /// It was exclusive, and its holder has downgraded it. In a grace it keeps its fence.
    Downgraded,
    Permit {
        limit: u32,
        weight: u32,
    },
    /// It was spent with this weight, and has no fence.
    Rate(u32),
}

impl Key {
    fn to_word(&self) -> String {
        let Self { name, fence, mode } = self;
        match mode {
            Mode::Exclusive => format!("{name}={fence}"),
            Mode::Shared => format!("{name}={fence}=shared"),
            Mode::Downgraded => format!("{name}={fence}=downgraded"),
            Mode::Permit { limit, weight } => format!("{name}={fence}={limit}={weight}"),
            Mode::Rate(weight) => format!("{name}={fence}=rate={weight}"),
        }
    }

    fn from_word(word: &str) -> Option<Self> {
        let mut fields = word.split('=');
        let (name, fence) = (fields.next()?.into(), fields.next()?.parse().ok()?);
        let mode = match fields.next() {
            None => Mode::Exclusive,
            Some("shared") => Mode::Shared,
            Some("downgraded") => Mode::Downgraded,
            Some("rate") => Mode::Rate(fields.next()?.parse().ok()?),
            Some(limit) => {
                Mode::Permit { limit: limit.parse().ok()?, weight: fields.next()?.parse().ok()? }
            }
        };
        Some(Self { name, fence, mode })
    }
}

impl Grant {
    /// A later line with the same `id` replaces an earlier one.
    pub fn to_line(&self, id: u64) -> String {
        let Self { asked, from, until, was_lost, was_fenced_off, keys, siblings } = self;
        let mut line = format!("{id} {asked} {from} {until} {was_lost} {was_fenced_off}");
        for word in keys.iter().map(Key::to_word).chain(siblings.iter().cloned()) {
            let _ = write!(line, " {word}");
        }
        line + "\n"
    }

    fn from_line(line: &str) -> Option<(u64, Self)> {
        let [id, asked, from, until, was_lost, was_fenced_off, words @ ..] =
            &line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (keys, siblings): (Vec<&str>, _) = words.iter().partition(|word| word.contains('='));
        let grant = Self {
            asked: asked.parse().ok()?,
            from: from.parse().ok()?,
            until: until.parse().ok()?,
            was_lost: was_lost.parse().ok()?,
            was_fenced_off: was_fenced_off.parse().ok()?,
            keys: keys.into_iter().map(Key::from_word).collect::<Option<_>>()?,
            siblings: siblings.into_iter().map(String::from).collect(),
        };
        Some((id.parse().ok()?, grant))
    }
}

/// Reads every worker's file in `folder`.
pub fn read(folder: &Path) -> Result<Vec<Grant>> {
    let mut grants = HashMap::new();
    for file in folder.read_dir()? {
        let text = std::fs::read_to_string(file?.path())?;
        // A kill can cut the last line short.
        for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            let (id, grant) =
                Grant::from_line(line).with_context(|| format!("a bad line: {line}"))?;
            grants.insert(id, grant);
        }
    }
    Ok(grants.into_values().collect())
}

pub fn bytes_written(folder: &Path) -> u64 {
    let files = folder.read_dir().into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}
