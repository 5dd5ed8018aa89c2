//! What a user touches: the public types, the `tracing` events and the metrics.

mod admin;
pub(crate) mod backoff;
mod blocking;
pub(crate) mod builder;
pub(crate) mod diagnosis;
pub(crate) mod error;
pub(crate) mod events;
pub(crate) mod global;
pub(crate) mod guard;
pub(crate) mod held;
pub(crate) mod holder;
pub(crate) mod locker;
pub(crate) mod memory_store;
pub(crate) mod metrics;
pub(crate) mod reporter;
pub(crate) mod request;
pub(crate) mod stats;
mod survey;
mod tenure;
pub(crate) mod waiter;
