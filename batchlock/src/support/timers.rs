//! A set of deadlines, in order.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

pub(crate) struct Timers<Id>(BTreeSet<(Instant, Id)>);

/// The time that one timer is set for. The timer's owner stores this, which saves a lookup.
#[derive(Debug, Default)]
pub(crate) struct Timer(Option<Instant>);

impl<Id> Default for Timers<Id> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<Id: Ord + Clone> Timers<Id> {
    /// Moves `id`'s timer to `at`, or stops it.
    pub(crate) fn set(&mut self, id: &Id, timer: &mut Timer, at: Option<Instant>) {
        if timer.0 == at {
            return;
        }
        if let Some(old) = std::mem::replace(&mut timer.0, at) {
            self.0.remove(&(old, id.clone()));
        }
        self.0.extend(at.map(|at| (at, id.clone())));
    }

    /// Sets `id`'s timer to `at`, unless it is set for sooner.
    pub(crate) fn hasten(&mut self, id: &Id, timer: &mut Timer, at: Instant) {
        self.set(id, timer, earliest([timer.0, Some(at)]));
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    /// The first timer that is due. It stays due until its owner moves or stops it.
    pub(crate) fn due(&self, now: Instant) -> Option<Id> {
        self.0.first().filter(|(at, _)| *at <= now).map(|(_, id)| id.clone())
    }

    /// Checks that the set has exactly the timers of these owners.
    #[cfg(test)]
    pub(crate) fn check<'a>(&self, owners: impl Iterator<Item = (&'a Id, &'a Timer)>)
    where
        Id: 'a + std::fmt::Debug,
    {
        let set = owners.filter_map(|(id, timer)| Some((timer.0?, id.clone())));
        assert_eq!(self.0, set.collect());
    }
}

/// Rounds `at` down to a whole number of steps after `epoch`, so that timers come due together.
pub(crate) fn round_down(at: Instant, epoch: Instant, step: Duration) -> Instant {
    at - Duration::from_nanos(((at - epoch).as_nanos() % step.as_nanos()) as u64)
}

pub(crate) fn earliest<T: Ord>(times: impl IntoIterator<Item = Option<T>>) -> Option<T> {
    times.into_iter().flatten().min()
}
