//! The lock manager decides who holds and who waits. It knows nothing of servers, slots or stored
//! bytes, and it has no I/O and no clock.
//!
//! | Component | Owns |
//! |---|---|
//! | [`lock_table`] | each key's claims and local queue, and the rule for granting |
//! | [`waiter`] | the requests that wait, with their deadlines and attempts |
//! | [`pickers`] | the order in which `lock_any` requests take turns |
//! | [`pools`] | the tries for one rate that ask together |
//! | [`holds`] | the requests that were granted, and whether each is lost |
//! | [`leases`] | the tokens that are in use, their keys, and their renewal |
//! | [`fast_path`] | the plain requests that have met nothing, and so are in none of the above |
//! | [`deadlocks`] | the search for a cycle of nested requests, here and in other lockers |
//!
//! Only a component changes its own state. It returns what happened, and the [`rules`] pass that on
//! to the others. An id that comes from outside may be stale. A stale id inside is a bug, and
//! panics.

mod backoff;
mod deadlocks;
mod fast_path;
mod holds;
mod leases;
mod lock_table;
mod obstacle;
mod output;
mod pickers;
mod pools;
mod priority;
mod request;
mod rules;
mod waiter;

pub use self::backoff::Backoff;
#[cfg(test)]
pub(crate) use self::leases::Leases;
pub(crate) use self::obstacle::Obstacle;
pub(crate) use self::output::{Output, Report};
#[cfg(test)]
pub(crate) use self::priority::QueueOrder;
pub(crate) use self::request::{
    AdminRequest, Ancestors, Caller, Disposal, Ending, Executor, Goal, LockRequest, Nesting,
    Options,
};
pub(crate) use self::rules::{Manager, ManagerSettings};
