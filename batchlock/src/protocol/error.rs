use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::holder::Holder;
use super::keys::Key;
use super::mode::{Mode, Portion};

/// The result of a batchlock call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on [`kind`](Self::kind); the message is for people.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    key: Option<Key>,
    holder: Option<Holder>,
    is_deadlock: bool,
    retry_after: Option<Duration>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A key was still taken, or a rate was used up, when the wait ended. Or the request was failed
    /// to break a [deadlock](Error::is_deadlock).
    Busy,
    /// The lock ended early, so someone else may hold its keys. The outcome is unknown: a body may
    /// have done all, some or none of its work. Look before you repeat it.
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

    /// The key that was [busy](ErrorKind::Busy), [lost](ErrorKind::Lost), or named in a mode that
    /// cannot be used. It has no prefix.
    ///
    /// When a whole batch is lost, as when its lease ends, this is its first key.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// Whether a [`Busy`](ErrorKind::Busy) request was waiting for itself, so that no longer wait
    /// would have helped. End the bodies around it, so that the others can go on, and then try again.
    ///
    /// Usually it was the youngest in a cycle of nested requests, in any number of processes. The message
    /// then names each key, label, host and pid in the cycle. Or its wait ended in such a cycle within one
    /// locker. Or it was [blocking](crate::Request::blocking) the thread or task of a body that holds its
    /// key, as `block_on` also does.
    pub fn is_deadlock(&self) -> bool {
        self.0.is_deadlock
    }

    /// Who holds the key, for [`ErrorKind::Busy`].
    ///
    /// It is one of them if there are several, and `None` when the key had room but was promised
    /// to an earlier waiter. A deadlock's error may also have none.
    pub fn holder(&self) -> Option<&Holder> {
        self.0.holder.as_ref()
    }

    /// If a [rate](crate::Permit::per) refused the request, how long until it has room for the
    /// request's weight. It suits an HTTP `Retry-After` header.
    ///
    /// Nothing is reserved, so waiters and other callers may take that room first.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Arc::new(Details::new(kind, cause)))
    }

    /// An error about one key. The message names the key, and continues with `what`.
    pub(crate) fn on_key(kind: ErrorKind, key: &str, what: impl fmt::Display) -> Self {
        Self(Arc::new(Details::on_key(kind, key, what)))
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

    /// The same kind of error, with `context` added to its message.
    pub(crate) fn with_context(self, context: impl fmt::Display) -> Self {
        Self(Arc::new(Details::with_message(self.kind(), format!("{self}; {context}"))))
    }

    pub(crate) fn lost(key: &str, cause: &str) -> Self {
        let outcome =
            "the outcome is unknown: the holder may have done all, some or none of its work";
        Self::on_key(ErrorKind::Lost, key, format_args!("{cause}; {outcome}"))
    }

    /// The loss of a whole batch. The error names its first key.
    pub(crate) fn lost_batch(keys: &[Key], cause: &str) -> Self {
        Self::lost(keys.first().map_or("", |key| key), cause)
    }

    pub(crate) fn unrenewed(keys: &[Key]) -> Self {
        let cause = "was not renewed in time, so its lease ended; \
                     Redis was out of reach, or this process was stalled";
        Self::lost_batch(keys, cause)
    }

    pub(crate) fn overheld(keys: &[Key]) -> Self {
        Self::lost_batch(keys, "was held for longer than max_hold")
    }

    pub(crate) fn taken_away(key: &str) -> Self {
        Self::lost(key, "expired, or was deleted or evicted, while it was held")
    }

    pub(crate) fn stale_ticket(key: &str) -> Self {
        let cause = "does not bear the ticket, which has expired, been used or been freed";
        Self::on_key(ErrorKind::Lost, key, cause)
    }

    pub(crate) fn revoked_ticket(key: &str) -> Self {
        let cause = "was detached before Redis restarted or failed over, so its ticket may have \
                     been used already; the keys have been freed";
        Self::on_key(ErrorKind::Lost, key, cause)
    }

    /// A nested request wants a stronger mode than its lender has. Two bodies that both did that
    /// would wait for each other.
    pub(crate) fn upgrade(key: &str, held: Mode, wanted: Mode) -> Self {
        let (held, wanted) = (held.name(), wanted.name());
        let cause = format!(
            "an enclosing body holds key {key:?} in {held} mode, and cannot lend it in {wanted} \
             mode; make the outer request exclusive, or make this one after that body has ended"
        );
        let details = Details::new(ErrorKind::InvalidInput, cause);
        Self(Arc::new(Details { key: Some(key.into()), ..details }))
    }

    /// A nested request wants more of a permit than its lender has.
    pub(crate) fn outweighs(key: &str, held: u32, wanted: u32) -> Self {
        let what = format_args!(
            "is held by an enclosing body with weight {held}, which cannot lend weight {wanted}; \
             raise the outer weight, or make this request after that body has ended"
        );
        Self::on_key(ErrorKind::InvalidInput, key, what)
    }

    /// One key is asked for as a rate and in another mode. `place` says where the other request is.
    pub(crate) fn clash(key: &str, place: impl fmt::Display) -> Self {
        let what = format_args!(
            "is asked for both with and without `per`, {place}; give the rate a key of its own"
        );
        Self::on_key(ErrorKind::InvalidInput, key, what)
    }

    /// The `Busy` error of a rate. `more` is added to the end of its message.
    pub(crate) fn over_rate(
        key: &str,
        (Portion { limit, .. }, window): (Portion, Duration),
        (holder, retry_after): (Option<Holder>, Duration),
        more: &str,
    ) -> Self {
        let millis = retry_after.as_micros().div_ceil(1000) as u64;
        let pause = Duration::from_millis(millis);
        let what =
            format_args!("is at its rate of {limit} per {window:?}; try again in {pause:?}{more}");
        let details = Details::on_key(ErrorKind::Busy, key, what);
        Self(Arc::new(Details { holder, retry_after: Some(pause), ..details }))
    }

    /// A `Busy` error. `more` is added to the end of its message.
    pub(crate) fn busy(key: &str, holder: Option<Holder>, more: &str, is_deadlock: bool) -> Self {
        let what = match &holder {
            Some(holder) => format!("is held by {holder}{more}"),
            None if is_deadlock => format!("is held by another locker{more}"),
            None => format!("is promised to an earlier waiter{more}"),
        };
        Self(Arc::new(Details {
            holder,
            is_deadlock,
            ..Details::on_key(ErrorKind::Busy, key, what)
        }))
    }
}

impl Details {
    fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self::with_message(kind, format!("{}: {cause}", kind.summary()))
    }

    fn on_key(kind: ErrorKind, key: &str, what: impl fmt::Display) -> Self {
        let details = Self::new(kind, format_args!("key {key:?} {what}"));
        Self { key: (!key.is_empty()).then(|| key.into()), ..details }
    }

    fn with_message(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, key: None, holder: None, is_deadlock: false, retry_after: None }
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

#[cfg(test)]
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Arc::new(Details::with_message(kind, kind.summary().to_owned())))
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
