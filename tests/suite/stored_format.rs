//! What is stored in Redis, which every later release must read, and how it meets
//! other clients' keys.

use std::time::{Duration, SystemTime};

use batchlock::ErrorKind::{Busy, Lost};
use batchlock::{Holder, Locker, Mode, Permit};
use testkit::{Cluster, Server, eventually};

use crate::support::*;

/// A label with everything that could be mistaken for a record's own syntax.
const ODD_LABEL: &str = "a b\n\\n\t\0é 9999999999999\n";

/// A key, its value, and its holders' modes and labels.
type Sample = (&'static str, &'static str, &'static [(Mode, Option<&'static str>)]);

// These samples are what releases really wrote. Never edit one: add samples for each new format.
const FORMAT_1: [Sample; 3] = [
    (
        "plain",
        "batchlock/1 1dfee4e03a24af2c212fec0f-1 1798714591901 31089 vm shop::pay",
        &[(Mode::Exclusive, Some("shop::pay"))],
    ),
    (
        "bare",
        "batchlock/1 1dfee4e03a24af2c212fec0f-2 1798714591902 31089 vm ",
        &[(Mode::Exclusive, None)],
    ),
    (
        "odd",
        "batchlock/1 1dfee4e03a24af2c212fec0f-3 1798714591902 31089 vm a b\n\\n\t\0é 9999999999999\n",
        &[(Mode::Exclusive, Some(ODD_LABEL))],
    ),
];
const FORMAT_2: [Sample; 3] = [
    (
        "odd",
        "batchlock/1 6247579cd7c91ecd1170b47a-3 1798714627012 32378 vm a b\n\\n\t\0é 9999999999999\n",
        &[(Mode::Exclusive, Some(ODD_LABEL))],
    ),
    (
        "read",
        "batchlock/2 shared 1798714637020\n\
         6247579cd7c91ecd1170b47a-6 1798714627019 32378 vm a b\\n\\\\n\t\0é 9999999999999\\n 1798714637020\n\
         bf8a1e8a7ac9c5bafdb76efb-3 1798714627020 32378 vm  1798714637020\n",
        &[(Mode::Shared, Some(ODD_LABEL)), (Mode::Shared, None)],
    ),
    (
        "permit",
        "batchlock/2 permit 1798714637020\n\
         6247579cd7c91ecd1170b47a-5 1798714627019 32378 vm a b\\n\\\\n\t\0é 9999999999999\\n 1798714637020\n\
         bf8a1e8a7ac9c5bafdb76efb-2 1798714627020 32378 vm  1798714637020\n",
        &[(Mode::Permit, Some(ODD_LABEL)), (Mode::Permit, None)],
    ),
];
/// Format 2's record of the detached keys `seat:1` and `seat:2`, and their ticket.
const DETACHED: &str =
    "batchlock/1 6247579cd7c91ecd1170b47a-16008506010343263938 1798714627022 32378 vm hold";
const TICKET: &str = "6247579cd7c91ecd1170b47a-16008506010343263938-8aed7de62d2f66ca";
/// In both formats, `try_set` stores the user's value as it is.
const MARKER: &str = "web-1 ran it";
/// In both formats, the helper keys that serve `lock:account:1` on a cluster.
const SLOT_COUNTER: &[u8] = b"lock:\xfffence{5566}";
const SLOT_QUEUES: &[u8] = b"lock:\xfflines{5566}";

/// The modes in which `key` can be taken now.
async fn available(locker: &Locker, key: &str) -> [bool; 4] {
    let mut results = [false; 4];
    let requests = [
        locker.lock([key]),
        locker.lock_shared([key]),
        locker.lock_permit(key, 2),
        locker.lock_permit(key, 3),
    ];
    for (result, request) in results.iter_mut().zip(requests) {
        *result = request
            .wait(NO_WAIT)
            .run(async |_| ())
            .await
            .inspect_err(|it| assert_eq!(it.kind(), Busy))
            .is_ok();
    }
    results
}

