//! More keys at once than a server should be given.

use batchlock::Locker;
use futures_util::future::join_all;
use testkit::{Cluster, Server, eventually, soon};

use crate::support::*;

#[tokio::test]
async fn a_burst_goes_out_a_window_at_a_time_and_outlasts_the_response_timeout() {
    const BATCH: usize = 3000;
    let server = Server::start();
    let relay = testkit::Relay::to(&server);
    let builder = builder().response_timeout(4 * SECOND);
    let locker = builder.connect(relay.url()).await.unwrap();
    let bystander = locker.lock(["bystander"]).lease(2 * SHORT_LEASE).await.unwrap();
    relay.delay(150 * MS);
    let body = async |_| server.get::<usize>("DBSIZE");
    let batch = |index| locker.lock(index * BATCH..(index + 1) * BATCH).run(body);
    let keys_seen = soon(join_all((0..40).map(batch))).await.into_iter().map(Result::unwrap);
    let most = keys_seen.max().unwrap();
    assert!(most <= 10 * BATCH, "{most} keys were taken at once");
    bystander.release().await.unwrap();
}

#[tokio::test]
async fn renewals_have_a_connection_of_their_own() {
    let server = Server::start();
    let _guard = connect(server.url()).await.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    let callers = || server.clients().iter().filter(|it| it.contains("cmd=evalsha")).count();
    eventually("two connections run scripts", || callers() == 2).await;
}

#[tokio::test]
async fn renewals_share_the_first_connection_if_the_server_has_no_second() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    let mut admin = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    eventually("only those two are connected", || server.clients().len() == 2).await;
    redis::cmd("CONFIG").arg(("SET", "maxclients", 2)).exec(&mut admin).unwrap();
    let guard = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    eventually("it has been turned away for longer than a lease", || {
        let stats: redis::InfoDict = redis::cmd("INFO").query(&mut admin).unwrap();
        stats.get::<u32>("rejected_connections") >= Some(5)
    })
    .await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn requests_that_give_up_in_a_backlog_send_nothing() {
    let (server, relay, locker) = relayed().await;
    relay.hold_replies();
    let first = tokio::spawn(locker.lock(numbered(5000)).run(async |_| ()));
    eventually("the window is full", || server.get::<usize>("DBSIZE") > 5000).await;
    let (sets, mut rest) = (server.calls("set"), Vec::new());
    for key in 0..100 {
        rest.push(enqueue(&locker, locker.lock([key])).await);
    }
    rest.iter().for_each(|task| task.abort());
    join_all(rest).await;
    // A ping takes a turn, so the engine reads the earlier inputs before the server answers again.
    let ping = locker.ping();
    let (pinged, ()) = tokio::join!(biased; ping, async { relay.mend() });
    pinged.and(first.await.unwrap()).unwrap();
    locker.close().await;
    assert_eq!(server.calls("set"), sets);
}

#[tokio::test]
async fn a_refused_batch_asks_only_the_slot_that_refused_it() {
    let cluster = Cluster::start();
    let calls = |name| cluster.nodes.iter().map(|node| node.calls(name)).sum::<u64>();
    let blocker = &cluster.nodes[cluster.owner("lock:key:7")];
    blocker.run(("SET", "lock:key:7", "foreign"));
    let locker = connect(cluster.url()).await;
    let waiter = enqueue(&locker, locker.lock(numbered(300))).await;
    eventually("it has polled", || calls("pttl") >= 10).await;
    assert!(calls("evalsha") < 3 * 300, "{} calls", calls("evalsha"));
    blocker.run(("DEL", "lock:key:7"));
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();
}

#[tokio::test]
async fn two_lockers_take_turns_on_thousands_of_slots() {
    const KEYS: usize = 2000;
    const TURNS: usize = 2;
    let cluster = Cluster::start();
    let lockers = [connect(cluster.url()).await, connect(cluster.url()).await];
    // On a busy machine, an unoptimised build takes up to a second to write out one such batch.
    let bystander = lockers[0].lock(["bystander"]).lease(4 * SHORT_LEASE).await.unwrap();
    let turns = async |locker: &Locker| {
        for _ in 0..TURNS {
            locker.lock(numbered(KEYS)).run(async |_| ()).await.unwrap();
        }
    };
    soon(join_all(lockers.iter().map(turns))).await;
    bystander.release().await.unwrap();
    let calls: u64 = cluster.nodes.iter().map(Server::script_calls).sum();
    // Taking and releasing the batch needs two calls for each slot. A lost race costs about three
    // more, and joining every queue two more.
    assert!(calls as usize <= 8 * KEYS * TURNS * lockers.len(), "{calls} calls");
}
