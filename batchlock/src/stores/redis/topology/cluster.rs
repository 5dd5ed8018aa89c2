//! Redis Cluster's map of slots. A single server is a cluster whose map stays empty.

use std::sync::Arc;

use futures_util::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use redis::Value;

use super::interface::Topology;
use crate::protocol::{Error, Fault, Result, SLOT_COUNT, Slot};
use crate::stores::recovery::fingerprint;
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::dial::Dialer;
use crate::stores::redis::connect::replies::{self, Meaning};

/// How many nodes are asked for the map at once, so that a dead one costs no time.
const NODES_ASKED: usize = 3;
/// The host of a node that should announce a host name, and has none.
const NAMELESS: &str = "?";

pub(crate) struct Cluster {
    dialer: Dialer,
    seeds: Vec<Address>,
    map: Mutex<Map>,
}

struct Map {
    /// The owner of each slot. It is empty for a single server.
    owners: Vec<Option<Arc<Address>>>,
    /// Every node, including the replicas, because one of them may be the next primary.
    nodes: Vec<Address>,
    /// The fingerprint of each primary's id.
    ids: foldhash::HashMap<Address, u64>,
    /// The node that gave the map. It takes calls for unknown slots, and redirects them.
    source: Address,
}

impl Cluster {
    pub(crate) fn new(dialer: Dialer, seeds: Vec<Address>) -> Self {
        let map = Map::empty(seeds[0].clone());
        Self { dialer, seeds, map: Mutex::new(map) }
    }

    /// Reads the map from one node. A server that is in no cluster is accepted only if it
    /// `is_alone` in the URL. Otherwise lockers that heard from another seed first would not
    /// exclude this one.
    async fn read_map(&self, source: Address, is_alone: bool) -> Result<Map, Fault> {
        let replies = self.dialer.ask(&source, [redis::cmd("CLUSTER").arg("SLOTS").take()]).await?;
        let mut map = Map::empty(source);
        if let Some(error) = replies.first().and_then(replies::error_of) {
            return match replies::meaning(error) {
                Meaning::NoCluster if !is_alone => Err(Fault::Rejected(Error::rejected(
                    format_args!("{} is not a node of a cluster", map.source),
                ))),
                // This is a single server, or else the user may not ask. In that case redirects
                // will teach the map.
                Meaning::NoCluster | Meaning::Refused => Ok(map),
                _ => Err(replies::fault(&map.source, error)),
            };
        }
        let mut has_nameless_node = false;
        for range in replies.first().and_then(Value::as_sequence).unwrap_or_default() {
            let Some([Value::Int(first), Value::Int(last), nodes @ ..]) = range.as_sequence()
            else {
                continue;
            };
            has_nameless_node |=
                nodes.iter().any(|node| host_of(node).as_deref() == Some(NAMELESS));
            let id = nodes.first().and_then(id_of);
            let nodes: Vec<_> = nodes.iter().map(|node| node_address(node, &map.source)).collect();
            if let Some(Some(primary)) = nodes.first() {
                map.assign(*first as usize..=*last as usize, primary);
                map.ids.extend(id.map(|id| (primary.clone(), id)));
            }
            nodes.into_iter().flatten().for_each(|node| map.add_node(node));
        }
        if map.owners.is_empty() && has_nameless_node {
            return Err(Fault::Rejected(nameless(&map.source)));
        }
        if map.owners.is_empty() {
            return Err(Fault::NotRun(Error::unavailable(format_args!(
                "{} knows of no slots: it has not joined a cluster, or was reset",
                map.source
            ))));
        }
        Ok(map)
    }
}

impl Map {
    fn empty(source: Address) -> Self {
        Self { owners: Vec::new(), nodes: Vec::new(), ids: Default::default(), source }
    }

    fn assign(&mut self, slots: std::ops::RangeInclusive<usize>, owner: &Address) {
        self.owners.resize(SLOT_COUNT, None);
        self.owners.get_mut(slots).unwrap_or_default().fill(Some(Arc::new(owner.clone())));
    }