#[tokio::test]
async fn each_released_formats_locks_are_listed_respected_and_freed() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for (samples, pid) in [(FORMAT_1, 31089), (FORMAT_2, 32378)] {
        for (key, value, expected) in samples {
            let name = format!("lock:{key}");
            server.run(("SET", &name, value, "EX", 600));
            let holders = locker.list("", 10).await.unwrap();
            assert_eq!(Vec::from_iter(holders.iter().map(|it| (it.mode(), it.label()))), expected);
            assert!(
                holders
                    .iter()
                    .all(|it| (it.key(), it.pid(), it.host()) == (key, Some(pid), Some("vm")))
            );

            assert_eq!(available(&locker, key).await, [false; 4]);
            assert_eq!(server.get::<String>(("GET", &name)), value);
            assert_eq!(locker.force_release([key]).await.unwrap(), 1);
            assert_eq!(available(&locker, key).await, [true; 4]);
        }
    }
}

#[tokio::test]
async fn a_released_ticket_works_once() {
    let server = Server::start();
    let (locker, seats) = (connect(server.url()).await, ["seat:1", "seat:2"]);
    seats.iter().for_each(|key| server.run(("SET", format!("lock:{key}"), DETACHED, "EX", 600)));
    assert_eq!(available(&locker, "seat:1").await, [false; 4]);
    let _resumed = locker.lock(seats).resume(TICKET).await.unwrap();
    assert_eq!(kind(connect(server.url()).await.lock(seats).resume(TICKET).await), Lost);
}

#[tokio::test]
async fn a_released_ticket_outlasts_a_restart_that_keeps_its_keys() {
    let mut server = Server::start();
    let (locker, seats) = (connect(server.url() + "?grace=1s").await, ["seat:1", "seat:2"]);
    seats.iter().for_each(|key| server.run(("SET", format!("lock:{key}"), DETACHED, "EX", 600)));
    server.run("SAVE");
    server.restart_from_snapshot();
    locker.lock(seats).resume(TICKET).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_released_marker_is_respected_and_written_the_same() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run(("SET", "lock:tick", MARKER, "EX", 600));
    assert!(!locker.try_set("tick", "web-2", 600 * SECOND).await.unwrap());
    assert_eq!(available(&locker, "tick").await, [false; 4]);
    let holders = locker.holders(["tick"]).await.unwrap();
    assert_eq!(Vec::from_iter(holders.iter().map(Holder::value)), [Some(MARKER)]);

    assert!(locker.try_set("tock", MARKER, 600 * SECOND).await.unwrap());
    assert_eq!(server.get::<String>(("GET", "lock:tock")), MARKER);
}

#[tokio::test]
async fn a_clusters_released_helper_keys_are_used() {
    let cluster = Cluster::start();
    let (locker, node) =
        (connect(cluster.url()).await, &cluster.nodes[cluster.owner("lock:account:1")]);
    // Only the times differ from the samples: they are chosen so that the entries still count.
    node.run(("SET", SLOT_COUNTER, "8798714629401259"));
    let guard = locker.lock(["account:1"]).await.unwrap();
    assert_eq!(guard.fence("account:1"), Some(8_798_714_629_401_260));
    guard.release().await.unwrap();

    let row = "1698714629401867 fe28b8a40de5c81dc0f0ff14 +8798714639506002\n";
    let heartbeat = (b"\xfffe28b8a40de5c81dc0f0ff14", "32378 vm 8798714631305472\n");
    node.run(("HSET", SLOT_QUEUES, "lock:account:1", row, heartbeat));
    let [waiter] = &locker.waiters("account:1").await.unwrap()[..] else { panic!() };
    assert_eq!((waiter.pid(), waiter.host()), (Some(32378), Some("vm")));
    assert_fails(locker.try_lock(["account:1"]).await, Busy, "promised to an earlier waiter");
}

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

/// As written by a server whose clock is years from this one's. The first share has expired.
const SHARES: &str = "batchlock/2 permit 1500000600000
00112233445566778899aabb-7 1499999000123 70 web-0 shop::dead 1499999999999
00112233445566778899aabb-9 1500000000123 71 web-1 two\\nlines and a \\\\n 1500000600000
ffeeddccbbaa998877665544-2 1500000000456 72 web-2  1500000300000
";

