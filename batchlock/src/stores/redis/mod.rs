//! x

mod client;
mod clocks;
mod connect;
mod diagnose;
mod heartbeat;
mod introduce;
mod names;
mod primaries;
mod proxy;
mod scan;
mod script;
mod send;
mod store;
mod topology;
mod wake;

pub(crate) use self::client::RedisSettings;
pub(crate) use self::connect::{ConnectOptions, Login, Provider};
pub(crate) use self::store::open_redis;
