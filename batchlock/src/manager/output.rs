//! What the manager has to tell callers.

use super::obstacle::Obstacle;
use crate::protocol::{Error, Expiry, Issuer, Key, Keys, Label, RequestId, RequestedModes, Result};
use crate::replication::{Fences, Survey};

/// News about one request. Only a failure, a loss or a release can come after the request has
/// ended.
pub(crate) enum Output {
    /// The request is blocked. It goes on waiting, or is about to fail.
    Blocked {
        obstacle: Box<Obstacle>,
        report: Report,
    },
    Granted {
        keys: Keys,
        modes: RequestedModes,
        fences: Fences,
        safe_until: Option<Expiry>,
    },
    Failed(Error),
    /// A renewal, or the end of a lender, has changed the time until which the hold is safe.
    Extended {
        safe_until: Option<Expiry>,
    },
    /// A key that the hold had borrowed has been downgraded, and has this new fence.
    Refenced {
        key: Key,
        fence: u64,
    },
    Lost {
        label: Label,
        error: Error,
    },
    /// A guard has ended, and the store has answered its release or failed to. Keys that were
    /// detached have an issuer.
    Released(Result<Option<Issuer>>),
    /// The request's keys could not be released, and stay in the store until their lease ends.
    ReleaseFailed {
        label: Label,
        error: Error,
    },
    AdminDone(Result<Survey>),
    /// The last renewal that [`verify`](super::Manager::verify) began has ended.
    Verified,
    /// Closing has waited a long time for the holds with these labels. This is not about any one
    /// request.
    SlowClose(Vec<Label>),
}

/// Why a caller hears that its request is blocked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Report {
    Refused { attempt: u32 },
    LongWait,
    Deadlock,
}

pub(super) type Outputs = std::collections::VecDeque<(RequestId, Output)>;
