//! x

mod backoff;
mod deadlocks;
mod holds;
mod leases;
mod lock_table;
mod obstacle;
mod output;
mod pickers;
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
#[cfg(test)]
pub(crate) use self::request::Ancestors;
pub(crate) use self::request::{
    AdminRequest, Caller, Disposal, Ending, Executor, Goal, LockRequest, Nesting, Options,
};
pub(crate) use self::rules::{Manager, ManagerSettings};
