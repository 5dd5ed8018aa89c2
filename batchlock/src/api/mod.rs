//! What a user touches: the public types, the checks on their input, and running a body. This layer
//! does not know how a lock is decided.

pub(crate) mod admin;
pub(crate) mod blocking;
pub(crate) mod body;
pub(crate) mod builder;
pub(crate) mod fence_token;
pub(crate) mod global;
pub(crate) mod guard;
pub(crate) mod held;
pub(crate) mod hold_timer;
pub(crate) mod input;
pub(crate) mod locker;
pub(crate) mod memory_store;
pub(crate) mod on_lost;
pub(crate) mod permit;
pub(crate) mod request;
pub(crate) mod shared_locker;
pub mod sql;
pub(crate) mod stand_in;
pub(crate) mod waiter;
