//! Sorts every error reply into "not now", "go elsewhere" and "no". One table serves for logins,
//! scripts and `WAIT`.

use redis::{ServerError, Value};

use self::Meaning::*;
use super::address::Address;
use crate::protocol::{Error, Fault};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Meaning {
    /// The trouble passes by itself. Redis stops a script at its first write at the latest, so the
    /// call has not run.
    Later,
    Migrating,
    NoScript,

    /// The slot now lives at the [`destination`].
    Moved,
    /// The key has already left for the [`destination`], though its slot has not.
    Ask,
    /// The keys may live on different servers.
    CrossSlot,
    /// This server is no longer the primary.
    Demoted,

    NeedsLogin,
    Protected,
    /// A helper key has the wrong type. It cannot be a lock key, because the scripts catch that
    /// error on those.
    WrongType,
    /// `lock.lua` cannot make the next fence.
    CounterFull,
    NoCluster,
    /// The ACL has stopped a script halfway. Only some servers say at which command.
    Denied,
    Refused,
}

/// Each entry is a reply's code, or words in the text of a reply whose code is `ERR`. Redis 6.2
/// gives that code to every error inside a script, and some proxies give it to every error.
const TABLE: &[(&str, Meaning)] = &[
    // Not now.
    ("LOADING", Later),
    ("BUSY", Later),
    ("NOREPLICAS", Later),
    ("MISCONF", Later),
    ("MASTERDOWN", Later),
    ("CLUSTERDOWN", Later),
    ("cluster is down", Later),
    ("UNBLOCKED", Later),
    ("max number of clients", Later),
    ("TRYAGAIN", Migrating),
    ("non local key", Migrating),
    ("being migrated", Migrating),
    ("NOSCRIPT", NoScript),
    // Go elsewhere.
    ("MOVED", Moved),
    ("ASK", Ask),
    ("CROSSSLOT", CrossSlot),
    ("READONLY", Demoted),
    ("with replica instances", Demoted),
    // No. A reply that has no entry means that too.
    ("NOAUTH", NeedsLogin),
    ("unauthenticated", NeedsLogin),
    ("WRONGTYPE", WrongType),
    ("the fence counter is full", CounterFull),
    ("cluster support disabled", NoCluster),
    ("Cluster mode is not enabled", NoCluster),
    ("DENIED", Protected),
    // These replies go on to quote keys or passwords, which must not be mistaken for the cause.
    ("unknown command", Refused),
    ("ACL failure", Denied),
    ("The user executing the script can't run", Denied),
];

pub(crate) fn error_of(reply: &Value) -> Option<&ServerError> {
    if let Value::ServerError(error) = reply { Some(error) } else { None }
}

/// What the ACL said, if it refused the command.
pub(crate) fn denial(reply: &Value) -> Option<&str> {
    error_of(reply).filter(|error| error.code() == "NOPERM").map(details)
}

pub(crate) fn meaning(error: &ServerError) -> Meaning {
    row(error).1
}

/// The `host:port` of a redirect.
pub(crate) fn destination(error: &ServerError) -> &str {
    details(error).rsplit(' ').next().unwrap_or_default()
}

/// The fault for an error reply that the caller cannot remedy.
pub(crate) fn fault(address: &Address, error: &ServerError) -> Fault {
    explain(address, meaning(error), &quote(error))
}

/// Like [`fault`], but it quotes only the table's own words. A reply to a login can contain the
/// password.
pub(crate) fn discreet_fault(address: &Address, error: &ServerError) -> Fault {
    let (words, meaning) = row(error);
    explain(address, meaning, words)
}

pub(crate) fn quote(error: &ServerError) -> String {
    format!("{} {}", error.code(), details(error))
}

pub(crate) fn details(error: &ServerError) -> &str {
    error.details().unwrap_or_default()
}

/// The table's entry for an error. The words that come earliest in the reply win, because what
/// follows them may be a user's text.
fn row(error: &ServerError) -> (&'static str, Meaning) {
    let position = |words: &str| match error.code() {
        "ERR" => details(error).find(words),
        code => (code == words).then_some(0),
    };
    let found = TABLE.iter().filter_map(|row| Some((position(row.0)?, *row)));
    found.min_by_key(|(position, _)| *position).map_or(("an error", Refused), |(_, row)| row)
}

fn explain(address: &Address, meaning: Meaning, reply: &str) -> Fault {
    let cause = format!("{address} answered {reply}");
    match meaning {
        Later | NoScript | Moved | Ask => Fault::NotRun(Error::unavailable(cause)),
        Migrating => Fault::Migrating,
        CrossSlot => Fault::CrossSlot,
        Demoted => Fault::NotRun(Error::rejected(cause)),
        NeedsLogin => Fault::Rejected(Error::rejected(format_args!(
            "{address} needs a password; put it in the URL or on the builder"
        ))),
        Protected => Fault::Rejected(Error::rejected(format_args!(
            "{address} answered DENIED, as it is in protected mode; give it a password, or set protected-mode no"
        ))),
        WrongType | CounterFull | NoCluster | Denied | Refused => {
            Fault::Rejected(Error::rejected(cause))
        }
    }
}

pub(crate) fn strange_reply(address: &Address) -> Fault {
    Fault::Rejected(Error::rejected(format_args!("{address} gave a reply that Redis would not")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sort(reply: &str) -> Meaning {
        let value = redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap();
        meaning(error_of(&value).unwrap())
    }

    #[test]
    fn a_code_means_the_same_however_it_is_wrapped() {
        for (words, meaning) in TABLE {
            let in_script = "ERR Error running script (call to f_0a): @user_script:9: ";
            assert_eq!(sort(&format!("ERR {words} and so on")), *meaning);
            assert_eq!(sort(&format!("{in_script}@user_script: 9: -{words} etc.")), *meaning);
            if words.bytes().all(|byte| byte.is_ascii_uppercase()) {
                assert_eq!(sort(&format!("{words} and so on")), *meaning);
            }
        }
        assert_eq!(sort("OOM command not allowed when used memory > 'maxmemory'."), Refused);
    }

    #[test]
    fn a_users_text_is_never_read_as_the_cause() {
        for (reply, meaning) in [
            ("NOPERM no permissions to access the 'lock:LOADING' key", Refused),
            ("ERR ACL failure in script: no permissions to access the 'lock:BUSY' key", Denied),
            ("ERR unknown command 'AUTH', with args beginning with: 'MOVED'", Refused),
            ("ERR CROSSSLOT Keys don't hash to the same slot (key='lock:LOADING')", CrossSlot),
        ] {
            assert_eq!(sort(reply), meaning, "{reply}");
        }
    }
}
