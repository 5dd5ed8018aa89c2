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

#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub asked: Time,
    /// The lease was valid throughout `from..=until`, by its holder's own account.
    pub from: Time,
    pub until: Time,
    pub was_lost: bool,
    /// The ledger refused its write, having seen a higher fence.
    pub was_fenced_off: bool,
    pub fences: Vec<(String, u64)>,
}

impl Grant {
    /// A later line with the same `id` replaces an earlier one.
    pub fn to_line(&self, id: u64) -> String {
        let Self { asked, from, until, was_lost, was_fenced_off, fences } = self;
        let mut line = format!("{id} {asked} {from} {until} {was_lost} {was_fenced_off}");
        for (key, fence) in fences {
            let _ = write!(line, " {key}={fence}");
        }
        line + "\n"
    }

    fn from_line(line: &str) -> Option<(u64, Self)> {
        let [id, asked, from, until, was_lost, was_fenced_off, fences @ ..] =
            &line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let fence = |pair: &&str| {
            pair.split_once('=').and_then(|(key, fence)| Some((key.into(), fence.parse().ok()?)))
        };
        let grant = Self {
            asked: asked.parse().ok()?,
            from: from.parse().ok()?,
            until: until.parse().ok()?,
            was_lost: was_lost.parse().ok()?,
            was_fenced_off: was_fenced_off.parse().ok()?,
            fences: fences.iter().map(fence).collect::<Option<_>>()?,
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
