//! A model of Redis and of its scripts. It backs the memory store and the simulation, and a test
//! checks that it gives the same replies as the real scripts.

mod acquire;
mod connection;
mod model;
mod probe;
mod queues;
mod restore;
mod session;
mod shares;
mod value;

pub(crate) use self::connection::{MemoryConnection, MemoryServer};
#[cfg(test)]
pub(crate) use self::model::Memory;
#[cfg(test)]
pub(crate) use self::queues::{Lifetimes, Wake};
#[cfg(test)]
pub(crate) use self::session::{RecoveryNews, ServerFacts, Session};
#[cfg(test)]
pub(crate) use self::shares::{MERGING, Merging};
