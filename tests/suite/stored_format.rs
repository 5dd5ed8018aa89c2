//! Version 1 of what is stored in Redis, which every later release must read, and how it meets
//! other clients' keys.

use std::time::{Duration, SystemTime};

use batchlock::ErrorKind::Busy;
use testkit::{Server, eventually};

use crate::support::*;

const FENCE: &[u8] = b"lock:\xfffence";

#[tokio::test]
async fn records_are_read_and_written() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run((
        "SET",
        "lock:old",
        "batchlock/1 00112233445566778899aabb-9 1800000000123 71 web-1 shop::pay now",
    ));
    server.run(("SET", "lock:new", "batchlock/2 from a later release"));
    let [new, old] = &locker.holders(["old", "new"]).await.unwrap()[..] else { panic!() };
    assert_eq!(
        (old.host(), old.pid(), old.label()),
        (Some("web-1"), Some(71), Some("shop::pay now"))
    );
    assert_eq!(
        old.acquired_at(),
        Some(SystemTime::UNIX_EPOCH + Duration::from_millis(1_800_000_000_123))
    );
    assert_eq!((new.pid(), kind(locker.try_lock(["new"]).await)), (None, Busy));

    let _guard = locker.lock(["mine"]).label("a label").await.unwrap();
    let value: String = server.get(("GET", "lock:mine"));
    let [version, token, time, pid, _host, label] = value.splitn(6, ' ').collect::<Vec<_>>()[..]
    else {
        panic!("{value}")
    };
    assert_eq!((version, token.find('-'), time.len()), ("batchlock/1", Some(24), 13));
    assert_eq!((pid.parse(), label), (Ok(std::process::id()), "a label"));
}

#[tokio::test]
async fn the_fence_counter_wins_over_a_clock_that_is_behind() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run(("SET", FENCE, "9007199254740001"));
    for expected in [9_007_199_254_740_002, 9_007_199_254_740_003] {
        assert_eq!(locker.lock(["a"]).await.unwrap().fence("a"), Some(expected));
        assert_eq!((server.get(("GET", FENCE)), server.get(("PTTL", FENCE))), (expected, -1));
    }
}

#[tokio::test]
async fn rows_and_heartbeats_are_read_and_written() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let theirs = "1700000000000000 00112233445566778899aabb 9000000000000000\n";
    server.run(("HSET", QUEUES, "lock:a", theirs));
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it is behind them", || rows(&server, "a") == 2).await;
    let queue: String = server.get(("HGET", QUEUES, "lock:a"));
    let [rank, id, expiry] = queue.strip_prefix(theirs).unwrap().split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("{queue}")
    };
    let expiry: u64 =
        expiry.strip_prefix('+').unwrap().strip_suffix('\n').unwrap().parse().unwrap();
    assert_eq!((rank.len(), id.len()), (16, 24));
    assert!(expiry >= rank.parse::<u64>().unwrap() + 9_400_000);

    let (field, mut heartbeat) = ([b"\xff", id.as_bytes()].concat(), None::<String>);
    eventually("it beats", || {
        heartbeat = server.get(("HGET", QUEUES, &field));
        heartbeat.is_some()
    })
    .await;
    let heartbeat = heartbeat.unwrap();
    let [pid, _host, expiry] = heartbeat.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{heartbeat}")
    };
    assert_eq!(
        (pid.parse(), expiry.len(), expiry.ends_with('\n')),
        (Ok(std::process::id()), 17, true)
    );
    assert_fails(locker.try_lock(["a"]).await, Busy, "promised to an earlier waiter");
}

#[tokio::test]
async fn other_clients_exclude_and_are_excluded() {
    let server = Server::start();
    let locker = builder().prefix("we{ird*:").connect(server.url()).await.unwrap();
    let set_nx = |key| server.get::<bool>(("SET", key, b"\xff1", "NX", "PX", 600_000));
    let _guard = locker.lock(["ours"]).await.unwrap();
    assert!(!set_nx("we{ird*:ours") && set_nx("we{ird*:theirs") && set_nx("we{irdo:elsewhere"));
    server.run(("RPUSH", "we{ird*:list", "item"));

    assert_eq!(kind(locker.try_lock(["theirs"]).await), Busy);
    let list = locker.try_lock(["free", "list"]).await.unwrap_err().holder().cloned().unwrap();
    assert_eq!((list.key(), list.value(), list.ttl()), ("list", None, None));
    assert_eq!(held_keys(&locker).await, ["list", "ours", "theirs"]);
    assert_eq!(locker.force_release(["list", "theirs"]).await.unwrap(), 2);
}
