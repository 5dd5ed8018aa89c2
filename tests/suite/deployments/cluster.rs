use batchlock::ErrorKind::{Busy, Rejected, Unavailable};
use futures_util::future::join_all;
use testkit::{Cluster, Relay, Server, eventually, soon, wait_until};

use crate::support::*;

#[tokio::test]
async fn a_batch_across_slots_is_all_or_nothing() {
    let cluster = Cluster::start();
    let (locker, other) = (connect(cluster.url()).await, connect(cluster.nodes[1].url()).await);
    let blocker = other.lock(["key:13"]).await.unwrap();
    assert_fails(locker.try_lock(numbered(50)).await, Busy, "key:13");
    assert_eq!(cluster.keys(), ["lock:key:13"]);

    let waiter = enqueue(&locker, locker.lock(numbered(50))).await;
    blocker.release().await.unwrap();
    let guard = soon(waiter).await.unwrap().unwrap();
    assert!(cluster.nodes.iter().all(|node| !node.keys().is_empty()) && cluster.keys().len() == 50);
    guard.release().await.unwrap();
    assert!(cluster.keys().is_empty());
}

#[tokio::test]
async fn hash_tags_keep_a_batch_in_one_call() {
    let cluster = Cluster::start();
    let calls = || cluster.nodes.iter().map(Server::script_calls).sum::<u64>();
    for (prefix, keys) in
        [("lock:", ["{t}a", "{t}b"]), ("{app}:", ["a", "b"]), ("open{", ["t}a", "t}b"])]
    {
        let locker = builder().prefix(prefix).connect(cluster.url()).await.unwrap();
        locker.lock(keys).run(async |_| ()).await.unwrap();
        let before = calls();
        locker.lock(keys).run(async |_| ()).await.unwrap();
        assert_eq!(calls() - before, 2);
    }
}

