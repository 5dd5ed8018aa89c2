//! `holders`, `list`, `force_release`, `split` and `diagnose`.

use batchlock::ErrorKind::{Busy, Lost};
use testkit::soon;

use super::*;

#[tokio::test]
async fn a_key_is_held_only_if_a_majority_says_so() {
    let quorum = Quorum::start(3);
    let (holder, watcher) = (direct(&quorum, builder()).await, direct(&quorum, builder()).await);
    let _guard = holder.lock(["a"]).label("mine").await.unwrap();
    quorum.servers[1].run(("SET", "lock:stray", "x"));
    // A server that has yet to answer may have the key too.
    soon(async { while held_keys(&watcher).await != ["a"] {} }).await;
    let holders = watcher.holders(["a", "free"]).await.unwrap();
    assert_eq!(Vec::from_iter(holders.iter().map(|it| it.label())), [Some("mine")]);
    assert_fails(watcher.try_lock(["a"]).await, Busy, r#"held by "mine""#);
}

#[tokio::test]
async fn force_release_wins_over_a_holder_that_could_take_its_key_again() {
    let quorum = trusted();
    let ((operator, links), holder) =
        (linked(&quorum, brief()).await, direct(&quorum, brief()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    is_everywhere(&quorum, "a").await;
    // The locker has then heard from each server that the key is there.
    outlasts_a_lease(&guard, &quorum.servers[2]).await;
    links[2].cut();
    assert_eq!(operator.force_release(["a", "free"]).await.unwrap(), 1);
    soon(guard.lost()).await;
    assert_eq!(quorum.keys(), ["lock:a"]);
    operator.try_lock(["a"]).await.unwrap().release().await.unwrap();
    assert_eq!(kind(guard.release().await), Lost);
}

#[tokio::test]
async fn force_release_knows_a_holder_whose_records_differ_in_their_times() {
    let quorum = Quorum::start(3);
    let operator = direct(&quorum, builder()).await;
    for (time, server) in quorum.servers.iter().enumerate() {
        server.run(("SET", "lock:a", format!("batchlock/1 someone-7 {time} 71 web-1 label")));
    }
    assert_eq!(operator.force_release(["a"]).await.unwrap(), 1);
    eventually("a majority is free", || quorum.keys().len() < 2).await;
}

#[tokio::test]
async fn a_locker_that_frees_its_own_key_on_any_server_has_lost_it() {
    let quorum = Quorum::start(3);
    let (locker, links) = linked(&quorum, builder()).await;
    let guard = locker.lock(["a"]).await.unwrap();
    quorum.servers[1].run(("DEL", "lock:a"));
    links[2].hold_requests();
    assert_eq!(locker.force_release(["a"]).await.unwrap(), 1);
    assert!(guard.is_lost());
}

#[tokio::test]
async fn a_split_batch_frees_each_key_by_itself_and_restores_only_the_rest() {
    let mut quorum = Quorum::start(3);
    let locker = direct(&quorum, brief()).await;
    let mut guards = locker.lock(["a", "b"]).await.unwrap().split();
    guards.remove(0).release().await.unwrap();
    quorum.servers[0].restart();
    eventually("only the other is held", || quorum.keys() == ["lock:b"; 3]).await;
    guards.remove(0).release().await.unwrap();
    locker.close().await;
    eventually("nothing is left", || quorum.keys().is_empty()).await;
}

#[tokio::test]
async fn a_diagnosis_covers_each_server_and_warns_of_one_that_is_down() {
    let mut quorum = Quorum::start(3);
    let locker = direct(&quorum, builder().response_timeout(2 * SECOND)).await;
    let sound = locker.diagnose().await.unwrap();
    assert_eq!(sound.warnings().count(), 0);
    // On a quorum, unlike on one server, a restart without persistence loses no lock.
    let unlogged = sound.facts().filter(|fact| fact.ends_with("append-only file off"));
    assert_eq!(unlogged.count(), 3, "{sound:?}");
    quorum.servers[0].run(("CONFIG", "SET", "maxmemory-policy", "allkeys-lru"));
    quorum.servers[0].run(("CONFIG", "SET", "maxmemory", "1gb"));
    let _replica = Server::replica_of(quorum.servers[1].port());
    quorum.servers[2].process.kill();
    let diagnosis = locker.diagnose().await.unwrap();
    let warnings = Vec::from_iter(diagnosis.warnings());
    let [evicts, copied, down] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(copied.contains("needs no replicas"), "{copied}");
    assert!(evicts.contains("allkeys-lru") && down.contains(&quorum.servers[2].port().to_string()));
}
