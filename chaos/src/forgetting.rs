//! The faults in which a primary forgets locks.

use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::Duration;

use testkit::{Cluster, Relay, SentinelSet, Server, wait_until};

use crate::LEASE;
use crate::history::{Time, now};

/// A locker notices a new eviction policy within a second.
const POLICY_NOTICE: Duration = Duration::from_millis(1100);

/// Restarts a server, empty or from a snapshot of this age. Returns when it was down.
pub fn restart(server: &mut Server, snapshot_age: Option<Duration>) -> RangeInclusive<Time> {
    if let Some(age) = snapshot_age {
        server.run("SAVE");
        sleep(age);
    }
    let killed = now();
    if snapshot_age.is_some() {
        server.restart_from_snapshot()
    } else {
        server.restart()
    }
    killed..=now()
}

/// The primary is back before the Sentinels would replace it.
pub fn restart_primary(
    set: &mut SentinelSet,
    snapshot_age: Option<Duration>,
) -> RangeInclusive<Time> {
    let primary = set.primary().unwrap();
    let down = restart(&mut set.servers[primary], snapshot_age);
    set.rejoin();
    down
}

/// A cluster's node serves nothing for two seconds after it starts.
pub fn restart_node(
    cluster: &mut Cluster,
    key: &str,
    snapshot_age: Option<Duration>,
) -> RangeInclusive<Time> {
    let primary = cluster.owner(key);
    let down = restart(&mut cluster.nodes[primary], snapshot_age);
    cluster.settle();
    *down.start()..=now()
}

/// The worker whose relays to the Sentinels are `strays` stays with the old primary for a while.
pub fn fail_over(set: &SentinelSet, is_lagging: bool, strays: &[Relay]) {
    let old = set.primary().unwrap();
    let (old, new) = (&set.servers[old], &set.servers[1 - old]);
    if is_lagging {
        new.set_lagging(old, true);
    }
    strays.iter().for_each(Relay::cut);
    set.fail_over();
    if !strays.is_empty() {
        sleep(4 * LEASE);
    }
    strays.iter().for_each(Relay::mend);
    new.set_lagging(old, false);
    set.rejoin();
}

/// Kills the primary that has `key`, until its replica has taken over.
pub fn replace_node(cluster: &mut Cluster, key: &str, is_lagging: bool) {
    let primary = cluster.owner(key);
    cluster.settle();
    let replica = cluster.replica_of(primary);
    if is_lagging {
        cluster.nodes[replica].set_lagging(&cluster.nodes[primary], true);
        sleep(LEASE / 2);
    }
    cluster.nodes[primary].process.kill();
    wait_until("the replica takes over", || cluster.nodes[replica].is_primary());
    cluster.nodes[primary].restart();
    cluster.nodes[replica].set_lagging(&cluster.nodes[primary], false);
    cluster.settle();
}

/// Freezes the primary that has `key` until its replica has taken over. It wakes as a primary.
pub fn suspend_node(cluster: &Cluster, key: &str) {
    let primary = cluster.owner(key);
    cluster.settle();
    let replica = cluster.replica_of(primary);
    cluster.nodes[primary].process.freeze();
    wait_until("the replica takes over", || cluster.nodes[replica].is_primary());
    sleep(2 * LEASE);
    cluster.nodes[primary].process.thaw();
    cluster.settle();
}

/// With `takes_all`, the marker and the fence counter are evicted too.
pub fn evict(server: &Server, takes_all: bool) {
    let set_policy = |policy| server.run(("CONFIG", "SET", "maxmemory-policy", policy));
    set_policy(if takes_all { "allkeys-lru" } else { "volatile-lru" });
    sleep(POLICY_NOTICE);
    server.evict();
    sleep(LEASE);
    set_policy("noeviction");
}
