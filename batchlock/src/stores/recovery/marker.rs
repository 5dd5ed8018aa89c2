//! The *marker* is the one value through which all the lockers of a primary agree on its grace.
//! `docs/stored-format.md` describes it.

use std::fmt;
use std::time::Duration;

use sha1_smol::Sha1;

const VERSION: &str = "batchlock/marker/1";

/// What a locker has just seen of a primary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sighting {
    /// The server's time since 1970.
    pub(crate) time: Duration,
    /// Names the server's process, if the server tells that.
    pub(crate) run: Option<u64>,
    /// Names the server's latest promotion from a replica. The server may forget this.
    pub(crate) promotion: Option<u64>,
    /// The server has been running for at least this long.
    pub(crate) uptime: Duration,
    /// How many keys the server has evicted, if it tells that.
    pub(crate) evictions: Option<u64>,
    /// The server is on the locker's own machine.
    pub(crate) is_local: bool,
    pub(crate) is_in_a_cluster: bool,
    /// An incarnation that is known by other means to be this one. It counts only where a `run` is
    /// missing.
    pub(crate) recognized: Option<u64>,
}

/// Every time in it is on the server's clock, since 1970.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Marker {
    /// The incarnation's id.
    pub(crate) id: u64,
    pub(crate) run: Option<u64>,
    pub(super) promotion: Option<u64>,
    pub(super) inheritance: Inheritance,
    /// The incarnation began at this time, or earlier.
    pub(super) began: Duration,
    pub(super) grace_ends: Duration,
    pub(super) evictions: u64,
    /// When `evictions` was seen to change, or zero.
    pub(super) evicted_at: Duration,
    pub(super) eviction_grace_ends: Duration,
}

/// What an incarnation is known to have taken over from an earlier one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Inheritance {
    /// It had no marker, and it passes for a new server, because no locker has said otherwise.
    Unknown,
    /// It had no marker, so it began without a fence counter too.
    Nothing,
    /// It had another incarnation's marker, and perhaps that one's keys.
    Data,
}

impl Marker {
    /// The first marker of an incarnation. It has no grace yet.
    pub(super) fn new(seen: &Sighting, inheritance: Inheritance, began: Duration) -> Self {
        let name =
            |run| fingerprint(format!("{run:x} {:x}", seen.promotion.unwrap_or(0)).as_bytes());
        Self {
            id: seen.run.map_or_else(|| fastrand::u64(..), name),
            run: seen.run,
            promotion: seen.promotion,
            inheritance,
            began,
            grace_ends: began,
            evictions: 0,
            evicted_at: Duration::ZERO,
            eviction_grace_ends: Duration::ZERO,
        }
    }

    /// Whether this is the marker of the incarnation that was `seen`. A server that fails back is
    /// the same process, and differs only by its promotion.
    pub(crate) fn names(&self, seen: &Sighting) -> bool {
        match self.run.zip(seen.run) {
            Some((ours, theirs)) => {
                ours == theirs && (seen.promotion.is_none() || seen.promotion == self.promotion)
            }
            None => seen.recognized == Some(self.id),
        }
    }

    /// Any change in the count of evictions starts a `grace`, since any key may have been a lock.
    pub(super) fn note_evictions(&mut self, seen: &Sighting, grace: Duration) {
        if let Some(count) = seen.evictions.filter(|count| *count != self.evictions) {
            (self.evictions, self.evicted_at) = (count, seen.time);
        }
        if !self.evicted_at.is_zero() {
            self.eviction_grace_ends = self.eviction_grace_ends.max(self.evicted_at + grace);
        }
    }

    /// If the server's clock has been set back, moves each grace back too. Otherwise it would last
    /// until the clock had caught up.
    pub(super) fn follow_clock(&mut self, time: Duration) {
        let graces = [
            (&mut self.began, &mut self.grace_ends),
            (&mut self.evicted_at, &mut self.eviction_grace_ends),
        ];
        for (start, end) in graces {
            let ahead = start.saturating_sub(time);
            (*start, *end) = (*start - ahead, end.saturating_sub(ahead));
        }
    }

    /// Further fields are ignored, so that a later release can add some.
    pub(crate) fn parse(value: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value).ok()?.strip_prefix(VERSION)?.split_whitespace();
        let mut name = || u64::from_str_radix(fields.next()?, 16).ok();
        let (id, run, promotion) = (name()?, name()?, name()?);
        let inheritance = fields.next()?;
        let inheritance = Inheritance::ALL.into_iter().find(|it| it.name() == inheritance)?;
        let mut number = || fields.next()?.parse::<u64>().ok();
        Some(Self {
            id,
            run: Some(run).filter(|run| *run != 0),
            promotion: Some(promotion).filter(|promotion| *promotion != 0),
            inheritance,
            began: Duration::from_micros(number()?),
            grace_ends: Duration::from_micros(number()?),
            evictions: number()?,
            evicted_at: Duration::from_micros(number()?),
            eviction_grace_ends: Duration::from_micros(number()?),
        })
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [run, promotion] = [self.run, self.promotion].map(Option::unwrap_or_default);
        let [began, grace_ends, evicted_at, eviction_grace_ends] =
            [self.began, self.grace_ends, self.evicted_at, self.eviction_grace_ends]
                .map(|time| time.as_micros());
        let (Self { id, evictions, .. }, inheritance) = (self, self.inheritance.name());
        write!(
            f,
            "{VERSION} {id:x} {run:x} {promotion:x} {inheritance} {began} {grace_ends} \
             {evictions} {evicted_at} {eviction_grace_ends}"
        )
    }
}

impl Inheritance {
    const ALL: [Self; 3] = [Self::Unknown, Self::Nothing, Self::Data];

    fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Nothing => "nothing",
            Self::Data => "data",
        }
    }
}

/// A short name for a long one. It is stored, so it must be the same in every release.
pub(crate) fn fingerprint(name: &[u8]) -> u64 {
    let digest = Sha1::from(name).digest().bytes();
    u64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}
