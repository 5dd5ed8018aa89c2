//! What a user touches: the public types, and the `tracing` events.

mod admin;
pub(crate) mod backoff;
pub(crate) mod builder;
pub(crate) mod error;
pub(crate) mod events;
pub(crate) mod global;
pub(crate) mod guard;
pub(crate) mod held;
pub(crate) mod holder;
pub(crate) mod locker;
pub(crate) mod reporter;
pub(crate) mod request;
pub(crate) mod stats;
