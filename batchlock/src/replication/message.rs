//! An operation, addressed to the members that should run it.

use std::sync::Arc;

use super::quorum::Members;
use crate::protocol::Op;

/// The id of the incarnation in which each member last had a lease's keys, where that is known.
pub(crate) type Incarnations = Arc<[Option<u64>]>;

pub(crate) struct Message {
    pub(crate) op: Op,
    pub(super) members: Members,
    /// Set for the release of a lease on a quorum, to tell a restart from a loss.
    pub(super) incarnations: Option<Incarnations>,
}

impl Message {
    pub(super) fn to(members: Members, op: Op) -> Self {
        Self { op, members, incarnations: None }
    }
}

/// Addresses an operation to every member.
impl From<Op> for Message {
    fn from(op: Op) -> Self {
        Self::to(Members::ALL, op)
    }
}
