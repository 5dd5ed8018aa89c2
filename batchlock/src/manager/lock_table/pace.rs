//! Decides how many attempts for one key's permits may be in flight together.
//!
//! The store serves the attempts of one call in order, but a later call could pass a waiter that an earlier
//! one has refused. So nothing follows a waiter's attempt once that has been sent. Attempts also cost the
//! store time if they are refused, so after a refusal they start again with one, and double from there.

/// The most attempts that may be in flight for one key.
pub(super) const MOST_AT_ONCE: u8 = 64;

#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// The grants since the last refusal, up to [`MOST_AT_ONCE`].
    grants: u8,
    has_sent_a_waiter: bool,
}

impl Default for Pace {
    fn default() -> Self {
        Self { grants: MOST_AT_ONCE, has_sent_a_waiter: false }
    }
}

impl Pace {
    pub(super) fn most_attempts(self) -> usize {
        if self.has_sent_a_waiter { 1 } else { self.grants.max(1).into() }
    }

    /// An attempt begins while no other is in flight.
    pub(super) fn note_first_attempt(&mut self) {
        self.has_sent_a_waiter = false;
    }

    pub(super) fn note_sent_waiter(&mut self) {
        self.has_sent_a_waiter = true;
    }

    pub(super) fn note_grant(&mut self) {
        self.grants = MOST_AT_ONCE.min(self.grants + 1);
    }

    pub(super) fn note_refusal(&mut self) {
        self.grants = 0;
    }
}
