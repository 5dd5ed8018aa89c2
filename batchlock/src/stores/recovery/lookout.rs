//! Decides, from a primary's marker and from what this locker remembers, whether a grace begins and
//! how long it lasts.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::marker::{Inheritance, Marker, Sighting};
use super::standing::{Cause, Standing};
use crate::protocol::{Generation, Incarnation, MAX_SPAN};

/// The grace of an empty server on this machine, which cannot show whether it is new or has
/// restarted. Tests start many. Any locker that knew it reconnects in this time, and extends it.
const NEW_SERVER_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(crate) struct RecoverySettings {
    /// With zero, the locker ignores every grace, and writes no marker.
    pub(crate) grace: Duration,
    pub(crate) allows_eviction: bool,
    /// How long the old primary may go on granting, after a promoted one has been seen.
    pub(crate) handover: Duration,
    /// The store only reports a grace, because the quorum's vote allows for it.
    pub(crate) is_quorum_member: bool,
}

/// Counts the incarnations that one locker has met. Its clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Generations(Arc<AtomicU32>);

/// What one locker knows about the primary at one address.
pub(crate) struct Lookout {
    pub(crate) settings: RecoverySettings,
    generations: Generations,
    known: Option<Known>,
}

struct Known {
    marker: Marker,
    standing: Standing,
    /// When the latest call was sent to this incarnation.
    last_used: Instant,
}

/// The result of looking at a primary.
pub(crate) struct Review {
    pub(crate) standing: Standing,
    /// The locker knew an earlier incarnation, which may have had its leases.
    pub(crate) has_changed: bool,
    /// A grace is running that the locker did not know of.
    pub(crate) is_new_grace: bool,
}

impl RecoverySettings {
    pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(10);

    /// The settings for a lone server, with eviction treated as a fault.
    pub(crate) fn new(grace: Duration) -> Self {
        let (grace, handover) = (grace.min(MAX_SPAN), Duration::ZERO);
        Self { grace, allows_eviction: false, handover, is_quorum_member: false }
    }

    pub(crate) fn needs_endorsement(&self) -> bool {
        !self.handover.is_zero() && !self.grace.is_zero()
    }

    pub(crate) fn minds_eviction(&self) -> bool {
        !self.allows_eviction && !self.grace.is_zero()
    }
}

impl Generations {
    pub(crate) fn current(&self) -> Generation {
        Generation(self.0.load(Relaxed))
    }

    fn next(&self) -> Generation {
        Generation(self.0.fetch_add(1, Relaxed) + 1)
    }
}

impl Lookout {
    pub(crate) fn new(settings: RecoverySettings, generations: Generations) -> Self {
        Self { settings, generations, known: None }
    }

    /// The marker as this locker last knew it.
    pub(crate) fn marker(&self) -> Option<&Marker> {
        self.known.as_ref().map(|known| &known.marker)
    }

    /// The standing for a call that is sent `now`, or `None` if the primary must be looked at first.
    /// A grace is over only when the marker says so, because another locker may have extended it.
    pub(crate) fn standing(&mut self, now: Instant) -> Option<&Standing> {
        let known = self.known.as_mut()?;
        let needs_a_look = |(_, left): (_, Duration)| left.is_zero() || known.standing.is_old(now);
        if known.standing.grace(now).is_some_and(needs_a_look) {
            return None;
        }
        (known.last_used, known.standing.generation) = (now, self.generations.current());
        Some(&known.standing)
    }

    /// A look that was sent at `sent` has found nothing changed.
    pub(crate) fn note_unchanged(&mut self, sent: Instant) {
        if let Some(Known { standing, .. }) = &mut self.known {
            standing.looked_at = standing.looked_at.max(sent);
        }
    }

    /// The marker that the primary should have. `found` is the one that it has.
    pub(crate) fn propose(&self, found: Option<Marker>, seen: &Sighting, now: Instant) -> Marker {
        let (remembered, predecessor) = match &self.known {
            Some(known) if known.marker.names(seen) => (Some(known.marker), None),
            known => (None, known.as_ref()),
        };
        // A marker that goes missing within one incarnation was deleted on purpose.
        let current = found.filter(|marker| marker.names(seen)).or(remembered);
        let mut marker = current.unwrap_or_else(|| Self::first_marker(found.is_some(), seen));
        // A locker that ignores graces writes no marker, so no other would know a random id.
        if self.settings.grace.is_zero() && current.is_none() && seen.run.is_none() {
            marker.id = Incarnation::NAMELESS;
        }
        marker.follow_clock(seen.time);
        if marker.run.is_none() {
            (marker.run, marker.promotion) = (seen.run, seen.promotion);
        }
        if remembered.is_none() {
            let unused_for = predecessor.map(|known| now - known.last_used);
            self.extend_grace(&mut marker, seen, unused_for, current.is_none());
        }
        if self.settings.minds_eviction() {
            marker.note_evictions(seen, self.settings.grace);
        }
        marker
    }

