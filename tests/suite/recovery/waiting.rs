//! What requests and lockers do during a grace, and how it is set.

use batchlock::MemoryStore;
use tokio::time::Instant;

use super::*;

#[tokio::test]
async fn a_new_local_server_gives_its_first_lock_after_half_a_second() {
    let server = Server::start();
    drop(Locker::connect(server.url()).await.unwrap().try_lock(["a"]).await.unwrap());
    drop(Locker::connect(server.url()).await.unwrap().try_lock(["b"]).await.unwrap());
    let marker: String = server.get(("GET", MARKER));
    let [began, ends] =
        [5, 6].map(|field| marker.split(' ').nth(field).unwrap().parse::<u64>().unwrap());
    let uptime = server.info::<u64>("uptime_in_seconds").unwrap();
    assert!(ends - began <= 500_000 + uptime.saturating_sub(1) * 1_000_000, "{marker}");
}

#[tokio::test]
async fn every_kind_of_request_is_unavailable_in_a_grace_and_none_is_busy() {
    let mut server = Server::start();
    let locker = impatient(server.url()).await;
    server.restart();
    let _first = enqueue(&locker, locker.lock(["a"])).await;
    let requests = [
        locker.lock(["a"]),
        locker.lock(["a", "b"]),
        locker.lock_shared(["c"]),
        locker.lock_permit("d", 2),
        locker.lock_any(["e", "f"], 1),
    ];
    let tries = requests.map(|request| request.wait(NO_WAIT).into_future());
    for result in futures_util::future::join_all(tries).await {
        let error = result.unwrap_err();
        let is_clear =
            ["restarted", "resume in", "Builder::grace"].map(|it| error.to_string().contains(it));
        assert!(error.kind() == Unavailable && is_clear == [true; 3], "{error:?}");
    }
    assert!(locker.try_set("mark", "value", 600 * SECOND).await.unwrap());
}

#[tokio::test]
async fn requests_keep_their_order_through_a_grace() {
    let mut server = Server::start();
    let mut all = Vec::new();
    for _ in 0..4 {
        all.push(briefly(server.url()).await);
    }
    server.restart();
    let mut waiters = Vec::new();
    for (position, locker) in all.iter().enumerate() {
        waiters.push(enqueue(locker, locker.lock(["a"])).await);
        eventually("it is in the queue", || rows(&server, "a") > position).await;
    }
    let picker = tokio::spawn(all[0].lock_any(["a", "b"], 2).into_future());
    for position in 0..waiters.len() {
        let (granted, first, _) = futures_util::future::select_all(&mut waiters[position..]).await;
        assert_eq!(first, 0, "waiter {position} was passed");
        drop(granted.unwrap().unwrap());
    }
    assert!(soon(picker).await.unwrap().unwrap().keys().any(|key| key == "b"));
}

#[tokio::test]
async fn a_locker_can_extend_a_grace_and_none_can_shorten_it() {
    let mut server = Server::start();
    let short = impatient(server.url() + "?grace=2s").await;
    let _long = connect(server.url() + "?grace=1h").await;
    server.restart();
    let left = async || short.diagnose().await.unwrap().grace_left().unwrap_or_default();
    soon(async { while left().await < 3000 * SECOND {} }).await;
    let newcomer = builder().grace(MS).response_timeout(SECOND).connect_lazy(server.url()).unwrap();
    assert_eq!(kind(newcomer.try_lock(["a"]).await), Unavailable);
    assert_eq!(kind(short.lock(["a"]).wait(3 * SECOND).await), Unavailable);
    assert!(left().await > 3000 * SECOND);
    let ignorer =
        builder().grace(Duration::ZERO).connect(server.url() + "?grace=1h").await.unwrap();
    drop(ignorer.try_lock(["a"]).await.unwrap());
}

#[tokio::test]
async fn connect_waits_out_a_grace_so_that_a_first_try_is_granted() {
    let mut server = Server::start();
    let knew_it = briefly(server.url()).await;
    server.restart();
    soon(async { while knew_it.diagnose().await.unwrap().grace_left().is_none() {} }).await;
    let locker = brief().response_timeout(SECOND).connect(server.url()).await.unwrap();
    drop(locker.try_lock(["a"]).await.unwrap());
}

#[tokio::test]
async fn looking_at_locks_writes_no_marker() {
    let server = Server::start();
    let locker = builder().connect_lazy(server.url()).unwrap();
    locker.ping().await.and(locker.diagnose().await).unwrap();
    assert!(locker.list("", 9).await.unwrap().is_empty() && server.raw_keys().is_empty());
}

#[tokio::test]
async fn a_marker_that_is_damaged_or_from_the_future_costs_one_grace_at_most() {
    let server = Server::start();
    drop(connect(server.url()).await);
    let marker: String = server.get(("GET", MARKER));
    let mut fields = Vec::from_iter(marker.split(' ').map(String::from));
    for field in &mut fields[5..=6] {
        *field = (field.parse::<u64>().unwrap() + 3_600_000_000).to_string();
    }
    for value in ["nonsense".into(), fields.join(" "), format!("{marker} more fields")] {
        server.run(("SET", MARKER, value));
        soon(connect(server.url() + "?grace=1s"))
            .await
            .try_lock(["a"])
            .await
            .unwrap()
            .release()
            .await
            .unwrap();
    }
}

#[test]
fn a_bad_setting_in_the_url_is_named() {
    for (query, text) in
        [("grace=10", "?grace=10s"), ("grace=", "?grace=10s"), ("eviction=yes", "allow")]
    {
        assert_fails(builder().connect_lazy(format!("redis://host?{query}")), InvalidInput, text);
    }
    builder().grace(Duration::MAX).connect_lazy("redis://host?grace=0&eviction=ALLOW").unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_memory_store_that_restarts_keeps_its_holds_and_pauses_for_the_grace() {
    let store = MemoryStore::new();
    let (holder, rival) = (paused_on(&store), paused_on(&store));
    let mut guards = Vec::new();
    for (key, mode) in ["a", "b", "c"].into_iter().zip(MODES) {
        guards.push(in_mode(&holder, key, mode).await.unwrap());
    }
    let ticket = holder.lock(["t"]).await.unwrap().detach(600 * SECOND).await.unwrap();
    let restarted = Instant::now();
    store.restart();
    store.restart();
    assert_eq!(kind(rival.lock(["t"]).resume(ticket).await), Lost);
    let next = rival.lock(["d"]).await.unwrap();
    assert!((10 * SECOND..11 * SECOND).contains(&restarted.elapsed()), "{:?}", restarted.elapsed());
    assert!(next.fence("d") > guards[2].fence("c"));
    for (key, guard) in ["a", "b", "c"].into_iter().zip(guards) {
        assert_eq!(kind(in_mode(&rival, key, Mode::Exclusive).wait(NO_WAIT).await), Busy);
        guard.release().await.unwrap();
    }
    store.clear();
    soon(next.lost()).await;
    drop(next);
    rival.try_lock(["d"]).await.unwrap().release().await.unwrap();
    store.restart();
    tokio::time::sleep(10 * SECOND).await;
    drop(rival.try_lock(["d"]).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn clearing_a_memory_store_loses_a_hold_that_is_still_to_be_restored() {
    let store = MemoryStore::new();
    let guard = paused_on(&store).lock(["a"]).await.unwrap();
    store.restart();
    store.clear();
    soon(guard.lost()).await;
}
