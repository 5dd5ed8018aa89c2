//! A *bid* is a refused attempt that stays open in the store for a moment. If it wins, it is the same
//! attempt with a late answer. So its lease counts from when it was sent, as any other does.

use super::attempt::EndedAttempt;
use super::message::Message;
use crate::protocol::{Key, Verdict};

pub(crate) struct Bid(Box<EndedAttempt>);

impl Bid {
    /// The bid that a refused attempt has left. If there is none that could be used, this returns the
    /// attempt's rollback instead. The bid of a call that was resent is never used, because either
    /// copy may have placed it.
    pub(crate) fn of(attempt: EndedAttempt) -> Result<Self, Vec<Message>> {
        match attempt.result.as_ref().map(|outcome| &outcome.answers[..]) {
            Ok([answer])
                if !answer.is_repeat
                    && matches!(answer.verdict, Verdict::Refused { has_bid: true, .. }) =>
            {
                Ok(Self(attempt.into()))
            }
            _ => Err(attempt.rollback(&[])),
        }
    }

    pub(crate) fn key(&self) -> &Key {
        &self.0.terms.keys[0]
    }

    /// The release that withdraws the bid, and frees the key if the bid has won.
    pub(crate) fn withdrawal(&self) -> Vec<Message> {
        self.0.rollback(&[])
    }

    pub(super) fn won(self, fence: u64) -> EndedAttempt {
        let mut attempt = *self.0;
        if let Ok(outcome) = &mut attempt.result {
            let answer = &mut outcome.answers[0];
            (answer.verdict, answer.fence, answer.lowest_fence) = (Verdict::Done, fence, fence);
            outcome.is_won = true;
        }
        attempt
    }
}
