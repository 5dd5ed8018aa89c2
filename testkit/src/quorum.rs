use std::time::Duration;

use crate::{Relay, Server, wait_until};

/// Independent servers, with a user that has only the documented rights.
pub struct Quorum {
    pub servers: Vec<Server>,
}

impl Quorum {
    pub fn start(size: usize) -> Self {
        let servers = Vec::from_iter((0..size).map(|_| Server::start()));
        servers.iter().for_each(|server| server.add_user(true));
        Self { servers }
    }

    /// Waits until no server is in a grace as long as this `lease`. Uptime is known only to the
    /// second.
    pub fn wait_out(&self, lease: Duration) {
        let least = lease.as_secs_f64().ceil() as u64 + 1;
        let is_old = |server: &Server| server.info("uptime_in_seconds") >= Some(least);
        wait_until("every server has been up for a lease", || self.servers.iter().all(is_old));
    }

    pub fn urls(&self) -> Vec<String> {
        self.servers.iter().map(Server::url).collect()
    }

    /// A new relay to each server.
    pub fn relays(&self) -> Vec<Relay> {
        self.servers.iter().map(Relay::to).collect()
    }

    /// The keys of every server, one after another.
    pub fn keys(&self) -> Vec<String> {
        self.servers.iter().flat_map(Server::keys).collect()
    }
}