#[tokio::test]
async fn a_server_that_looks_single_but_minds_slots_works() {
    let server = Server::with("cluster-enabled yes");
    server.serve_every_slot();
    server.run(("ACL", "SETUSER", "default", "-cluster", "-info"));
    let locker = builder().connect_lazy(server.url()).unwrap();
    let guard = locker.lock(numbered(20)).await.unwrap();
    assert_eq!(held_keys(&locker).await.len(), 20);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_hold_survives_the_migration_of_its_slot() {
    let cluster = Cluster::start();
    let locker = connect(cluster.url()).await;
    let guard = locker.lock(["{t}a", "{t}b", "elsewhere"]).lease(2 * SHORT_LEASE).await.unwrap();
    let mut to_release = vec![locker.lock(["{t}c", "{t}d"]).await.unwrap()];
    let fence = to_release[0].fence("{t}c");
    let renewals = || cluster.nodes.iter().map(|node| node.calls("pexpire")).sum::<u64>();
    let mut steps = 0;
    cluster.migrate("{t}", || {
        steps += 1;
        to_release.retain(|_| steps < 3);
        let before = renewals();
        wait_until("all three keys are renewed", || renewals() >= before + 3);
    });
    assert!(locker.try_lock(["{t}c", "{t}d"]).await.unwrap().fence("{t}c") > fence);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn so_do_shared_keys_and_permits() {
    let cluster = Cluster::start();
    let locker = connect(cluster.url()).await;
    let batch = || locker.lock_shared(["{t}a"]).permit("{t}b", 2).lease(2 * SHORT_LEASE);
    let (guard, mut to_release) = (batch().await.unwrap(), vec![batch().await.unwrap()]);
    let renewals = || cluster.nodes.iter().map(|node| node.calls("pexpire")).sum::<u64>();
    cluster.migrate("{t}", || {
        to_release.clear();
        let before = renewals();
        wait_until("both keys are renewed", || renewals() >= before + 3);
    });
    batch().wait(NO_WAIT).await.unwrap().release().await.unwrap();
    guard.release().await.unwrap();
    assert!(cluster.keys().is_empty());
}

/// A wake-up that had to cross from one node to another could come 40 ms late.
#[tokio::test]
async fn a_waiter_listens_to_every_primary_even_a_new_one() {
    let mut cluster = Cluster::start();
    // The holder must not wait for the new primary, or it would listen too.
    let (holder, locker) =
        (connect(cluster.url() + "?grace=0s").await, connect(cluster.url()).await);
    let hears_all = |cluster: &Cluster| cluster.nodes.iter().all(|node| subscribers(node) == 1);
    let _blocker = holder.lock(["{other}"]).await.unwrap();
    let _waiter = enqueue(&locker, locker.lock(["{other}"])).await;
    eventually("it listens to all three", || hears_all(&cluster)).await;

    cluster.grow();
    cluster.migrate("{t}", || ());
    let guard = holder.lock(["{t}"]).await.unwrap();
    let waiter = enqueue(&locker, locker.lock(["{t}"])).await;
    locker.holders(["{t}"]).await.unwrap();
    drop(guard);
    drop(soon(waiter).await.unwrap().unwrap());
    eventually("it listens to all four", || hears_all(&cluster)).await;
}

#[tokio::test]
async fn replicated_holds_survive_a_primarys_death() {
    let mut cluster = Cluster::with_replicas();
    let primary = cluster.owner("lock:key:0");
    // The URL names only the node that is about to die.
    let locker = builder().min_replicas(1).connect(cluster.nodes[primary].url()).await.unwrap();
    let guard = locker.lock(numbered(20)).await.unwrap();
    cluster.nodes[primary].process.kill();
    soon(guard.release()).await.unwrap();
    assert!(cluster.keys().is_empty());
}

#[tokio::test]
async fn a_seed_that_is_no_part_of_the_cluster_is_not_believed() {
    let cluster = Cluster::start();
    let slow_node = Relay::to(&cluster.nodes[0]);
    slow_node.delay(100 * MS);
    for config in ["cluster-enabled yes", ""] {
        let stranger = Server::with(config);
        let (first, second) = (stranger.port(), slow_node.port());
        let locker = connect(format!("redis+cluster://127.0.0.1:{first},127.0.0.1:{second}")).await;
        // Each broken connection makes the locker read the map again.
        for node in cluster.nodes.iter().cycle().take(10) {
            let guard = locker.lock(numbered(20)).await.unwrap();
            assert_eq!(cluster.keys().len(), 20);
            node.run(("CLIENT", "KILL", "TYPE", "normal"));
            guard.release().await.unwrap();
        }
        assert_eq!(stranger.info::<String>("cmdstat_eval"), None);
    }
    let alone = Server::with("cluster-enabled yes");
    let result = builder().response_timeout(2 * SECOND).connect(alone.url()).await;
    assert_fails(result, Unavailable, "has not joined a cluster");
}

#[tokio::test]
async fn of_ten_lockers_that_try_the_same_free_keys_one_wins() {
    let cluster = Cluster::start();
    let lockers = join_all((0..10).map(|_| connect(cluster.url()))).await;
    for round in 0..200 {
        let keys = (0..8).map(|key| format!("{round}:{key}"));
        let tries = lockers.iter().map(|locker| locker.try_lock(keys.clone()).into_future());
        let winners = join_all(tries).await.iter().filter(|result| result.is_ok()).count();
        assert_eq!(winners, 1, "in round {round}");
    }
}

#[tokio::test]
async fn a_node_that_announces_no_host_is_named_with_its_setting() {
    let server = Server::start();
    let relay = Relay::to(&server);
    relay.answer("SLOTS", "*1\r\n*3\r\n:0\r\n:16383\r\n*2\r\n$1\r\n?\r\n:7000");
    assert_fails(builder().connect(relay.url()).await, Rejected, "cluster-announce-hostname");

    relay.mend();
    let locker = connect(relay.url()).await;
    relay.answer("lock:a", "-MOVED 1 ?:7000");
    assert_fails(locker.lock(["a"]).await, Rejected, "cluster-announce-hostname");
}

#[tokio::test]
async fn ten_thousand_shared_keys_stay_held_through_their_renewals() {
    let cluster = Cluster::start();
    let locker = connect(cluster.url()).await;
    let guard = locker.lock_shared(numbered(10_000)).lease(15 * SECOND).await.unwrap();
    let renewals = || cluster.nodes.iter().map(|node| node.calls("pexpire")).sum::<u64>();
    let mut pause = tokio::time::interval(200 * MS);
    while renewals() < 40_000 && !guard.is_lost() {
        pause.tick().await;
    }
    guard.release().await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn waiters_keep_their_order_though_the_primaries_clocks_differ() {
    let cluster = Cluster::with_a_clock_ahead(100);
    let [ahead, behind] = [0, 1].map(|node| cluster.nodes[node].get::<(u64, u64)>("TIME").0);
    assert!(ahead > behind + 50);
    for contested in [cluster.key_on(0, "contested"), cluster.key_on(1, "contested")] {
        let started = std::time::Instant::now();
        let [holder, waiting @ ..] = &lockers::<5>(cluster.url()).await;
        // A locker knows a clock only to within the round trip in which it has read it.
        let most_error = started.elapsed();
        let (mut guard, mut waiters) = (holder.lock([&contested]).await.unwrap(), Vec::new());
        for (position, locker) in waiting.iter().enumerate() {
            // Each locker last hears the time from a different primary than the previous locker
            // did.
            locker.lock([cluster.key_on(position % 2, "other")]).run(async |_| ()).await.unwrap();
            waiters.push(enqueue(locker, locker.lock([&contested])).await);
            while holder.waiters(&contested).await.unwrap().len() <= position {}
            tokio::time::sleep(2 * most_error).await;
        }
        let seen = holder.waiters(&contested).await.unwrap();
        assert!(seen.iter().all(|it| it.waited() < 50 * SECOND), "{seen:?}");
        for position in 0..waiting.len() {
            drop(guard);
            let (granted, first, _) =
                futures_util::future::select_all(&mut waiters[position..]).await;
            assert_eq!(first, 0, "waiter {position} was passed");
            guard = granted.unwrap().unwrap();
        }
    }
}

#[tokio::test]
async fn a_wait_for_ever_on_a_primary_that_is_down_leaves_its_other_keys_free() {
    let cluster = Cluster::start();
    let locker = builder().response_timeout(SECOND).connect(cluster.url()).await.unwrap();
    let (other, up, down) =
        (connect(cluster.url()).await, cluster.key_on(0, "a"), cluster.key_on(1, "b"));
    let another = [cluster.key_on(1, "another")];
    cluster.nodes[1].process.freeze();
    let waiter = enqueue(&locker, locker.lock([&up, &down]).wait(FOR_EVER)).await;
    for _ in 0..3 {
        assert_eq!(kind(locker.try_lock(&another).await), Unavailable);
    }
    for _ in 0..2 {
        other.try_lock([&up]).await.unwrap().release().await.unwrap();
        assert_eq!(kind(locker.try_lock(&another).await), Unavailable);
    }
    cluster.nodes[1].process.thaw();
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}
