//! Turns a caller's values into a checked, sorted batch of distinct keys.

use std::fmt::{Display, Write};
use std::sync::Arc;

use crate::input::limits;
use crate::{Error, Result};

/// A key as the user wrote it, without the prefix.
pub(crate) type Key = Arc<str>;
/// Distinct keys in sorted order.
pub(crate) type Keys = Arc<[Key]>;

/// Repeats do not count against `max_keys`, but an endless run of them has to stop somewhere.
const MAX_REPEATS: usize = 250_000;

#[derive(Debug)]
pub(crate) struct Batch {
    keys: Vec<Key>,
    max_keys: usize,
    repeats: usize,
    scratch: String,
    /// The first bad input. It is reported when the batch is used.
    error: Option<Error>,
}

impl Batch {
    pub(crate) fn new(max_keys: usize) -> Self {
        Self { keys: Vec::new(), max_keys, repeats: 0, scratch: String::new(), error: None }
    }

    pub(crate) fn of(max_keys: usize, keys: impl IntoIterator<Item: Display>) -> Self {
        let mut batch = Self::new(max_keys);
        batch.extend(keys);
        batch
    }

    pub(crate) fn extend(&mut self, keys: impl IntoIterator<Item: Display>) {
        if self.error.is_none() {
            let mut keys = keys.into_iter();
            self.keys.reserve(keys.size_hint().0.min(self.max_keys).min(MAX_REPEATS));
            self.error = keys.try_for_each(|key| self.push(&key)).err();
        }
    }

    pub(crate) fn finish(mut self) -> Result<Keys> {
        match self.error {
            Some(error) => Err(error),
            None => self.collapse().map(|()| self.keys.into()),
        }
    }

    fn push(&mut self, key: &dyn Display) -> Result<()> {
        self.scratch.clear();
        write!(self.scratch, "{key}").map_err(|_| Error::invalid("a key's Display failed"))?;
        if self.scratch.is_empty() {
            return Err(Error::invalid("a key is empty; each key needs at least 1 byte"));
        }
        limits::check_length("key", &self.scratch)?;
        self.keys.push(self.scratch.as_str().into());
        if self.keys.len() / 2 > self.max_keys {
            self.collapse()?;
        }
        Ok(())
    }

    fn collapse(&mut self) -> Result<()> {
        let before = self.keys.len();
        self.keys.sort_unstable();
        self.keys.dedup();
        self.repeats += before - self.keys.len();
        let max_keys = self.max_keys;
        if self.keys.len() > max_keys {
            return Err(Error::invalid(format_args!(
                "the batch has more than {max_keys} keys; split it or raise max_keys"
            )));
        }
        if self.repeats > MAX_REPEATS.max(max_keys) {
            return Err(Error::invalid(format_args!(
                "the batch has over {MAX_REPEATS} repeats besides its {max_keys} allowed keys; \
                 remove the duplicates"
            )));
        }
        Ok(())
    }
}

/// The keys that pass `keep`, which sees each once, in order. All or none need no copy.
pub(crate) fn filter(keys: &Keys, mut keep: impl FnMut(&Key) -> bool) -> Keys {
    let Some(first_out) = keys.iter().position(|key| !keep(key)) else { return keys.clone() };
    let rest = keys[first_out + 1..].iter().filter(|key| keep(key));
    let kept: Vec<_> = keys[..first_out].iter().chain(rest).cloned().collect();
    if kept.is_empty() { Keys::default() } else { kept.into() }
}
