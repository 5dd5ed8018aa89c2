//! Lock a batch of keys in Redis around an async function.
//!
//! ```
//! use batchlock::{Locker, locked};
//!
//! #[locked(keys = ["account:{from}", "account:{to}"])]
//! async fn transfer(from: u64, to: u64, cents: u64) -> batchlock::Result<()> {
//!     // Both accounts are held here, against every process that uses the same Redis.
//!     Ok(())
//! }
//!
//! # #[tokio::main] async fn main() -> batchlock::Result<()> {
//! # let url = "memory://";
//! batchlock::init(Locker::connect(url).await?)?;
//! transfer(1, 2, 500).await?;
//! batchlock::global()?.close().await;
//! # Ok(()) }
//! ```
//!
//! The whole batch is taken at once or not at all, so key order cannot deadlock. It is renewed
//! while the body runs, and released on return, error, panic or cancellation. Waiters are served
//! in order, across processes.
//!
//! - [`macro@locked`] is the attribute, with all its options.
//! - [`Locker`] takes locks without it, and inspects or frees them.
//! - A batch can also have [shared keys](Request::shared), and [permits and rate limits](Permit). Workers
//!   can take [whichever keys are free](Locker::lock_any), and [hand them on](Guard::detach).
//! - Code that is not async can [block](Request::blocking), and tests can use a [`MemoryStore`].
//! - [`Builder`] has the settings, and [`Error`] the ways to fail.
//!
//! # What a lock in Redis cannot promise
//!
//! No lease on a key overlaps an exclusive one, as long as clocks run at about the same rate. After
//! a restart, a failover or an eviction, new locks pause for a [grace](Builder::grace) to keep it so.
//! But a frozen process can act after its lease has ended, and a dropped body's `COMMIT` can land late.
//! Where a second writer would do harm, add [the SQL fence](sql), or pass a [fence](Held::fence) with
//! each read and write.
//!
//! # Cargo features
//!
//! `macros`, `cluster` and `sentinel` are on by default. `tls` enables `rediss://` URLs, and
//! `metrics` reports waits and holds through the `metrics` crate.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod api;
mod driver;
mod engine;
mod manager;
mod protocol;
mod replication;
#[cfg(test)]
mod steps;
mod stores;
#[cfg(test)]
mod structure;
mod support;
#[cfg(test)]
mod testing;
mod transport;

#[cfg(feature = "macros")]
#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;

#[cfg(feature = "macros")]
#[doc = include_str!("api/locked.md")]
pub use batchlock_macros::locked;

pub use crate::api::builder::Builder;
pub use crate::api::global::{global, init, with_locker};
pub use crate::api::guard::Guard;
pub use crate::api::held::Held;
pub use crate::api::locker::Locker;
pub use crate::api::memory_store::MemoryStore;
pub use crate::api::on_lost::OnLost;
pub use crate::api::permit::Permit;
pub use crate::api::request::Request;
pub use crate::api::sql;
pub use crate::api::waiter::Waiter;
pub use crate::driver::Stats;
pub use crate::manager::Backoff;
pub use crate::protocol::{Diagnosis, Error, ErrorKind, Holder, Mode, Result};