    /// Takes in the `marker` that the primary now has.
    pub(crate) fn accept(&mut self, marker: Marker, seen: &Sighting, now: Instant) -> Review {
        let earlier = self.known.as_ref().map(|known| known.standing);
        let same = earlier.filter(|standing| standing.id == marker.id);
        let met_in = same.map_or_else(|| self.generations.next(), |standing| standing.met_in);
        let generation = self.generations.current();
        let standing = Standing { met_in, generation, ..self.judge(&marker, seen, now) };
        self.known = Some(Known { marker, standing, last_used: now });
        Review {
            standing,
            has_changed: earlier.is_some() && same.is_none(),
            is_new_grace: standing.grace.is_some()
                && standing.grace != same.and_then(|it| it.grace),
        }
    }

    /// What `marker` means for this locker's calls. The generations are left at zero.
    pub(crate) fn judge(&self, marker: &Marker, seen: &Sighting, now: Instant) -> Standing {
        let local = |time: Duration| match time.checked_sub(seen.time) {
            Some(ahead) => now + ahead.min(MAX_SPAN),
            None => now.checked_sub(seen.time - time).unwrap_or(now),
        };
        let is_evicting = self.settings.minds_eviction()
            && marker.eviction_grace_ends > marker.grace_ends.max(seen.time);
        let cause = match marker.inheritance {
            _ if is_evicting => Cause::Eviction,
            _ if marker.promotion.is_some() => Cause::Promotion,
            Inheritance::Unknown => Cause::NewServer,
            Inheritance::Nothing | Inheritance::Data => Cause::Start,
        };
        let opens = match self.settings {
            RecoverySettings { grace: Duration::ZERO, .. } => None,
            settings if settings.allows_eviction => Some(marker.grace_ends),
            _ => Some(marker.grace_ends.max(marker.eviction_grace_ends)),
        };
        let has_inherited = marker.inheritance == Inheritance::Data;
        Standing {
            id: marker.id,
            met_in: Generation::default(),
            generation: Generation::default(),
            young_until: now + self.settings.grace.saturating_sub(seen.uptime),
            looked_at: now,
            grace: opens.filter(|opens| seen.time < *opens).map(|_| cause),
            opens_at: opens.map(local),
            is_quorum_member: self.settings.is_quorum_member,
            needs_endorsement: self.settings.needs_endorsement(),
            restores_until: (seen.time < marker.grace_ends).then(|| local(marker.grace_ends)),
            own_fences_from: if has_inherited { marker.began.as_micros() as u64 } else { 1 },
            takes_tickets_from: match has_inherited || marker.promotion.is_some() {
                _ if !seen.is_in_a_cluster => Duration::MAX,
                true => marker.began,
                false => Duration::ZERO,
            },
        }
    }

    /// Makes the grace of an incarnation that this locker has just met as long as the locker's own.
    /// If the locker knew an earlier one, it last used that `unused_for` ago.
    fn extend_grace(
        &self,
        marker: &mut Marker,
        seen: &Sighting,
        unused_for: Option<Duration>,
        is_first: bool,
    ) {
        let may_be_new = seen.is_local && unused_for.is_none();
        if marker.inheritance == Inheritance::Unknown && !may_be_new {
            marker.inheritance = Inheritance::Nothing;
        }
        let last_used = unused_for.map_or(Duration::ZERO, |span| seen.time.saturating_sub(span));
        let handover = marker.promotion.map_or(Duration::ZERO, |_| self.settings.handover);
        let full = marker.began.max(last_used) + handover + self.settings.grace;
        match marker.inheritance {
            Inheritance::Unknown if is_first => {
                marker.grace_ends = full.min(seen.time + NEW_SERVER_GRACE)
            }
            Inheritance::Unknown => {}
            Inheritance::Nothing | Inheritance::Data => {
                marker.grace_ends = full.max(marker.grace_ends)
            }
        }
    }

    /// A server that was never a replica has been the primary since it started. Of any other,
    /// nothing tells when it was promoted.
    fn first_marker(has_older_marker: bool, seen: &Sighting) -> Marker {
        let (inheritance, age) = match (has_older_marker, seen.promotion) {
            (true, Some(_)) => (Inheritance::Data, Duration::ZERO),
            (true, None) => (Inheritance::Data, seen.uptime),
            (false, Some(_)) => (Inheritance::Nothing, Duration::ZERO),
            (false, None) => (Inheritance::Unknown, seen.uptime),
        };
        Marker::new(seen, inheritance, seen.time.saturating_sub(age))
    }
}
