//! x

mod memory;
pub(crate) mod record;
mod redis;

#[cfg(test)]
pub(crate) use self::memory::{Lifetimes, Memory};
pub(crate) use self::memory::{MemoryConnection, MemoryServer};
pub(crate) use self::redis::{ConnectOptions, Login, Provider, RedisSettings, open_redis};
