//! A *lane* is one kind of traffic to one server. It knows what is ready, how much is in flight,
//! and whether the server is answering.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::fragment::Fragment;
use crate::protocol::{CallKind, Error};

const PAUSE_STEP: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// A lane forgets a fault once it has been idle for this long.
pub(crate) const MEMORY: Duration = Duration::from_millis(250);

/// The kinds of traffic, in the order in which they are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Traffic {
    /// Renewals have no window. They are bounded by the keys that are held.
    Renewals,
    Heartbeats,
    Work,
}

pub(crate) struct Lane {
    ready: VecDeque<Fragment>,
    window: usize,
    /// The number of keys in all its unfinished fragments, whether or not they have been sent.
    load: usize,
    in_flight: usize,
    /// Since when it has had a load and no usable answer.
    silent_since: Instant,
    trouble: Option<(Instant, Error)>,
    outage: Option<Outage>,
}

/// While the server is down, one fragment at a time is sent to find out whether it is back.
struct Outage {
    tries: u32,
    redial_at: Option<Instant>,
    /// One new attempt is let in after each failed try, in case only some slot is down.
    has_room: bool,
}

impl Traffic {
    pub(crate) fn of(kind: CallKind) -> Self {
        match kind {
            CallKind::Renew => Self::Renewals,
            CallKind::Heartbeat | CallKind::Probe => Self::Heartbeats,
            CallKind::Lock | CallKind::Admin => Self::Work,
        }
    }
}

impl Lane {
    pub(crate) fn new(traffic: Traffic, window: usize, now: Instant) -> Self {
        let window = if traffic == Traffic::Renewals { usize::MAX } else { window };
        let (ready, trouble, outage) = Default::default();
        Self { ready, window, load: 0, in_flight: 0, silent_since: now, trouble, outage }
    }

    pub(crate) fn add_load(&mut self, keys: usize, now: Instant) {
        if self.load == 0 && self.trouble.as_ref().is_none_or(|(at, _)| *at + MEMORY < now) {
            self.hear(now);
        }
        self.load += keys;
        self.outage.iter_mut().for_each(|outage| outage.has_room = false);
    }

    pub(crate) fn remove_load(&mut self, keys: usize) {
        self.load -= keys;
    }

    pub(crate) fn load(&self) -> usize {
        self.load
    }

    pub(crate) fn push(&mut self, fragment: Fragment) {
        self.ready.push_back(fragment);
    }

    /// The next fragment, if one may be sent now.
    pub(crate) fn pop(&mut self) -> Option<Fragment> {
        if self.can_send() { self.ready.pop_front() } else { None }
    }

    pub(crate) fn take_all(&mut self) -> VecDeque<Fragment> {
        std::mem::take(&mut self.ready)
    }

    pub(crate) fn can_send(&self) -> bool {
        let is_open = match &self.outage {
            Some(outage) => outage.redial_at.is_none() && self.in_flight == 0,
            None => self.in_flight < self.window,
        };
        is_open && !self.ready.is_empty()
    }

    pub(crate) fn note_sent(&mut self, keys: usize) {
        self.in_flight += keys;
    }

    pub(crate) fn note_returned(&mut self, keys: usize) {
        self.in_flight -= keys;
    }

    /// The server gave a usable answer.
    pub(crate) fn hear(&mut self, now: Instant) {
        (self.silent_since, self.trouble, self.outage) = (now, None, None);
    }

    /// The server answered, but its answer was no use.
    pub(crate) fn hear_trouble(&mut self, error: Error, now: Instant) {
        (self.trouble, self.outage) = (Some((now, error)), None);
    }

    /// A call has failed in a way that any other would have too. The first retry is immediate.
    pub(crate) fn go_down(&mut self, error: Error, now: Instant) {
        self.trouble = Some((now, error));
        let earlier = self.outage.as_ref().map_or(0, |outage| outage.tries);
        let pause = PAUSE_STEP.saturating_mul(earlier).min(MAX_PAUSE);
        let tries = earlier.saturating_add((self.in_flight == 0).into());
        let redial_at = Some(now + pause).filter(|at| now < *at);
        self.outage = Some(Outage { tries, redial_at, has_room: true });
    }

    /// Whether its latest answer was usable.
    pub(crate) fn is_healthy(&self) -> bool {
        self.trouble.is_none()
    }

    /// Whether the lane admits no new attempt, however light its load.
    pub(crate) fn is_closed(&self) -> bool {
        self.load > 0 && self.outage.as_ref().is_some_and(|outage| !outage.has_room)
    }

    /// Whether the server answers, but its latest answer was useless.
    pub(crate) fn has_trouble_while_up(&self) -> bool {
        self.trouble.is_some() && self.outage.is_none()
    }

    /// Since when the lane has waited for a usable answer, and the latest fault if there was one.
    pub(crate) fn silence(&self) -> Option<(Instant, Option<&Error>)> {
        (self.load > 0).then(|| (self.silent_since, self.trouble.as_ref().map(|(_, error)| error)))
    }

    pub(crate) fn handle_timers(&mut self, now: Instant) {
        self.outage.iter_mut().for_each(|outage| _ = outage.redial_at.take_if(|at| *at <= now));
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.outage.as_ref()?.redial_at
    }

    /// Checks that its load is what is ready, plus what is in flight, plus what waits `elsewhere`.
    #[cfg(test)]
    pub(crate) fn check(&self, elsewhere: usize) {
        let ready: usize = self.ready.iter().map(|fragment| fragment.op.keys.len()).sum();
        assert_eq!(self.load, ready + self.in_flight + elsewhere);
    }
}
