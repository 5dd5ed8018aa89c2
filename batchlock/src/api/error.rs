use std::sync::Arc;
use std::{fmt, io};

use crate::input::keys::Key;
use crate::{Holder, Mode};

/// The result of a batchlock call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on [`kind`](Self::kind); the message is for people.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    holder: Option<Holder>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A key was still taken when the wait ended.
    Busy,
    /// The lock ended early, so someone else may hold its keys.
    Lost,
    /// Redis gave no usable answer within the response timeout.
    Unavailable,
    /// Redis said no: a wrong password, an ACL rule, or no memory left.
    Rejected,
    /// A key, option, ticket or URL is not valid. Nothing was written.
    InvalidInput,
    /// The global locker was needed before [`init`](crate::init).
    NotConfigured,
    /// The locker was closed, the runtime it ran on has shut down, or it was made before a `fork`.
    Closed,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Who holds the key, for [`ErrorKind::Busy`].
    ///
    /// It is one of them if there are several, and `None` when the key had room but was promised
    /// to an earlier waiter.
    pub fn holder(&self) -> Option<&Holder> {
        self.0.holder.as_ref()
    }

    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self::build(kind, format!("{}: {cause}", kind.summary()), None)
    }

    pub(crate) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, cause)
    }

    pub(crate) fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    pub(crate) fn unreplicated() -> Self {
        Self::unavailable("fewer than min_replicas replicas confirmed the write in time")
    }

    pub(crate) fn no_randomness(error: getrandom::Error) -> Self {
        Self::unavailable(format_args!("no random token can be made: {error}"))
    }

    pub(crate) fn rejected(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Rejected, cause)
    }

    pub(crate) fn lost(key: &str, cause: &str) -> Self {
        Self::new(ErrorKind::Lost, format_args!("key {key:?} {cause}"))
    }

    /// The loss of a whole batch, which its first key stands for.
    pub(crate) fn lost_batch(keys: &[Key], cause: &str) -> Self {
        Self::lost(keys.first().map_or("", |key| key), cause)
    }

    pub(crate) fn ran_out(keys: &[Key]) -> Self {
        Self::lost_batch(keys, "was not renewed in time, or was held for longer than max_hold")
    }

    pub(crate) fn taken_away(key: &str) -> Self {
        Self::lost(key, "expired, or was deleted or evicted, while it was held")
    }

    pub(crate) fn stale_ticket(key: &str) -> Self {
        Self::lost(key, "does not bear the ticket, which has expired, been used or been freed")
    }

    /// Two bodies that both did this would wait for each other.
    pub(crate) fn upgrade(key: &str, held: Mode, wanted: Mode) -> Self {
        let (held, wanted) = (held.name(), wanted.name());
        Self::invalid(format_args!(
            "an enclosing body holds key {key:?} in {held} mode, and cannot lend it in {wanted} \
             mode; make the outer request exclusive, or make this one after that body has ended"
        ))
    }

    pub(crate) fn busy(key: &str, holder: Option<Holder>) -> Self {
        let summary = ErrorKind::Busy.summary();
        let message = match &holder {
            Some(holder) => format!("{summary}: key {key:?} is held by {holder}"),
            None => format!("{summary}: key {key:?} is promised to an earlier waiter"),
        };
        Self::build(ErrorKind::Busy, message, holder)
    }

    fn build(kind: ErrorKind, message: String, holder: Option<Holder>) -> Self {
        Self(Arc::new(Details { kind, message, holder }))
    }
}

impl ErrorKind {
    fn summary(self) -> &'static str {
        match self {
            Self::Busy => "the lock is busy",
            Self::Lost => "the lock was lost",
            Self::Unavailable => "Redis is unavailable",
            Self::Rejected => "Redis rejected the request",
            Self::InvalidInput => "invalid input",
            Self::NotConfigured => "there is no global locker; call batchlock::init first",
            Self::Closed => "the locker is closed",
        }
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self::build(kind, kind.summary().to_owned(), None)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::Unavailable => io::ErrorKind::TimedOut,
            ErrorKind::Rejected => io::ErrorKind::PermissionDenied,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Lost | ErrorKind::NotConfigured | ErrorKind::Closed => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({:?})", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
