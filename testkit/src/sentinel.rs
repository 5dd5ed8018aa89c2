use std::collections::HashMap;
use std::fmt::Write;

use redis::Value;

use crate::{Port, Relay, Server, wait_until};

const NAME: &str = "main";

/// A primary, its replica, and three Sentinels.
pub struct SentinelSet {
    pub servers: [Server; 2],
    pub sentinels: Vec<Server>,
}

impl SentinelSet {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is added to each Sentinel's.
    pub fn with(config: &str) -> Self {
        let primary = Server::start();
        let replica = Server::replica_of(primary.port());
        Self::watching([primary, replica], config)
    }

    pub fn watching([primary, replica]: [Server; 2], config: &str) -> Self {
        let ports = [(); 3].map(|()| Port::reserve());
        let numbers = ports.each_ref().map(|port| port.number);
        let launch = |port: Port| {
            // They are told of each other, which saves seconds of discovery.
            let mut config = format!(
                "{config}\nsentinel myid {:040}\nsentinel monitor {NAME} 127.0.0.1 {} 2\n\
                 sentinel down-after-milliseconds {NAME} 3000\nsentinel failover-timeout {NAME} 4000\n\
                 sentinel known-replica {NAME} 127.0.0.1 {}",
                port.number,
                primary.port(),
                replica.port()
            );
            for other in numbers.iter().filter(|other| **other != port.number) {
                write!(config, "\nsentinel known-sentinel {NAME} 127.0.0.1 {other} {other:040}")
                    .unwrap();
            }
            Server::launch(port, &config, true)
        };
        Self { sentinels: ports.into_iter().map(launch).collect(), servers: [primary, replica] }
    }

    pub fn url(&self) -> String {
        url_of(self.sentinels.iter().map(Server::port))
    }

    /// The position of the primary, once all the Sentinels agree on it.
    pub fn primary(&self) -> Option<usize> {
        let names = |server: &Server, sentinel: &Server| {
            sentinel.get::<(String, u16)>(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", NAME)).1
                == server.port()
        };
        self.servers
            .iter()
            .position(|server| self.sentinels.iter().all(|sentinel| names(server, sentinel)))
    }

    /// A URL that reaches each Sentinel through its relay.
    pub fn url_by(relays: &[Relay]) -> String {
        url_of(relays.iter().map(Relay::port))
    }

    /// Makes the old primary follow the new. The Sentinels would too, but only after some seconds.
    pub fn rejoin(&self) {
        let new = self.primary().expect("an agreed primary");
        self.servers[1 - new].run(("REPLICAOF", "127.0.0.1", self.servers[new].port()));
        wait_until("the old primary follows the new", || self.servers[1 - new].is_synced_replica());
    }

    /// Promotes the replica, while the old primary stays up and takes writes.
    pub fn fail_over(&self) {
        let old = self.primary().expect("an agreed primary");
        // A Sentinel that still remembers the replica as a primary would demote it again at once.
        let knows_the_replica = |sentinel: &Server| {
            let replicas: Vec<HashMap<String, String>> =
                sentinel.get(("SENTINEL", "REPLICAS", NAME));
            replicas.iter().any(|replica| replica["role-reported"] == "slave")
        };
        wait_until("the Sentinels know the replica", || {
            self.sentinels.iter().all(knows_the_replica)
        });
        wait_until("a failover starts", || {
            self.sentinels[0].try_run::<Value>(("SENTINEL", "FAILOVER", NAME)).is_ok()
        });
        wait_until("the failover ends", || self.primary() == Some(1 - old));
    }
}

fn url_of(ports: impl Iterator<Item = u16>) -> String {
    let hosts = Vec::from_iter(ports.map(|port| format!("127.0.0.1:{port}")));
    format!("redis+sentinel://{}/{NAME}", hosts.join(","))
}
