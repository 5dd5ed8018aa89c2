//! Plumbing that several layers use, and that knows no rule of locking.

pub(crate) mod events;
pub(crate) mod metrics;
mod reporter;
mod roaming;
pub(crate) mod thread;
mod timers;

pub(crate) use self::metrics::{Counted, Function, Reported, RequestOutcome};
pub(crate) use self::reporter::Reporter;
pub(crate) use self::roaming::{Roaming, RoamingSocket};
pub(crate) use self::timers::{Timer, Timers, earliest, round_down};
