//! A *ticket* is the text that `detach` gives and `resume` takes: `<locker>-<token>-<hash>`, and then
//! its issuer. `docs/stored-format.md` describes it.

use sha1_smol::Sha1;

use crate::protocol::{
    Error, ErrorKind, Issuer, Key, RequestedModes, Result, SLOT_COUNT, Ticket, Token,
};

/// This bit is set in a detached token and in no other, so a ticket can never name a lease that is
/// in use.
const DETACHED: u64 = 1 << 63;
const LOCKER_DIGITS: usize = 24;
const HASH_DIGITS: usize = 16;
/// An issuer is a time, and then one incarnation for each primary.
const NUMBER_DIGITS: usize = 8;
const MOST_ISSUER_DIGITS: usize = NUMBER_DIGITS * (1 + SLOT_COUNT);

/// A token for detached keys. It is random, so that nobody can work out one ticket from another.
pub(crate) fn new_token() -> Result<Token> {
    getrandom::u64().map(|random| Token(random | DETACHED)).map_err(Error::no_randomness)
}

pub(crate) fn write(owner: &str, keys: &[Key], modes: &RequestedModes, issuer: &Issuer) -> String {
    let numbers = std::iter::once(&issuer.seconds).chain(&issuer.incarnations);
    let numbers = numbers.filter(|_| !issuer.incarnations.is_empty());
    let issuer = String::from_iter(numbers.map(|number| format!("{number:08x}")));
    format!("{owner}-{}{issuer}", hash(keys, modes, &issuer))
}

/// `keys` must be exactly the detached ones, because resuming only some would leave the ticket good
/// for a second use.
pub(crate) fn read(ticket: &str, keys: &[Key], modes: &RequestedModes) -> Result<Ticket> {
    let is_hex = |text: &str, digits| {
        text.len() == digits && text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    // `parse` alone would accept any number of leading zeros.
    let is_detached = |text: &str| {
        text.parse().is_ok_and(|token: u64| token >= DETACHED && token.to_string() == text)
    };
    let is_ending = |text: &str| {
        let issuer_digits = text.len().checked_sub(HASH_DIGITS);
        let fits =
            |digits: usize| digits.is_multiple_of(NUMBER_DIGITS) && digits <= MOST_ISSUER_DIGITS;
        issuer_digits.is_some_and(fits) && is_hex(text, text.len())
    };
    match ticket.splitn(3, '-').collect::<Vec<_>>()[..] {
        [locker, token, ending]
            if is_hex(locker, LOCKER_DIGITS) && is_detached(token) && is_ending(ending) =>
        {
            let (seen, issuer) = ending.split_at(HASH_DIGITS);
            let cause = "the ticket is for other keys, or was cut short; \
                         name exactly the keys that were detached, and name the shared ones with `shared`";
            let ticket = || Ticket {
                owner: format!("{locker}-{token}").into(),
                issuer: read_issuer(issuer),
            };
            (seen == hash(keys, modes, issuer))
                .then(ticket)
                .ok_or_else(|| Error::new(ErrorKind::Lost, cause))
        }
        _ => Err(Error::invalid("the ticket is malformed; pass the text that detach gave, whole")),
    }
}

fn read_issuer(digits: &str) -> Issuer {
    let number = |at: usize| u32::from_str_radix(&digits[at..at + NUMBER_DIGITS], 16).ok();
    let mut numbers = (0..digits.len()).step_by(NUMBER_DIGITS).filter_map(number);
    Issuer { seconds: numbers.next().unwrap_or(0), incarnations: numbers.collect() }
}

/// It covers the issuer too, or a ticket with its end cut off could never be revoked.
fn hash(keys: &[Key], modes: &RequestedModes, issuer: &str) -> String {
    let mut hash = Sha1::new();
    for key in keys {
        hash.update(key.as_bytes());
        hash.update(if modes.get(key).is_some() { b"\xfe" } else { b"\xff" });
    }
    hash.update(issuer.as_bytes());
    hash.digest().to_string()[..HASH_DIGITS].to_owned()
}
