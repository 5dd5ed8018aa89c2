//! Carries operations to one store: splits them by slot, keeps their order, packs them into calls,
//! resends them, and limits how many are in flight. It also keeps this locker's rows in the store's
//! queues alive.
//!
//! It does not know who holds or waits for a key.

mod admission;
mod fragment;
mod lane;
mod order;
mod outbox;
pub(crate) mod resend;
mod rows;
mod slots;
mod stages;

pub(crate) use self::admission::{Admission, BacklogPlace, Load, STALL, WINDOW};
#[cfg(test)]
pub(crate) use self::fragment::{ARGUMENTS_PER_CALL, KEYS_PER_LOCK_CALL};
pub(crate) use self::fragment::{Fragment, KEYS_PER_CALL, PendingId, SentCall, Tag};
pub(crate) use self::outbox::{Outbox, Silence};
pub(crate) use self::rows::{Head, Rows, posted_row};
pub(crate) use self::slots::{Partition, Slots};
pub(crate) use self::stages::{Sequence, Stages, Staging};
