//! The engine's deadlines, in one ordered set.

use std::collections::BTreeSet;
use std::time::Instant;

use super::Id;
use crate::input::keys::Key;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Waiter(Id),
    Hold(Id),
    Line(Key),
}

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Instant, Timer)>);

impl Timers {
    /// Moves `timer` to `at`, or stops it. Its owner keeps `armed`, the time it is set for, and
    /// clears that when it fires.
    pub(super) fn set(&mut self, timer: Timer, armed: &mut Option<Instant>, at: Option<Instant>) {
        if *armed == at {
            return;
        }
        if let Some(old) = std::mem::replace(armed, at) {
            self.0.remove(&(old, timer.clone()));
        }
        self.0.extend(at.map(|at| (at, timer)));
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.next().filter(|at| *at <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }
}

pub(super) fn earliest(times: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    times.into_iter().flatten().min()
}
