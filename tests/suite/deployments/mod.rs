//! Redis as it is run in production.

mod access;
mod cluster;
mod memory_limit;
mod replicas;
#[cfg(feature = "tls")]
mod tls;
