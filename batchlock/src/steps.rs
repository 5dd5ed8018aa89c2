//! Counts the library's work in tests, without a clock. Every scan, search or copy has to touch a
//! key, a request's id or a token, so each touch counts as one step.

use std::cell::Cell;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use crate::protocol::{Key, RequestId, Token};

thread_local! {
    /// How many steps this thread has taken.
    pub(crate) static STEPS: Cell<u64> = const { Cell::new(0) };
}

fn counted<T>(value: T) -> T {
    STEPS.set(STEPS.get() + 1);
    value
}

impl Clone for Key {
    fn clone(&self) -> Self {
        Self(counted(self.0.clone()))
    }
}

/// Implements what the types derive outside tests.
macro_rules! count_comparisons {
    ($($name:ty),*) => {$(
        impl Ord for $name {
            fn cmp(&self, other: &Self) -> Ordering {
                counted(self.0.cmp(&other.0))
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                counted(self.0 == other.0)
            }
        }

        impl Hash for $name {
            fn hash<H: Hasher>(&self, state: &mut H) {
                counted(&self.0).hash(state);
            }
        }
    )*};
}

count_comparisons!(Key, RequestId, Token);
