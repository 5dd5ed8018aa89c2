//! `Locker::waiters`.

use batchlock::ErrorKind::InvalidInput;
use batchlock::{Locker, MemoryStore, Waiter};
use testkit::{Cluster, Server, as_user, soon};
use tokio::time::sleep;

use crate::support::*;

async fn waiters_once(locker: &Locker, key: &str, hold: impl Fn(&[Waiter]) -> bool) -> Vec<Waiter> {
    soon(async {
        loop {
            match locker.waiters(key).await.unwrap() {
                waiters if hold(&waiters) => return waiters,
                _ => sleep(10 * MS).await,
            }
        }
    })
    .await
}

#[tokio::test]
async fn each_process_shows_once_with_who_it_is_until_it_leaves() {
    let (server, cluster) = (Server::start(), Cluster::start());
    cluster.nodes.iter().chain([&server]).for_each(|node| node.add_user(false));
    for url in [server.url(), cluster.url()] {
        let [holder, other, watcher] = lockers(as_user(&url)).await;
        let _guard = holder.lock(["a"]).await.unwrap();
        assert!(watcher.waiters("a").await.unwrap().is_empty());
        let mut tasks = Vec::new();
        for locker in [&other, &holder, &other] {
            tasks.push(enqueue(locker, locker.lock(["a"])).await);
        }
        let host = holder.holders(["a"]).await.unwrap()[0].host().map(String::from);
        let is_us =
            |it: &Waiter| (it.pid(), it.host()) == (Some(std::process::id()), host.as_deref());
        for locker in [&watcher, &holder, &other] {
            waiters_once(locker, "a", |all| all.len() == 2 && all.iter().all(is_us)).await;
        }
        tasks.iter().for_each(|task| task.abort());
        waiters_once(&watcher, "a", <[_]>::is_empty).await;
        assert_eq!(kind(watcher.waiters("").await), InvalidInput);
    }
}

#[tokio::test(start_paused = true)]
async fn they_come_in_order_with_how_long_each_has_waited() {
    let store = MemoryStore::new();
    let [holder, first, last] = [(); 3].map(|()| paused_on(&store));
    let _guard = holder.lock(["a"]).await.unwrap();
    for locker in [&first, &holder, &first, &last] {
        drop(enqueue(locker, locker.lock(["a"]).wait(FOR_EVER)).await);
        sleep(10 * SECOND).await;
    }
    for locker in [&holder, &first, &paused_on(&store)] {
        let waited = locker.waiters("a").await.unwrap().into_iter().map(|it| it.waited().as_secs());
        assert_eq!(Vec::from_iter(waited), [40, 30, 10]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_its_own_locker_shows_there_at_once_and_elsewhere_after_a_second() {
    let store = MemoryStore::new();
    let [locker, watcher] = [(); 2].map(|()| paused_on(&store));
    let count = async || {
        [locker.waiters("a").await, watcher.waiters("a").await].map(|it| it.unwrap().len())
    };
    let _guard = locker.lock(["a"]).await.unwrap();
    let _waiter = enqueue(&locker, locker.lock(["a"])).await;
    assert_eq!(count().await, [1, 0]);
    sleep(SECOND).await;
    assert_eq!(count().await, [1, 1]);
}

#[tokio::test]
async fn a_waiter_with_no_heartbeat_yet_has_no_name_and_a_dead_one_is_left_out() {
    let server = Server::start();
    let now = server.get::<(i64, i64)>("TIME").0 * 1_000_000;
    let (start, alive) = (now - 60_000_000, now + 600_000_000);
    let rows = format!("{} nested +{alive}\n{start} dead +{}\n", start - (1 << 53), now - 1);
    server.run(("HSET", QUEUES, "lock:a", rows));
    let [waiter] = &connect(server.url()).await.waiters("a").await.unwrap()[..] else { panic!() };
    assert_eq!((waiter.host(), waiter.pid()), (None, None));
    assert!((60..120).contains(&waiter.waited().as_secs()), "{waiter:?}");
}
