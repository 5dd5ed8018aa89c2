//! Why an operation was sent to the store, which decides where its result goes.

use std::time::Instant;

use smallvec::SmallVec;

use crate::manager::holds::HeldKeys;
use crate::manager::leases::RenewalId;
use crate::protocol::{Error, Label, Op, Priority, RequestId};
use crate::replication::Message;

pub(crate) enum Purpose {
    Attempt(RequestId),
    /// Releases keys whose request will not use them.
    Rollback {
        id: RequestId,
        label: Label,
        then: AfterRollback,
    },
    /// Releases a guard's keys. The guard is told of `error`, if there is one, whatever the result.
    Release {
        guard: GuardId,
        label: Label,
        error: Option<Error>,
    },
    /// Releases keys that the locker had for no request.
    IdleRelease(Label),
    Detach(Box<Detachment>),
    Renewal(RenewalId),
    Verification(Verification),
    Admin(RequestId),
    /// Reads queues to decide whether these probes, whose origin has this priority, should go on.
    ProbeCheck(Priority, Vec<Op>),
}

/// What happens once the store has answered a rollback.
pub(crate) enum AfterRollback {
    Nothing,
    /// The request fails only now, so that its caller never sees it still holding keys.
    Fail(Error),
    TryAgain,
}

/// Names a guard that has ended.
#[derive(Clone, Copy)]
pub(crate) struct GuardId {
    pub(super) hold: RequestId,
    /// The id under which its result is reported. It is the hold's own, unless the hold was split.
    pub(super) result: RequestId,
}

/// A guard whose keys are being moved to a new token.
pub(crate) struct Detachment {
    pub(super) guard: GuardId,
    pub(super) keys: HeldKeys,
    /// The releases under the old tokens and the new. They are sent only if the move fails.
    pub(super) releases: Releases,
}

/// A hold's last renewal, which checks for a loss.
#[derive(Clone, Copy)]
pub(crate) struct Verification {
    /// The id under which its end is reported.
    pub(super) id: RequestId,
    pub(super) hold: RequestId,
    pub(super) since: Instant,
}

pub(super) type Releases = SmallVec<[Message; 1]>;
