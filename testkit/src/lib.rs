//! Private Redis and SQL servers, a faulty relay and child processes, all on loopback.
//!
//! `REDIS_SERVER` picks the server binary, and `TWEMPROXY` the proxy's. Anything that cannot start
//! panics.

mod cluster;
mod database;
mod example;
mod port;
mod process;
mod quorum;
mod relay;
mod sentinel;
mod server;
mod twemproxy;
mod wait;

pub use cluster::Cluster;
pub use database::{Database, Dialect};
pub use example::{Service, example};
pub use port::Port;
pub use process::{Process, python};
pub use quorum::Quorum;
pub use relay::Relay;
pub use rustix::process::Signal;
pub use sentinel::SentinelSet;
pub use server::{Server, as_user};
pub use twemproxy::Twemproxy;
pub use wait::{PATIENCE, eventually, soon, wait_until};

/// The seeds for a randomised test: `0..count`, or only the one in `SEED`.
pub fn seeds(count: u64) -> impl Iterator<Item = Seed> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a number"));
    number("SEED").map_or(0..number("SEEDS").unwrap_or(count), |seed| seed..seed + 1).map(Seed)
}

/// Prints itself if the test fails.
pub struct Seed(pub u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("repeat this failure with SEED={}", self.0);
        }
    }
}
