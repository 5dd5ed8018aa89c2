//! The message with which lockers find a deadlock that spans several of them.

use std::sync::Arc;

use super::identity::{Process, RequestId};
use super::keys::{Key, Keys};
use super::mode::{RequestedMode, RequestedModes};
use super::priority::Priority;

/// Follows a chain of waits from locker to locker. If it comes back to its origin, that chain is a cycle.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Probe {
    /// The waiter that sent it first.
    pub(crate) origin: Seniority,
    /// How many probes the origin had sent before this one.
    pub(crate) round: u32,
    /// How many times it has been passed on.
    pub(crate) hops: u32,
    /// The keys that the bodies around the origin hold. It is empty if they are too many to be worth a look.
    pub(crate) held: Keys,
    /// The origin waits for the first link's key, and each link's waiter for the next link's.
    pub(crate) path: Vec<ChainLink>,
}

/// The keys that a chain's last waiter wants from another locker, each with its mode.
pub(crate) type WantedKeys = Vec<(Key, RequestedMode)>;

/// Names a nested waiter, and orders it among those of all lockers. The oldest is the least.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Seniority {
    pub(crate) priority: Priority,
    pub(crate) locker: Arc<str>,
    pub(crate) id: RequestId,
}

/// One step of a chain of waits: a hold has `key`, and inside its body a request waits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ChainLink {
    pub(crate) locker: Arc<str>,
    pub(crate) process: Process,
    pub(crate) key: Key,
    pub(crate) hold: RequestId,
    pub(crate) hold_label: String,
    pub(crate) waiter: RequestId,
    pub(crate) waiter_label: String,
}

/// Sends a probe to each other locker that holds one of the operation's keys, and so may keep out a waiter
/// that wants them in these modes.
#[derive(Clone, Debug)]
pub(crate) struct SendProbe {
    pub(crate) probe: Arc<Probe>,
    pub(crate) modes: RequestedModes,
}
