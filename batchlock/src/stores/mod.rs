//! The stores, where locks are kept: Redis, and a model of it in this process's memory.
//!
//! Only this layer knows how a lock is written down. Each store implements
//! [`Store`](crate::protocol::Store).

mod memory;
pub(crate) mod record;
mod recovery;
mod redis;
mod settings;

#[cfg(test)]
pub(crate) use self::memory::{Lifetimes, Memory, RecoveryNews, ServerFacts, Session};
pub(crate) use self::memory::{MemoryConnection, MemoryServer};
#[cfg(test)]
pub(crate) use self::recovery::{
    Endorsement, Generations, HANDOVER, Lookout, RecoverySettings, oldest_endorsement,
};
pub(crate) use self::redis::{ConnectOptions, Login, Provider, open_redis};
pub(crate) use self::settings::{RecoveryOptions, StoreSettings};
