//! A *ticket* is the text that `detach` gives and `resume` takes: `<locker>-<token>-<hash of the
//! keys>`.

use sha1_smol::Sha1;

use crate::protocol::{Error, ErrorKind, Key, Owner, Result, Token};

/// This bit is set in a detached token and in no other, so a ticket can never name a lease that is
/// in use.
const DETACHED: u64 = 1 << 63;
const LOCKER_DIGITS: usize = 24;
const HASH_DIGITS: usize = 16;

/// A token for detached keys. It is random, so that nobody can work out one ticket from another.
pub(crate) fn new_token() -> Result<Token> {
    getrandom::u64().map(|random| Token(random | DETACHED)).map_err(Error::no_randomness)
}

pub(crate) fn write(owner: &str, keys: &[Key]) -> String {
    format!("{owner}-{}", hash(keys))
}

/// The owner that a ticket names. `keys` must be exactly the detached ones, because resuming only
/// some would leave the ticket good for a second use.
pub(crate) fn read(ticket: &str, keys: &[Key]) -> Result<Owner> {
    let is_hex = |text: &str, digits| {
        text.len() == digits && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    // `parse` alone would accept any number of leading zeros.
    let is_detached = |text: &str| {
        text.parse().is_ok_and(|token: u64| token >= DETACHED && token.to_string() == text)
    };
    match ticket.splitn(3, '-').collect::<Vec<_>>()[..] {
        [locker, token, seen]
            if is_hex(locker, LOCKER_DIGITS) && is_detached(token) && is_hex(seen, HASH_DIGITS) =>
        {
            let cause = "the ticket is for other keys; name exactly those that were detached";
            let owner = (seen == hash(keys)).then(|| format!("{locker}-{token}").into());
            owner.ok_or_else(|| Error::new(ErrorKind::Lost, cause))
        }
        _ => Err(Error::invalid("the ticket is malformed; pass the text that detach gave, whole")),
    }
}

fn hash(keys: &[Key]) -> String {
    let mut hash = Sha1::new();
    for key in keys {
        hash.update(key.as_bytes());
        hash.update(b"\xff");
    }
    hash.digest().to_string()[..HASH_DIGITS].to_owned()
}
