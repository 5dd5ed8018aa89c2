//! What a caller asks the engine for.

use std::sync::Arc;
use std::time::Duration;

use crate::input::keys::Keys;
use crate::store::Label;

/// Names a request for its whole life. A nested request has a higher one than its ancestors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RequestId(pub(crate) u64);

/// The requests whose bodies enclose a request.
pub(crate) type Ancestors = Arc<[RequestId]>;

pub(crate) struct Request {
    pub(crate) keys: Keys,
    pub(crate) options: Options,
    pub(crate) ancestors: Ancestors,
    /// Whether the caller wants to hear of each refusal.
    pub(crate) is_verbose: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) wait: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) label: Label,
}
