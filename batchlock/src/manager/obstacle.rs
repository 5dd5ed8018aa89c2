//! What keeps a request waiting, as its caller is told.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{ChainLink, Error, Holder, Key, Process, RequestedMode};

/// The most keys that a message names, so that it stays short for any batch.
const KEYS_NAMED: usize = 10;

#[derive(Clone)]
pub(crate) struct Obstacle {
    pub(crate) key: Key,
    pub(crate) wanted: RequestedMode,
    pub(crate) holder: Option<Holder>,
    pub(crate) is_held_here: bool,
    /// The keys that the enclosing bodies hold, as [`name_some`] lists them.
    pub(crate) holding: Option<String>,
    /// If the key is a rate, how long until it has room.
    pub(crate) retry_after: Option<Duration>,
    /// The description of the deadlock that the request is in.
    pub(crate) cycle: Option<Arc<str>>,
}

impl Obstacle {
    pub(crate) fn hint(&self) -> Option<&'static str> {
        let hint = "the holder is in this same locker; if this request was made under its guard, \
                    or in a task that it awaits, make it through Guard::lend";
        (self.is_held_here && self.cycle.is_none()).then_some(hint)
    }

    pub(super) fn into_error(self) -> Error {
        let mut more = String::new();
        if let Some(keys) = &self.holding {
            let _ = write!(more, "; the enclosing bodies hold {keys}");
        }
        if let Some(cycle) = &self.cycle {
            let _ = write!(more, "; this is a deadlock: {cycle}; name the keys in one batch");
        }
        more.extend(self.hint().into_iter().flat_map(|hint| ["; ", hint]));
        match (self.wanted, self.retry_after) {
            (RequestedMode::Rate(portion, window), Some(pause)) if self.cycle.is_none() => {
                Error::over_rate(&self.key, (portion, window), (self.holder, pause), &more)
            }
            _ => Error::busy(&self.key, self.holder, &more, self.cycle.is_some()),
        }
    }
}

/// Describes a cycle, beginning with its last link. Each link's waiter wants the next link's key.
pub(super) fn describe_cycle(cycle: &[ChainLink]) -> Arc<str> {
    let name = |label: &str| match label {
        "" => "a request with no label".to_owned(),
        label => format!("{label:?}"),
    };
    let describe = |(link, next): (&ChainLink, &ChainLink)| {
        let ChainLink { process: Process { pid, host }, key, hold_label, waiter_label, .. } = link;
        let (holder, waiter, host, wanted) =
            (name(hold_label), name(waiter_label), host.escape_debug(), &next.key);
        format!(
            "{holder} (pid {pid} on {host}) holds key {key:?}, and inside it {waiter} waits for key {wanted:?}"
        )
    };
    Vec::from_iter(cycle.last().into_iter().chain(cycle).zip(cycle).map(describe)).join("; ").into()
}

/// Quotes the first few distinct `keys`. `None` if there are none.
pub(super) fn name_some<'a>(keys: impl Iterator<Item = &'a Key>) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut distinct = keys.filter(|key| seen.insert(*key));
    let names = Vec::from_iter(distinct.by_ref().take(KEYS_NAMED).map(|key| format!("{key:?}")));
    let more = if distinct.next().is_some() { " and more" } else { "" };
    (!names.is_empty()).then(|| names.join(", ") + more)
}
