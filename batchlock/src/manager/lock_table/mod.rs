//! x

#[cfg(test)]
mod check;
mod claim_set;
mod claiming;
mod claims;
mod conflicts;
mod entry;
mod keeping;
mod kept_keys;
mod queue;
mod refusing;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::claiming::{AttemptPlan, DroppedClaims, Lenders, Tie, Tokens};
pub(crate) use self::conflicts::Blocker;
pub(crate) use self::queue::StandingRefusal;
pub(crate) use self::table::{Applicant, LockTable};