#[tokio::test]
async fn shares_of_format_2_are_read_and_shared_with_nobody() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for (name, mode) in [("permit", Mode::Permit), ("shared", Mode::Shared)] {
        server.run(("SET", "lock:a", SHARES.replace("permit", name), "PX", 600_000));
        let [one, two] = &locker.holders(["a"]).await.unwrap()[..] else { panic!() };
        assert_eq!(
            [one, two].map(|it| (it.mode(), it.host(), it.pid(), it.label())),
            [
                (mode, Some("web-1"), Some(71), Some("two\nlines and a \\n")),
                (mode, Some("web-2"), Some(72), None)
            ]
        );
        let acquired = SystemTime::UNIX_EPOCH + Duration::from_millis(1_500_000_000_456);
        assert_eq!(two.acquired_at(), Some(acquired));
        assert!((250 * SECOND..=300 * SECOND).contains(&two.ttl().unwrap()));

        assert_fails(locker.try_lock(["a"]).await, Busy, "pid 72 on web-2");
        assert_eq!(available(&locker, "a").await, [false; 4]);
        assert_eq!(locker.force_release(["a"]).await.unwrap(), 1);
        assert!(server.keys().is_empty());
    }
}

#[tokio::test]
async fn a_share_of_format_2_that_comes_during_a_force_release_stays() {
    let (server, relay, locker) = relayed().await;
    server.run(("SET", "lock:a", SHARES, "PX", 600_000));
    let newcomer = "aaaaaaaaaaaaaaaaaaaaaaaa-1 1500000000789 73 web-3 new 1500000400000\n";
    locker.ping().await.unwrap();
    let before = server.script_calls();
    relay.hold_replies();
    let join = async {
        eventually("the holders have been read", || server.script_calls() > before).await;
        server.run(("APPEND", "lock:a", newcomer));
        relay.mend();
    };
    assert_eq!(tokio::join!(locker.force_release(["a"]), join).0.unwrap(), 1);
    let left: String = server.get(("GET", "lock:a"));
    assert_eq!(left, format!("batchlock/2 permit 1500000400000\n{newcomer}"));
    assert!((300_000..=400_001).contains(&server.get::<u64>(("PTTL", "lock:a"))));
}

/// The addresses of two owners, worked out with another implementation of SHA-1.
const ADDRESS_7: i64 = 1_000_000_205_181_958;
const ADDRESS_9: i64 = 1_000_000_210_771_973;
/// Each key's members with their scores, as format 3 has them. Their clock is years from this one's.
const FORMAT_3: [(&str, &[(i64, &str)]); 3] = [
    (
        "shared",
        &[
            (-ADDRESS_9, "00112233445566778899aabb-9 1 1500000000123 71 web-1 two\nlines"),
            (-1, "batchlock/3 shared"),
            (1_500_000_600_000, "00112233445566778899aabb-9"),
        ],
    ),
    (
        "permit",
        &[
            (-ADDRESS_7, "00112233445566778899aabb-7 5 1499999000123 70 web-0 shop::dead"),
            (-ADDRESS_9, "00112233445566778899aabb-9 2 1500000000123 71 web-1 two\nlines"),
            (-7, "batchlock/3 permit"),
            (1_499_999_999_999, "00112233445566778899aabb-7"),
            (1_500_000_600_000, "00112233445566778899aabb-9"),
        ],
    ),
    (
        "rate",
        &[
            (-9, "batchlock/3 rate"),
            (1_500_000_300_000, "+1500000300000 7"),
            (1_500_000_600_000, "00112233445566778899aabb-9 2 599877 71 web-1 two\nlines"),
        ],
    ),
];

