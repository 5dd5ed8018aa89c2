//! What only newer servers can do. `tests/servers` runs each test on the server that it names.

use std::time::Duration;

use batchlock::ErrorKind::Busy;
use redis::ToRedisArgs;
use testkit::{Cluster, Server, eventually};

use crate::support::*;

/// Locks batches all through an atomic migration of their slot. `command` starts it, given the slot,
/// its source and its target.
async fn no_batch_is_lost_in_a_migration(command: impl Fn(u16, &Server, &Server)) {
    let cluster = Cluster::start();
    let [locker, rival] = lockers(cluster.url()).await;
    let source = &cluster.nodes[cluster.owner("{t}")];
    let target = cluster.nodes.iter().find(|node| node.port() != source.port()).unwrap();
    // The snapshot then takes about two seconds, and later writes follow it as commands.
    (0..20).for_each(|number| source.run(("SET", format!("{{t}}filler:{number}"), "")));
    source.run(("CONFIG", "SET", "rdb-key-save-delay", 100_000));
    command(source.get(("CLUSTER", "KEYSLOT", "{t}")), source, target);

    let mut guards = Vec::new();
    while target.try_run::<u8>(("EXISTS", "{t}")).is_err() {
        let keys = ["x", "y"].map(|name| format!("{{t}}{name}{}", guards.len()));
        guards.push(locker.lock(keys).await.unwrap());
        assert!(guards.len() < 2000, "the migration does not end");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    eventually("the source knows", || source.try_run::<u8>(("EXISTS", "{t}")).is_err()).await;
    assert!(guards.len() > 5, "only {} batches met the migration", guards.len());
    for guard in guards {
        assert_eq!(kind(rival.try_lock(guard.keys()).await), Busy);
        guard.release().await.unwrap();
    }
}

/// The migration takes each key's expiry along as a time, to a primary whose clock is 5 s ahead.
#[tokio::test]
#[ignore = "tests/servers runs it on Redis 8"]
async fn redis_8_ends_no_lease_early_when_its_slot_moves_to_a_clock_that_is_ahead() {
    let cluster = Cluster::with_a_clock_ahead(5);
    let [locker, rival] = lockers(cluster.url()).await;
    let (target, key) = (&cluster.nodes[0], "{t}");
    assert_ne!(cluster.owner(key), 0);
    let guard = locker.lock([key]).lease(4 * SECOND).await.unwrap();
    let slot: u16 = target.get(("CLUSTER", "KEYSLOT", key));
    target.run(("CLUSTER", "MIGRATION", "IMPORT", slot, slot));
    eventually("the slot moves", || target.try_run::<u8>(("EXISTS", key)).is_ok()).await;
    assert_eq!(kind(rival.try_lock([key]).await), Busy);
    guard.release().await.unwrap();
}

fn id(node: &Server) -> impl ToRedisArgs {
    node.get::<String>(("CLUSTER", "MYID"))
}

#[tokio::test]
#[ignore = "tests/servers runs it on Valkey 9"]
async fn valkey_loses_no_batch_in_an_atomic_migration() {
    no_batch_is_lost_in_a_migration(|slot, source, target| {
        source.run(("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", slot, slot, "NODE", id(target)));
    })
    .await;
}

#[tokio::test]
#[ignore = "tests/servers runs it on Redis 8"]
async fn redis_8_loses_no_batch_in_an_atomic_migration() {
    no_batch_is_lost_in_a_migration(|slot, _, target| {
        target.run(("CLUSTER", "MIGRATION", "IMPORT", slot, slot));
    })
    .await;
}

#[tokio::test]
#[ignore = "tests/servers runs it on Valkey 9"]
async fn valkey_clusters_have_numbered_databases() {
    let cluster = Cluster::with("cluster-databases 4");
    let in_database = async |number| connect(format!("{}/{number}", cluster.url())).await;
    let (one, also_one, two) = (in_database(1).await, in_database(1).await, in_database(2).await);
    let guard = one.lock(numbered(20)).await.unwrap();
    let _elsewhere = two.try_lock(numbered(20)).await.unwrap();
    assert_eq!(held_keys(&also_one).await.len(), 20);
    assert_eq!(kind(also_one.try_lock(numbered(20)).await), Busy);
    let waiter = enqueue(&also_one, also_one.lock(numbered(20))).await;
    guard.release().await.unwrap();
    waiter.await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
#[ignore = "tests/servers runs it on Valkey 9"]
async fn valkey_users_who_are_limited_to_one_database_get_no_warning() {
    let server = Server::start();
    server.run(("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all", "db=1"));
    let locker = connect(format!("{}/1", testkit::as_user(&server.url()))).await;
    assert_eq!(Vec::from_iter(locker.diagnose().await.unwrap().warnings()), [""; 0]);
}
