//! Turns a caller's values into a checked, sorted batch of distinct keys.

use std::fmt::{Display, Write};

use super::limits;
use crate::protocol::{Error, Key, Keys, Result};

/// Repeated keys do not count against `max_keys`, but an endless iterator must still be stopped.
const MAX_REPEATS: usize = 250_000;

const USUAL_KEY_BYTES: usize = 64;

#[derive(Debug)]
pub(crate) struct Batch {
    keys: Vec<Key>,
    max_keys: usize,
    keeps_order: bool,
    repeats: usize,
    scratch: String,
    /// The first bad input. It is reported when the batch is used.
    error: Option<Error>,
}

impl Batch {
    pub(crate) fn new(max_keys: usize) -> Self {
        let (keys, scratch) = Default::default();
        Self { keys, max_keys, keeps_order: false, repeats: 0, scratch, error: None }
    }

    /// A batch that is not sorted. Its keys stay in the order in which each first came.
    pub(crate) fn in_order(max_keys: usize, keys: impl IntoIterator<Item: Display>) -> Self {
        let mut batch = Self { keeps_order: true, ..Self::new(max_keys) };
        batch.extend(keys);
        batch
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.max_keys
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
        self.scratch.reserve(USUAL_KEY_BYTES);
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
        if self.keeps_order {
            let mut seen = foldhash::HashSet::default();
            self.keys.retain(|key| seen.insert(key.clone()));
        } else {
            self.keys.sort_unstable();
            self.keys.dedup();
        }
        self.repeats += before - self.keys.len();
        let max_keys = self.max_keys;
        limits::check_key_count(self.keys.len(), max_keys)?;
        if self.repeats > MAX_REPEATS.max(max_keys) {
            return Err(Error::invalid(format_args!(
                "the batch has over {MAX_REPEATS} repeats besides its {max_keys} allowed keys; \
                 remove the duplicates"
            )));
        }
        Ok(())
    }
}
