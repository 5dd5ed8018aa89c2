//! What a caller asks the engine for.

use std::sync::Arc;
use std::time::Duration;

use crate::input::keys::Keys;
use crate::store::Label;

/// Names a request for its whole life. A nested request has a higher one than its ancestors.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct RequestId(pub(crate) u64);

/// The requests whose bodies enclose a request.
#[derive(Clone, Default)]
pub(crate) struct Ancestors(Option<Arc<(RequestId, Ancestors)>>);

impl Ancestors {
    /// These, and `inner` within them.
    pub(crate) fn with(self, inner: RequestId) -> Self {
        Self(Some(Arc::new((inner, self))))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Innermost first, since that is usually the lender.
    pub(super) fn iter(&self) -> impl Iterator<Item = RequestId> {
        std::iter::successors(self.0.as_deref(), |(_, outer)| outer.0.as_deref()).map(|(id, _)| *id)
    }
}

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
