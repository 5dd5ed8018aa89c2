//! A server that evicts keys when it is full.

use super::*;

const EVICTING: &str = "maxmemory 1gb\nmaxmemory-policy volatile-lru";

#[tokio::test]
async fn an_eviction_gives_no_second_holder() {
    for policy in ["volatile-lru", "allkeys-lru"] {
        let server = Server::with(&format!("maxmemory 1gb\nmaxmemory-policy {policy}"));
        let holder = Locker::connect(server.url()).await.unwrap();
        let rival = Locker::connect(server.url()).await.unwrap();
        let guard = holder.lock(["a"]).await.unwrap();
        drop(rival.lock(["b"]).await.unwrap());
        server.evict();
        assert!(server.keys().is_empty());
        take_after(&guard, &rival, "a").await;
    }
}

#[tokio::test]
async fn a_server_with_room_grants_at_once_and_one_that_evicts_says_what_to_do() {
    let server = Server::with(EVICTING);
    let locker = impatient(server.url()).await;
    let _guard = locker.try_lock(["a"]).await.unwrap();
    server.evict();
    let error = locker.try_lock(["b"]).await.unwrap_err();
    for text in ["evicted keys", "noeviction", "allow_eviction", "resume in"] {
        assert_fails::<()>(Err(error.clone()), Unavailable, text);
    }
    assert!(server.keys().is_empty(), "the grant that found the eviction was left");
    assert!(locker.diagnose().await.unwrap().grace_left().is_some());
}

#[tokio::test]
async fn a_locker_that_allows_eviction_goes_on() {
    let server = Server::with(EVICTING);
    let careful = impatient(server.url()).await;
    let _guard = careful.lock(["a"]).await.unwrap();
    server.evict();
    assert_eq!(kind(careful.try_lock(["b"]).await), Unavailable);
    let by_builder = builder().allow_eviction().response_timeout(SECOND).connect_lazy(server.url());
    for locker in [by_builder.unwrap(), impatient(server.url() + "?eviction=allow").await] {
        locker.try_lock(["a"]).await.unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn a_new_locker_on_a_server_that_has_evicted_waits_once() {
    let server = Server::with(EVICTING);
    server.run(("SET", "cached", 1, "EX", 600));
    server.evict();
    let lazy = brief().response_timeout(SECOND).connect_lazy(server.url()).unwrap();
    assert_fails(lazy.try_lock(["a"]).await, Unavailable, "evicted");
    let locker = brief().response_timeout(SECOND).connect(server.url()).await.unwrap();
    drop(locker.try_lock(["a"]).await.unwrap());
    drop(lazy.try_lock(["b"]).await.unwrap());
}

#[tokio::test]
async fn a_change_of_policy_is_noticed_and_other_servers_are_not_asked_with_each_grant() {
    let server = Server::start();
    let locker = impatient(server.url()).await;
    // The test's own question is one, and a locker asks at most once a second.
    let asks_each_time = async || {
        let before = server.calls("info");
        for _ in 0..50 {
            locker.lock(["a"]).run(async |_| ()).await.unwrap();
        }
        server.calls("info") - before > 50
    };
    assert!(!asks_each_time().await);
    server.run(("CONFIG", "SET", "maxmemory-policy", "volatile-lru"));
    soon(async { while !asks_each_time().await {} }).await;
    let _guard = locker.lock(["a"]).await.unwrap();
    server.evict();
    assert_fails(locker.try_lock(["b"]).await, Unavailable, "evicted");
}

#[tokio::test]
async fn a_change_of_policy_that_a_renewal_has_seen_applies_to_the_next_grant() {
    let server = Server::start();
    let locker = impatient(server.url()).await;
    let _guard = locker.lock(["a"]).await.unwrap();
    let deleted = locker.lock(["b"]).lease(2 * SECOND).await.unwrap();
    server.run(("CONFIG", "SET", "maxmemory-policy", "volatile-lru"));
    // A renewal that misses its key looks at the server, which postpones the next look.
    server.run(("DEL", "lock:b"));
    soon(deleted.lost()).await;
    server.evict();
    assert_fails(locker.try_lock(["c"]).await, Unavailable, "evicted");
}

#[tokio::test]
async fn a_quorum_goes_on_while_one_of_its_servers_evicts_and_not_while_two_do() {
    let quorum = testkit::Quorum::start(3);
    for server in &quorum.servers {
        server.run(("CONFIG", "SET", "maxmemory-policy", "volatile-lru"));
    }
    let locker = builder().response_timeout(SECOND).connect_quorum(quorum.urls()).await.unwrap();
    let _guard = locker.lock(["a"]).lease(GRACE).await.unwrap();
    eventually("each has it", || quorum.keys().len() == 3).await;
    quorum.servers[0].evict();
    keys_become(&quorum.servers[0], &["a"]).await;
    drop(locker.try_lock(["b"]).await.unwrap());
    quorum.servers[1].evict();
    assert_fails(locker.try_lock(["c"]).await, Unavailable, "2 of the quorum's 3 servers");
}
