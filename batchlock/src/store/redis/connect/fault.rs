//! Sorts what can go wrong with Redis by what to do about it.

use std::io;

use redis::{ErrorKind, RedisError, ServerError};

use super::url::Address;
use crate::Error;
use crate::store::Fault;

/// What an error reply asks of the client.
pub(crate) enum Remedy {
    NoScript,
    /// The slot now lives at this `host:port`.
    Moved(String),
    /// The key has already left for this `host:port`, though its slot has not.
    Ask(String),
    /// This server is no longer the primary.
    Demoted(Fault),
    /// A helper key has the wrong type. No command on a lock key minds that.
    WrongType,
    Other(Fault),
}

pub(crate) fn of_reply(address: &Address, error: &ServerError) -> Remedy {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    let cause = format!("{address} answered {code} {details}");
    let destination = || details.rsplit(' ').next().unwrap_or_default().to_owned();
    // An error raised inside a script may have the code ERR, with its cause only in the text.
    let mentions = |text| code == "ERR" && details.contains(text);
    Remedy::Other(match code {
        "NOSCRIPT" => return Remedy::NoScript,
        "MOVED" => return Remedy::Moved(destination()),
        "ASK" => return Remedy::Ask(destination()),
        _ if code == "READONLY" || mentions("-READONLY") => {
            return Remedy::Demoted(Fault::NotRun(Error::rejected(cause)));
        }
        _ if code == "NOAUTH" || mentions("unauthenticated") => Fault::Rejected(Error::rejected(
            format_args!("{address} needs a password; put it in the URL or on the builder"),
        )),
        _ if code == "WRONGTYPE" || mentions("WRONGTYPE") => return Remedy::WrongType,
        "CROSSSLOT" => Fault::CrossSlot,
        _ if code == "TRYAGAIN" || mentions("non local key") || mentions("being migrated") => {
            Fault::Migrating
        }
        "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" => {
            Fault::NotRun(Error::unavailable(cause))
        }
        _ if mentions("max number of clients") => Fault::NotRun(Error::unavailable(cause)),
        _ if code == "UNBLOCKED"
            || mentions("cluster is down")
            || mentions("with replica instances") =>
        {
            Fault::Unanswered(Error::unavailable(cause))
        }
        _ => Fault::Rejected(Error::rejected(cause)),
    })
}

pub(crate) fn of_opening(address: &Address, error: &io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Fault::Rejected(Error::rejected(format_args!("TLS with {address} failed: {error}")))
        }
        _ => cannot_connect(address, error),
    }
}

/// A server's reply to a login can quote the password, so it is never passed on.
pub(crate) fn of_handshake(address: &Address, error: &RedisError) -> Fault {
    let rejected = |what| Fault::Rejected(Error::rejected(format_args!("{address} {what}")));
    match error.kind() {
        ErrorKind::Io | ErrorKind::Parse => cannot_connect(address, error),
        ErrorKind::AuthenticationFailed => rejected("refused the username or password"),
        _ => rejected("refused the login or the database number"),
    }
}

fn cannot_connect(address: &Address, error: &dyn std::error::Error) -> Fault {
    Fault::NotRun(Error::unavailable(format_args!("cannot connect to {address}: {error}")))
}
