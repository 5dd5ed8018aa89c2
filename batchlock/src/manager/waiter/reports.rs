//! What a waiter's caller is told while it waits.

use std::time::{Duration, Instant};

use crate::manager::output::Report;

/// A wait that lasts this long gets one warning.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Reports {
    refusals: u32,
    /// Whether the caller wants to hear of each refusal.
    is_verbose: bool,
    /// `None` once the warning has been given.
    warn_at: Option<Instant>,
}

impl Reports {
    pub(super) fn new(is_verbose: bool, now: Instant) -> Self {
        Self { refusals: 0, is_verbose, warn_at: Some(now + LONG_WAIT) }
    }

    pub(crate) fn refusals(&self) -> u32 {
        self.refusals
    }

    pub(super) fn warn_at(&self) -> Option<Instant> {
        self.warn_at
    }

    /// Records that the waiter is blocked, and returns what to tell the caller. If the obstacle
    /// `is_new`, it counts as another refusal.
    pub(crate) fn note_blocked(
        &mut self,
        is_new: bool,
        now: Instant,
    ) -> impl Iterator<Item = Report> + use<> {
        self.refusals = self.refusals.saturating_add(is_new.into());
        let refused = Report::Refused { attempt: self.refusals };
        let warning = self.warn_at.take_if(|at| *at <= now).map(|_| Report::LongWait);
        (is_new && self.is_verbose).then_some(refused).into_iter().chain(warning)
    }
}
