//! The lock table has an entry for each key that this locker is using or waiting for.
//!
//! A *claim* is one request's use of one key, from the start of its attempt to the end of its hold.
//! An entry has the key's claims, its local queue, and the store's latest refusal of it.
//!
//! **Invariant.** The live claims on a key are compatible. They have one mode in the store. Those
//! under one lease are all readers, or else each has borrowed the key from the one before it.

#[cfg(test)]
mod check;
mod claim_set;
mod claiming;
mod claims;
mod conflicts;
mod downgrading;
mod entry;
mod keeping;
mod kept_keys;
mod pace;
mod queue;
mod refusing;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::claiming::{AttemptPlan, DroppedClaims, Lenders, Tie, Tokens};
pub(crate) use self::conflicts::Blocker;
pub(crate) use self::queue::StandingRefusal;
pub(crate) use self::table::{Applicant, LockTable};
