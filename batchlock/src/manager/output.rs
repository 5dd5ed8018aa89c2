//! What the engine has to say, as data.

use super::obstacle::Obstacle;
use crate::protocol::{Error, Expiry, Keys, Label, RequestId, Result};
use crate::replication::{Fences, Survey};

/// Each is about one request. Only a failure, a loss or a release can come after its end.
pub(crate) enum Output {
    /// It goes on waiting, or is about to fail.
    Blocked {
        obstacle: Box<Obstacle>,
        report: Report,
    },
    Granted {
        keys: Keys,
        fences: Fences,
        safe_until: Option<Expiry>,
    },
    Failed(Error),
    /// A renewal, or the end of a lender, has moved the time until which its keys are safe.
    Extended {
        safe_until: Option<Expiry>,
    },
    Lost {
        label: Label,
        error: Error,
    },
    /// Its hold is over, and the store has answered its release or failed to.
    Released(Result<()>),
    /// Keys that it gave up stay in the store until their lease ends.
    ReleaseFailed {
        label: Label,
        error: Error,
    },
    AdminDone(Result<Survey>),
    /// The last renewal that [`verify`](super::Manager::verify) began has ended.
    Verified,
    /// Closing has waited long for the holds with these labels. It is about no one request.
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
