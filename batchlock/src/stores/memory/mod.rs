//! x

mod acquire;
mod connection;
mod model;
mod queues;
mod value;

pub(crate) use self::connection::{MemoryConnection, MemoryServer};
#[cfg(test)]
pub(crate) use self::model::Memory;
#[cfg(test)]
pub(crate) use self::queues::Lifetimes;