    fn add_node(&mut self, node: Address) {
        if !self.nodes.contains(&node) {
            self.nodes.push(node);
        }
    }
}

impl Topology for Cluster {
    fn route(&self, slot: &dyn Fn() -> Slot) -> Address {
        let map = self.map.lock();
        let owner =
            if map.owners.is_empty() { None } else { map.owners[usize::from(slot())].as_deref() };
        owner.unwrap_or(&map.source).clone()
    }

    fn primaries(&self) -> Vec<Address> {
        let map = self.map.lock();
        let runs = map.owners.chunk_by(|a, b| a == b);
        let owners: foldhash::HashSet<_> = runs.filter_map(|run| run[0].as_deref()).collect();
        if owners.is_empty() {
            vec![map.source.clone()]
        } else {
            owners.into_iter().cloned().collect()
        }
    }

    fn owners(&self) -> Vec<Option<Arc<Address>>> {
        self.map.lock().owners.clone()
    }

    fn node_id(&self, address: &Address) -> Option<u64> {
        self.map.lock().ids.get(address).copied()
    }

    fn refresh(&self) -> BoxFuture<'_, Result<(), Fault>> {
        Box::pin(async {
            let mut nodes = self.map.lock().nodes.clone();
            let is_first = nodes.is_empty();
            nodes.retain(|node| !self.seeds.contains(node));
            nodes.extend(self.seeds.iter().cloned());
            let is_alone = nodes.iter().all(|node| *node == nodes[0]);
            if !is_first {
                nodes = fastrand::choose_multiple(nodes, NODES_ASKED);
            }
            let (mut map, _) =
                select_ok(nodes.into_iter().map(|node| Box::pin(self.read_map(node, is_alone))))
                    .await?;
            let mut current = self.map.lock();
            if map.nodes.is_empty() {
                map.nodes = std::mem::take(&mut current.nodes);
            }
            *current = map;
            Ok(())
        })
    }

    fn follow(&self, from: &Address, to: &str, moved: Option<Slot>) -> Result<Address> {
        if to.starts_with(NAMELESS) {
            return Err(nameless(from));
        }
        let address =
            to.rsplit_once(':').and_then(|(host, port)| beside(from, host, port.parse().ok()?));
        let address = address
            .ok_or_else(|| Error::rejected(format_args!("{from} redirected a call to {to:?}")))?;
        if let Some(slot) = moved.map(usize::from) {
            let mut map = self.map.lock();
            map.assign(slot..=slot, &address);
            map.add_node(address.clone());
        }
        Ok(address)
    }
}

fn node_address(node: &Value, source: &Address) -> Option<Address> {
    let [_, Value::Int(port), ..] = node.as_sequence()? else { return None };
    beside(source, &host_of(node)?, u16::try_from(*port).ok()?)
}

fn id_of(node: &Value) -> Option<u64> {
    let [_, _, Value::BulkString(id), ..] = node.as_sequence()? else { return None };
    Some(fingerprint(id))
}

fn host_of(node: &Value) -> Option<String> {
    let host: Option<String> = redis::from_redis_value_ref(node.as_sequence()?.first()?).ok()?;
    Some(host.unwrap_or_default())
}

fn nameless(source: &Address) -> Error {
    Error::rejected(format_args!(
        "{source} gives a node's host as \"{NAMELESS}\"; set cluster-announce-hostname on every \
         node, or cluster-preferred-endpoint-type to ip"
    ))
}

/// The address of a node that `source` has named. A node that announces no host is on the same host
/// as `source`.
fn beside(source: &Address, host: &str, port: u16) -> Option<Address> {
    match (host, source) {
        ("", Address::Tcp(host, _)) => Some(Address::Tcp(host.clone(), port)),
        ("" | NAMELESS, _) => None,
        _ => Some(Address::Tcp(host.to_owned(), port)),
    }
}
