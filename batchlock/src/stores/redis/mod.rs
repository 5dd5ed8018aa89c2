//! The Redis store: one server, a cluster, or the primary that Sentinels name.
//!
//! It owns connections, redirects and the scripts. It never resends a call that may have run. It
//! reports a [`Fault`](crate::protocol::Fault) instead, and the layers above decide.

mod client;
mod clocks;
mod connect;
mod diagnose;
mod exchange;
mod heartbeat;
mod introduce;
mod names;
mod primaries;
mod proxy;
mod recovery;
mod scan;
mod script;
mod send;
mod store;
mod topology;
mod wake;

pub(crate) use self::connect::{ConnectOptions, Login, Provider};
pub(crate) use self::store::open_redis;
