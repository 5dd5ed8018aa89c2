//! Runs the rules of [`recovery`](crate::stores::recovery) against real servers.

mod attend;
mod endorse;
mod long_leases;
mod state;
mod supervise;
mod visit;

pub(super) use self::state::Recovery;
