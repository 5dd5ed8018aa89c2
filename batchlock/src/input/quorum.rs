//! What a quorum cannot do, and why.

use crate::engine::{Goal, Options};
use crate::store::{Quorum, Ways};
use crate::{Error, Result};

const LEAST_SIZE: usize = 3;

pub(crate) fn check_urls(urls: &[String]) -> Result<()> {
    let (count, most) = (urls.len(), Quorum::MAX_SIZE);
    if !(LEAST_SIZE..=most).contains(&count) {
        return Err(Error::invalid(format_args!(
            "a quorum needs from {LEAST_SIZE} to {most} URLs, so that it can lose a server, and \
             this has {count}; for one server, use connect"
        )));
    }
    match urls.iter().any(|url| url.trim_ascii().starts_with("memory:")) {
        true => Err(Error::invalid("a quorum cannot include the memory store; name Redis servers")),
        false => Ok(()),
    }
}

pub(crate) fn check_request(
    quorum: Quorum,
    ways: &Ways,
    goal: &Goal,
    options: &Options,
) -> Result<()> {
    match goal {
        _ if options.lease > quorum.lease() => Err(Error::invalid(format_args!(
            "the lease is {:?}, and a server that restarts is distrusted only for the quorum's {:?}; \
             lower it, or raise Builder::lease on every locker",
            options.lease,
            quorum.lease()
        ))),
        Goal::Any { .. } => refuse(quorum, "lock_any", "each server would pick other keys"),
        Goal::Resume(_) => check_detach(quorum),
        Goal::All if ways.len() > 0 => refuse(
            quorum,
            "shared keys or permits",
            "its servers would not agree on who and how many hold them",
        ),
        Goal::All if !options.keep.is_zero() => {
            refuse(quorum, "keep", "its servers would not agree on the spare fences")
        }
        Goal::All => Ok(()),
    }
}

pub(crate) fn check_detach(quorum: Quorum) -> Result<()> {
    refuse(quorum, "detach or resume", "nobody would restore the keys on a server that restarts")
}

pub(crate) fn check_try_set(quorum: Quorum) -> Result<()> {
    refuse(quorum, "try_set", "nobody would restore the key on a server that restarts")
}

fn refuse(quorum: Quorum, what: &str, why: &str) -> Result<()> {
    if !quorum.has_several() {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "a quorum does not offer {what}, since {why}; use a locker on one server for that"
    )))
}