#[tokio::test]
async fn shares_of_format_3_are_listed_respected_and_freed() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    for (key, members) in FORMAT_3 {
        server.run(("ZADD", format!("lock:{key}"), members));
        server.run(("PEXPIRE", format!("lock:{key}"), 600_000));
    }
    let holders = locker.list("", 9).await.unwrap();
    let seen = Vec::from_iter(holders.iter().map(|it| (it.mode(), it.weight(), it.pid())));
    let expected = [
        (Mode::Permit, 2, Some(71)),
        (Mode::Rate, 7, None),
        (Mode::Rate, 2, Some(71)),
        (Mode::Shared, 1, Some(71)),
    ];
    assert_eq!(seen, expected);
    let acquired = SystemTime::UNIX_EPOCH + Duration::from_millis(1_500_000_000_123);
    for holder in holders.iter().filter(|it| it.pid().is_some()) {
        assert_eq!((holder.label(), holder.acquired_at()), (Some("two\nlines"), Some(acquired)));
    }
    assert_eq!(available(&locker, "shared").await, [false, true, false, false]);
    assert_eq!(available(&locker, "permit").await, [false, false, false, true]);
    let spend = |weight| {
        locker.lock_permits(Permit::new("rate", 10).per(SECOND).weight(weight)).wait(NO_WAIT)
    };
    let pause = spend(2).await.unwrap_err().retry_after().unwrap();
    assert!((250 * SECOND..=300 * SECOND).contains(&pause) && spend(1).await.is_ok());
    assert_eq!(locker.force_release(["permit", "rate", "shared"]).await.unwrap(), 3);
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn shares_are_written_in_format_3() {
    let server = Server::start();
    let (locker, permit) = (connect(server.url()).await, |key| Permit::new(key, 9).weight(4));
    let request =
        locker.lock_shared(["a"]).permits(permit("b")).permits(permit("c").per(600 * SECOND));
    let _guard = request.label("x\n\\").await.unwrap();
    for (key, mode, weight) in
        [("lock:a", "shared", 1), ("lock:b", "permit", 4), ("lock:c", "rate", 4)]
    {
        let members: Vec<(String, f64)> = server.get(("ZRANGE", key, 0, -1, "WITHSCORES"));
        let [texts @ .., header, (last, expiry)] = &members[..] else { panic!("{members:?}") };
        let text = texts.first().map_or(last, |(text, _)| text);
        let [owner, stored_weight, time, pid, _host, "x\n\\"] =
            text.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{text}")
        };
        assert_eq!(*header, (format!("batchlock/3 {mode}"), -f64::from(weight)));
        assert_eq!(
            (owner.find('-'), stored_weight.parse(), pid.parse()),
            (Some(24), Ok(weight), Ok(std::process::id()))
        );
        assert!(if mode == "rate" { time == "600000" } else { time.len() == 13 && last == owner });
        assert!(*expiry > 1e12 && server.get::<i64>(("PTTL", key)) > 500_000);
    }
}

#[tokio::test]
async fn a_sorted_set_of_another_program_is_foreign_and_is_left_alone() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run(("ZADD", "lock:a", 1, "theirs", 2, "too"));
    server.run(("PEXPIRE", "lock:a", 600_000));
    assert_eq!(available(&locker, "a").await, [false; 4]);
    let rate = locker.lock_permits(Permit::new("a", 9).per(SECOND)).wait(NO_WAIT);
    assert_fails(rate.await, Busy, "not a string");
    assert_eq!(server.get::<u8>(("ZCARD", "lock:a")), 2);
}

#[tokio::test]
async fn the_fence_counter_wins_over_a_clock_that_is_behind() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    server.run(("SET", COUNTER, "9007199254740001"));
    for expected in [9_007_199_254_740_002, 9_007_199_254_740_003] {
        assert_eq!(locker.lock(["a"]).await.unwrap().fence("a"), Some(expected));
        assert_eq!((server.get(("GET", COUNTER)), server.get(("PTTL", COUNTER))), (expected, -1));
    }
}

#[tokio::test]
async fn rows_and_heartbeats_are_read_and_written() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let theirs = "1700000000000000 00112233445566778899aabb +9000000000000000\n";
    server.run(("HSET", QUEUES, "lock:a", theirs));
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    eventually("it is behind them", || rows(&server, "a") == 2).await;
    let queue = queue(&server, "a");
    let [priority, id, expiry] =
        queue.strip_prefix(theirs).unwrap().split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("{queue}")
    };
    let expiry: u64 =
        expiry.strip_prefix('+').unwrap().strip_suffix('\n').unwrap().parse().unwrap();
    assert_eq!((priority.len(), id.len()), (16, 24));
    assert!(expiry >= priority.parse::<u64>().unwrap() + 9_400_000);

    let (field, mut heartbeat) = ([b"\xff", id.as_bytes()].concat(), None::<String>);
    eventually("it sends a heartbeat", || {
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

/// A database's rows are named by these hashes, so every later release must write the same. They
/// were worked out with another implementation of SHA-1.
#[tokio::test]
async fn a_fence_token_has_the_documented_form() {
    let server = Server::start();
    server.run(("SET", COUNTER, 9_000_000_000_000_000_u64));
    let guard = connect(server.url()).await.lock(["account:7"]).shared(["é"]).permit("p", 1).await;
    let entries = [
        "0afb590e8465d513e26d14f64047100bx9000000000000001",
        "c933f7a7debdbde59459a986e30ddb06s9000000000000001",
    ];
    assert_eq!(guard.unwrap().fence_token(), format!("batchlock1:{}:end", entries.join(":")));
}
