//! A *ticket* is the text that `detach` gives and `resume` takes: `<locker>-<token>-<hash of the
//! keys>-<time>-<count>-<incarnation>…`. A ticket of format 2 ends after the hash.

use sha1_smol::Sha1;

use crate::protocol::{Error, ErrorKind, Issuer, Key, Result, SLOT_COUNT, Ticket, Token};

/// This bit is set in a detached token and in no other, so a ticket can never name a lease that is
/// in use.
const DETACHED: u64 = 1 << 63;
const LOCKER_DIGITS: usize = 24;
const HASH_DIGITS: usize = 16;

/// A token for detached keys. It is random, so that nobody can work out one ticket from another.
pub(crate) fn new_token() -> Result<Token> {
    getrandom::u64().map(|random| Token(random | DETACHED)).map_err(Error::no_randomness)
}

pub(crate) fn write(owner: &str, keys: &[Key], issuer: &Issuer) -> String {
    format!("{owner}-{}-{}", hash(keys), write_issuer(issuer))
}

/// `keys` must be exactly the detached ones, because resuming only some would leave the ticket good
/// for a second use.
pub(crate) fn read(ticket: &str, keys: &[Key]) -> Result<Ticket> {
    let is_hex = |text: &str, digits| {
        text.len() == digits && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    // `parse` alone would accept any number of leading zeros.
    let is_detached = |text: &str| {
        text.parse().is_ok_and(|token: u64| token >= DETACHED && token.to_string() == text)
    };
    let malformed =
        || Error::invalid("the ticket is malformed; pass the text that detach gave, whole");
    let parts = Vec::from_iter(ticket.splitn(4, '-'));
    let [locker, token, seen, ref issuer @ ..] = parts[..] else { return Err(malformed()) };
    if !(is_hex(locker, LOCKER_DIGITS) && is_detached(token) && is_hex(seen, HASH_DIGITS)) {
        return Err(malformed());
    }
    let issuer = issuer
        .first()
        .map_or(Some(Issuer::default()), |text| read_issuer(text))
        .ok_or_else(malformed)?;
    if seen != hash(keys) {
        let cause = "the ticket is for other keys; name exactly those that were detached";
        return Err(Error::new(ErrorKind::Lost, cause));
    }
    Ok(Ticket { owner: format!("{locker}-{token}").into(), issuer })
}

/// The count shows a ticket that has been cut short.
fn write_issuer(Issuer { incarnations, seconds }: &Issuer) -> String {
    let ids = String::from_iter(incarnations.iter().map(|id| format!("-{id:016x}")));
    format!("{seconds:x}-{:x}{ids}", incarnations.len())
}

fn read_issuer(text: &str) -> Option<Issuer> {
    let mut numbers =
        text.split('-').take(2 + SLOT_COUNT).map(|it| u64::from_str_radix(it, 16).ok());
    let (seconds, _count) = (numbers.next()??, numbers.next()??);
    let issuer = Issuer { seconds, incarnations: numbers.collect::<Option<_>>()? };
    (write_issuer(&issuer) == text).then_some(issuer)
}

fn hash(keys: &[Key]) -> String {
    let mut hash = Sha1::new();
    for key in keys {
        hash.update(key.as_bytes());
        hash.update(b"\xff");
    }
    hash.digest().to_string()[..HASH_DIGITS].to_owned()
}
