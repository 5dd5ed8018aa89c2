//! Docs.
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod acquire;
mod backoff;
mod builder;
mod driver;
mod engine;
mod errands;
mod error;
mod global;
mod guard;
mod held;
mod holder;
mod keys;
mod limits;
mod locker;
mod request;
mod run;
mod scope;
mod stats;
mod store;

#[cfg(feature = "macros")]
#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;

#[cfg(feature = "macros")]
pub use batchlock_macros::locked;

pub use crate::backoff::Backoff;
pub use crate::builder::Builder;
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::global::{global, init, with_locker};
pub use crate::guard::Guard;
pub use crate::held::Held;
pub use crate::holder::Holder;
pub use crate::locker::Locker;
pub use crate::request::{OnLost, Request};
pub use crate::stats::Stats;
