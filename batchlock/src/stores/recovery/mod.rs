//! Keeps locks exclusive when a primary forgets them, through a restart, a failover or an eviction.
//!
//! **A primary that may have forgotten a lock grants no new one until every earlier lease has ended
//! or been restored.** That time is the *grace*.
//!
//! 1. Each primary has a [`Marker`], which names its incarnation and says when its grace ends. A
//!    locker's [`Lookout`] reads it on each new connection, and starts or extends a grace.
//! 2. The result is a [`Standing`], through which every call passes. In a grace, acquires are
//!    withheld, and a lease that is renewed or released is first [restored](Restoration).
//! 3. Where an old primary may outlive a failover, grants also need a recent [`Endorsement`].
//!
//! These rules do no I/O. The Redis store, the memory store and the simulation all run them.

mod endorsement;
mod lookout;
mod marker;
mod restoration;
mod standing;
#[cfg(test)]
mod tests;

pub(crate) use self::endorsement::{Endorsement, HANDOVER, oldest_endorsement};
pub(crate) use self::lookout::{Generations, Lookout, RecoverySettings};
pub(crate) use self::marker::{Marker, Sighting, fingerprint};
pub(crate) use self::restoration::{Restoration, Restore};
pub(crate) use self::standing::{Cause, Standing};
