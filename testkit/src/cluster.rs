use redis::Value;

use crate::{Server, wait_until};

const PRIMARIES: usize = 3;
const SLOTS: usize = 16384;

/// Three primaries, and then their replicas, if any.
pub struct Cluster {
    pub nodes: Vec<Server>,
}

impl Cluster {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is in the form of `redis.conf`.
    pub fn with(config: &str) -> Self {
        Self::of((0..PRIMARIES).map(|_| start_node(15_000, config)).collect())
    }

    pub fn with_replicas() -> Self {
        Self::of((0..2 * PRIMARIES).map(|_| start_node(2000, "")).collect())
    }

    /// The first primary's clock is so many seconds ahead of the others'.
    pub fn with_a_clock_ahead(seconds: u32) -> Self {
        let mut nodes = Vec::from_iter((0..PRIMARIES).map(|_| start_node(15_000, "")));
        nodes[0].set_clock_ahead(seconds);
        Self::of(nodes)
    }

    fn of(nodes: Vec<Server>) -> Self {
        let cluster = Self { nodes };
        for (index, node) in cluster.nodes.iter().enumerate() {
            node.run(("CLUSTER", "SET-CONFIG-EPOCH", index + 1));
            if index < PRIMARIES {
                let slots: Vec<_> =
                    (index * SLOTS / PRIMARIES..(index + 1) * SLOTS / PRIMARIES).collect();
                node.run(("CLUSTER", "ADDSLOTS", slots));
            }
            cluster.nodes[..index]
                .iter()
                .for_each(|other| node.run(("CLUSTER", "MEET", "127.0.0.1", other.port())));
        }
        for (replica, primary) in cluster.nodes[PRIMARIES..].iter().zip(&cluster.nodes) {
            wait_until("a replica knows its primary", || {
                replica.try_run::<Value>(("CLUSTER", "REPLICATE", id(primary))).is_ok()
            });
        }
        cluster.settle();
        cluster
    }

    /// Waits until every node is up, in sync, and agreed on every node's role.
    pub fn settle(&self) {
        let replicas = self.nodes.len() - PRIMARIES;
        wait_until("the cluster settles", || {
            let primaries: Vec<_> = self.primaries().map(id).collect();
            primaries.len() == PRIMARIES
                && self.nodes.iter().all(|node| {
                    let view: String = node.try_run(("CLUSTER", "NODES")).unwrap_or_default();
                    let is_primary = |id| {
                        view.lines().any(|line| line.starts_with(id) && line.contains("master"))
                    };
                    node.try_run::<String>(("CLUSTER", "INFO"))
                        .is_ok_and(|info| info.contains("cluster_state:ok"))
                        && view.matches("slave").count() == replicas
                        && !view.contains("fail")
                        && primaries.iter().all(is_primary)
                        && (node.is_primary() || node.is_synced_replica())
                })
        });
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> =
            self.nodes.iter().map(|node| format!("127.0.0.1:{}", node.port())).collect();
        format!("redis+cluster://{}", hosts.join(","))
    }

    pub fn primaries(&self) -> impl Iterator<Item = &Server> {
        self.nodes.iter().filter(|node| node.is_primary())
    }

    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = self.primaries().flat_map(Server::keys).collect();
        keys.sort();
        keys
    }

    /// The position of the primary that serves `key`.
    pub fn owner(&self, key: &str) -> usize {
        let serves = |node: &Server| node.try_run::<Value>(("EXISTS", key)).is_ok();
        self.nodes.iter().position(serves).expect("a primary for the key")
    }

    /// A lock key that starts with `name`, and that this node serves under the default prefix.
    pub fn key_on(&self, node: usize, name: &str) -> String {
        let mut keys = (0..).map(|number| format!("{name}:{number}"));
        keys.find(|key| self.owner(&format!("lock:{key}")) == node).unwrap()
    }

    pub fn replica_of(&self, primary: usize) -> usize {
        let port = Some(self.nodes[primary].port());
        self.nodes.iter().position(|node| node.info("master_port") == port).expect("a replica")
    }

    /// Adds a primary with no slots, as the first node.
    pub fn grow(&mut self) {
        let newcomer = start_node(15_000, "");
        let knows =
            |node: &Server, other| node.get::<String>(("CLUSTER", "NODES")).contains(&id(other));
        for node in &self.nodes {
            newcomer.run(("CLUSTER", "MEET", "127.0.0.1", node.port()));
            wait_until("the nodes meet", || knows(node, &newcomer) && knows(&newcomer, node));
        }
        wait_until("the newcomer serves", || {
            newcomer.get::<String>(("CLUSTER", "INFO")).contains("cluster_state:ok")
        });
        self.nodes.insert(0, newcomer);
    }

    /// Moves `key`'s slot to the first other primary, one key at a time, calling `between` after
    /// each step.
    pub fn migrate(&self, key: &str, mut between: impl FnMut()) {
        let from = &self.nodes[self.owner(key)];
        let to = self.primaries().find(|node| node.port() != from.port()).unwrap();
        let slot: u16 = from.get(("CLUSTER", "KEYSLOT", key));
        to.run(("CLUSTER", "SETSLOT", slot, "IMPORTING", id(from)));
        from.run(("CLUSTER", "SETSLOT", slot, "MIGRATING", id(to)));
        between();
        while let Some(key) = from.get::<Vec<Vec<u8>>>(("CLUSTER", "GETKEYSINSLOT", slot, 1)).pop()
        {
            from.run(("MIGRATE", "127.0.0.1", to.port(), key, 0, 5000, "REPLACE"));
            between();
        }
        for node in [to, from].into_iter().chain(self.primaries()) {
            node.run(("CLUSTER", "SETSLOT", slot, "NODE", id(to)));
        }
    }
}

fn start_node(timeout_ms: u32, config: &str) -> Server {
    Server::with(&format!(
        "cluster-enabled yes\ncluster-node-timeout {timeout_ms}\ncluster-replica-validity-factor 0\n\
         cluster-allow-replica-migration no\nrepl-ping-replica-period 1\n{config}"
    ))
}

fn id(node: &Server) -> String {
    node.get(("CLUSTER", "MYID"))
}
