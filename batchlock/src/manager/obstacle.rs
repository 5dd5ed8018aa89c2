//! What keeps a request waiting, as its caller is told.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;

use crate::protocol::{Error, Holder, Key};

/// The most keys that a message names, so that it stays short for any batch.
const KEYS_NAMED: usize = 10;

pub(crate) struct Obstacle {
    pub(crate) key: Key,
    pub(crate) holder: Option<Holder>,
    pub(crate) is_held_here: bool,
    /// The keys that the enclosing bodies hold, as [`name_some`] lists them.
    pub(crate) holding: Option<String>,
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
        Error::busy(&self.key, self.holder, &more, self.cycle.is_some())
    }
}

/// Quotes the first few distinct `keys`. `None` if there are none.
pub(super) fn name_some<'a>(keys: impl Iterator<Item = &'a Key>) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut distinct = keys.filter(|key| seen.insert(*key));
    let names = Vec::from_iter(distinct.by_ref().take(KEYS_NAMED).map(|key| format!("{key:?}")));
    let more = if distinct.next().is_some() { " and more" } else { "" };
    (!names.is_empty()).then(|| names.join(", ") + more)
}
