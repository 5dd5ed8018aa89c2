//! Which server to send a call to.

#[cfg(feature = "cluster")]
pub(super) mod cluster;
#[cfg(feature = "sentinel")]
mod electorate;
pub(super) mod interface;
#[cfg(feature = "sentinel")]
pub(super) mod sentinel;
