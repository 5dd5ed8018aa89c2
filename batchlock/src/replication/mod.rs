//! Makes one store out of several. It sends each operation to every *member*, decides it by their
//! vote, tracks their incarnations, and restores the keys that a member has forgotten.
//!
//! A single store is a quorum of one, so there is one path. This layer does not know why a key is
//! wanted, or who waits for it.

mod answer;
mod attempt;
mod bid;
mod clock;
mod copies;
mod direct;
mod dispatch;
mod message;
mod notice;
mod outboxes;
mod pending;
mod quorum;
mod refusal;
mod replicated_store;
mod survey;
mod vote;

#[cfg(test)]
pub(crate) use self::answer::Answer;
pub(crate) use self::answer::{Failure, OpResult};
pub(crate) use self::attempt::{
    Attempt, Conclusion, EndedAttempt, Fences, NewLease, NewLeases, Receipt,
};
pub(crate) use self::bid::Bid;
pub(crate) use self::clock::StoreClock;
pub(crate) use self::copies::{Copies, LeaseReport};
pub(crate) use self::direct::{DirectAnswer, DirectId};
pub(crate) use self::dispatch::DispatchSettings;
pub(crate) use self::message::Message;
pub(crate) use self::notice::Notice;
#[cfg(test)]
pub(crate) use self::notice::note_leases;
pub(crate) use self::pending::ResendPolicy;
pub(crate) use self::quorum::Quorum;
#[cfg(test)]
pub(crate) use self::quorum::{Doubts, Members};
pub(crate) use self::refusal::{Origin, Refusal};
pub(crate) use self::replicated_store::{Finished, ReplicatedStore};
pub(crate) use self::survey::{Survey, TrySetResult};
