//! The stores, where locks are kept: Redis, and a model of it in this process's memory.
//!
//! Only this layer knows how a lock is written down. Each store implements
//! [`Store`](crate::protocol::Store).

mod memory;
pub(crate) mod record;
mod redis;

#[cfg(test)]
pub(crate) use self::memory::{Lifetimes, Memory};
pub(crate) use self::memory::{MemoryConnection, MemoryServer};
pub(crate) use self::redis::{ConnectOptions, Login, Provider, RedisSettings, open_redis};
