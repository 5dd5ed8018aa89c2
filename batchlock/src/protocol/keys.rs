//! Keys, and sorted batches of them.

use std::borrow::Borrow;
use std::fmt::{self, Debug, Display};
use std::ops::Deref;
use std::sync::Arc;

/// A key as the user wrote it, without the prefix.
#[derive(Default, Eq)]
#[cfg_attr(not(test), derive(Clone, PartialEq, PartialOrd, Ord, Hash))]
pub(crate) struct Key(pub(crate) Arc<str>);

/// A batch of distinct keys. It is sorted, unless it holds the candidates of `lock_any`.
pub(crate) type Keys = Arc<[Key]>;

impl Deref for Key {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        self
    }
}

impl<Text: Into<Arc<str>>> From<Text> for Key {
    fn from(text: Text) -> Self {
        Self(text.into())
    }
}

impl Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Debug::fmt(&self.0, f)
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0, f)
    }
}

/// A map from keys to values, which is cheap to clone and allocates nothing while it is empty.
#[derive(Clone, Debug)]
pub(crate) struct KeyMap<T>(Option<Arc<[(Key, T)]>>);

impl<T> KeyMap<T> {
    pub(crate) const EMPTY: Self = Self(None);

    /// `pairs` must be sorted by key.
    pub(crate) fn new(pairs: Vec<(Key, T)>) -> Self {
        Self((!pairs.is_empty()).then(|| pairs.into()))
    }

    pub(crate) fn position(&self, key: &Key) -> Option<usize> {
        self.0.as_ref()?.binary_search_by(|(other, _)| other.cmp(key)).ok()
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&T> {
        self.position(key).map(|position| &self.pairs()[position].1)
    }

    pub(crate) fn pairs(&self) -> &[(Key, T)] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(crate) fn len(&self) -> usize {
        self.pairs().len()
    }
}

/// The keys that pass `test`, which sees each key once, in order. If all pass, nothing is copied.
pub(crate) fn filter(keys: &Keys, mut test: impl FnMut(&Key) -> bool) -> Keys {
    let Some(first_out) = keys.iter().position(|key| !test(key)) else { return keys.clone() };
    let rest = keys[first_out + 1..].iter().filter(|key| test(key));
    let passed: Vec<_> = keys[..first_out].iter().chain(rest).cloned().collect();
    if passed.is_empty() { Keys::default() } else { passed.into() }
}
