//! What is stored under a key. Its rows are the model of `shares.lua`.

use std::sync::Arc;
use std::time::Duration;

use crate::Mode;
use crate::store::record::{self, Shares};
use crate::store::{Occupant, Usage};

#[derive(Debug)]
pub(super) enum Value {
    Plain { bytes: Arc<[u8]>, expires: Duration },
    Rows(Mode, Vec<Row>),
}

#[derive(Debug)]
pub(super) struct Row {
    pub(super) owner: String,
    pub(super) who: String,
    pub(super) expires: Duration,
}

impl Value {
    pub(super) fn plain(bytes: Arc<[u8]>, expires: Duration) -> Self {
        Self::Plain { bytes, expires }
    }

    pub(super) fn expires(&self) -> Duration {
        match self {
            Self::Plain { expires, .. } => *expires,
            Self::Rows(_, rows) => rows.iter().map(|row| row.expires).max().unwrap_or_default(),
        }
    }

    /// When an expiry next changes its usage.
    pub(super) fn next_change(&self, now: Duration) -> Duration {
        let permit = self.soonest(now).filter(|_| matches!(self, Self::Rows(Mode::Permit, _)));
        permit.map_or_else(|| self.expires(), |row| row.expires)
    }

    pub(super) fn usage(&self, now: Duration) -> Usage {
        match self {
            _ if self.expires() <= now => Usage::Free,
            Self::Plain { .. } => Usage::Exclusive,
            Self::Rows(mode, _) => Usage::of(*mode, self.rows(now).count()),
        }
    }

    pub(super) fn has(&self, owner: &str, now: Duration) -> bool {
        match self {
            Self::Plain { bytes, expires } => now < *expires && record::is_owned_by(bytes, owner),
            Self::Rows(..) => self.rows(now).any(|row| row.owner == owner),
        }
    }

    pub(super) fn extend(&mut self, owner: &str, until: Duration) {
        match self {
            Self::Plain { expires, .. } => *expires = until,
            Self::Rows(_, rows) => (rows.iter_mut().filter(|row| row.owner == owner))
                .for_each(|row| row.expires = row.expires.max(until)),
        }
    }

    /// Adds a row to a key that has room for it.
    pub(super) fn add_row(&mut self, mode: Mode, row: Row, now: Duration) {
        match self {
            Self::Rows(old_mode, rows) => {
                rows.retain(|row| now < row.expires);
                rows.insert(rows.partition_point(|it| it.owner[..8] <= row.owner[..8]), row);
                *old_mode = mode;
            }
            Self::Plain { .. } => *self = Self::Rows(mode, vec![row]),
        }
    }

    /// Returns whether any row is left.
    pub(super) fn remove_row(&mut self, owner: &str) -> bool {
        let Self::Rows(_, rows) = self else { return false };
        rows.retain(|row| row.owner != owner);
        !rows.is_empty()
    }

    /// Ends the holders that the value `seen` shows, and returns whether there were any.
    pub(super) fn evict(&mut self, seen: &[u8], now: Duration) -> bool {
        match self {
            Self::Plain { bytes, expires } => {
                record::stamp_in(bytes) == record::stamp_in(seen) && now < std::mem::take(expires)
            }
            Self::Rows(..) => {
                let seen = String::from_utf8_lossy(seen);
                let owners = Vec::from_iter(Shares::parse(&seen).iter().flat_map(Shares::owners));
                let was_held = owners.iter().any(|owner| self.has(owner, now));
                owners.iter().for_each(|owner| _ = self.remove_row(owner));
                was_held
            }
        }
    }

    pub(super) fn whole(&self, now: Duration) -> Occupant {
        self.occupant(self.rows(now), now)
    }

    /// Of its rows, only the one that expires first.
    pub(super) fn one_occupant(&self, now: Duration) -> Occupant {
        self.occupant(self.soonest(now).into_iter(), now)
    }

    fn occupant<'a>(&self, rows: impl Iterator<Item = &'a Row> + Clone, now: Duration) -> Occupant {
        let (value, expires) = match self {
            Self::Plain { bytes, expires } => (bytes.to_vec(), *expires),
            Self::Rows(mode, _) => {
                let lines = rows.clone().map(|row| (&*row.owner, &*row.who, row.expires));
                let latest = rows.map(|row| row.expires).max();
                (Shares::write(*mode, lines).into(), latest.unwrap_or(now))
            }
        };
        Occupant { value: Some(value), ttl: Some(expires - now) }
    }

    fn soonest(&self, now: Duration) -> Option<&Row> {
        self.rows(now).min_by_key(|row| row.expires)
    }

    fn rows(&self, now: Duration) -> impl Iterator<Item = &Row> + Clone {
        let rows = if let Self::Rows(_, rows) = self { &rows[..] } else { &[] };
        rows.iter().filter(move |row| now < row.expires)
    }
}
