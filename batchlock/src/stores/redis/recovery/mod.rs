//! Runs the rules of [`recovery`](crate::stores::recovery) against real servers.

mod attend;
mod endorse;
mod state;
mod supervise;
mod visit;

pub(super) use self::state::Recovery;
