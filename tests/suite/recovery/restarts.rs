//! One server that restarts, empty or from a snapshot.

use testkit::{Quorum, as_user};

use super::*;

/// The holder is cut off while `server` restarts, and a rival wants its key. Nothing is configured.
async fn assert_a_cut_off_holder_is_safe(restart: fn(&mut Server), login: fn(&str) -> String) {
    let mut server = Server::start();
    server.add_user(false);
    let relay = Relay::to(&server);
    let holder = Locker::connect(login(&relay.url())).await.unwrap();
    let rival = Locker::connect(login(&server.url())).await.unwrap();
    server.run("SAVE");
    let guard = holder.lock(["a"]).await.unwrap();
    relay.cut();
    restart(&mut server);
    take_after(&guard, &rival, "a").await;
}

#[tokio::test]
async fn an_empty_restart_gives_no_second_holder() {
    assert_a_cut_off_holder_is_safe(Server::restart, str::to_owned).await;
}

#[tokio::test]
async fn a_restart_from_a_snapshot_gives_no_second_holder() {
    assert_a_cut_off_holder_is_safe(Server::restart_from_snapshot, str::to_owned).await;
}

#[tokio::test]
async fn nor_does_either_for_a_user_who_is_denied_info() {
    tokio::join!(
        assert_a_cut_off_holder_is_safe(Server::restart, as_user),
        assert_a_cut_off_holder_is_safe(Server::restart_from_snapshot, as_user),
    );
}

#[tokio::test]
async fn an_idle_locker_that_knew_the_server_warns_a_new_one() {
    let mut server = Server::start();
    let relay = Relay::to(&server);
    let (holder, _idle) = (briefly(relay.url()).await, briefly(server.url()).await);
    let guard = holder.lock(["a"]).await.unwrap();
    relay.cut();
    server.restart();
    take_after(&guard, &brief().connect_lazy(server.url()).unwrap(), "a").await;
}

#[tokio::test]
async fn holds_of_every_mode_run_through_two_restarts_in_one_grace() {
    for login in [str::to_owned, as_user] {
        let mut server = Server::start();
        server.add_user(false);
        let [one, other] =
            [briefly(login(&server.url())).await, briefly(login(&server.url())).await];
        let mixed = one.lock(["a", "b"]).shared(["c"]).permit("d", 1).label("mine").await.unwrap();
        let beside = other.lock_shared(["c"]).permit("d", 2).await.unwrap();
        let picked = other.lock_any(["a", "e"], 1).await.unwrap();
        let [a, b, c, d] = mixed.split().try_into().unwrap();
        b.release().await.unwrap();
        let waiter = enqueue(&other, other.lock(["a"])).await;
        for _ in 0..2 {
            server.restart();
            let holders = async || other.holders(["a", "b", "c", "d", "e"]).await.unwrap();
            soon(async { while holders().await.len() < 6 {} }).await;
            assert_eq!(holders().await[0].label(), Some("mine"));
        }
        drop(one.lock(["after the grace"]).await.unwrap());
        assert!(!waiter.is_finished());
        let fence = a.fence("a");
        for guard in [a, c, d, beside, picked] {
            guard.release().await.unwrap();
        }
        assert!(soon(waiter).await.unwrap().unwrap().fence("a") > fence);
    }
}

#[tokio::test]
async fn ten_thousand_keys_and_a_thousand_permits_are_restored() {
    let mut server = Server::start();
    let locker = connect(server.url()).await;
    let wide = locker.lock(numbered(10_000)).await.unwrap();
    let permits = (0..1000).map(|_| locker.lock_permit("p", 1000).into_future());
    let permits = futures_util::future::try_join_all(permits).await.unwrap();
    server.restart();
    eventually("all are back", || server.keys().len() == 10_001 && shares(&server, "p") == 1000)
        .await;
    wide.release().await.unwrap();
    futures_util::future::try_join_all(permits.into_iter().map(Guard::release)).await.unwrap();
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn a_record_from_a_snapshot_gives_way_to_its_keys_later_holder_in_any_mode() {
    let mut server = Server::start();
    let [earlier, later] = lockers(server.url()).await;
    let pairs = Vec::from_iter(MODES.into_iter().flat_map(|old| MODES.map(|new| (old, new))));
    let mut guards = Vec::new();
    for (key, (old, _)) in numbered(9).zip(&pairs) {
        guards.push(in_mode(&earlier, &key, *old).label("earlier").await.unwrap());
    }
    server.run("SAVE");
    guards.clear();
    for (key, (_, new)) in numbered(9).zip(&pairs) {
        guards.push(in_mode(&later, &key, *new).label("later").await.unwrap());
    }
    server.restart_from_snapshot();
    eventually("each is restored", || {
        numbered(9).all(|key| record(&server, &key).contains("later"))
    })
    .await;
    for guard in guards {
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_holder_that_was_freed_by_force_before_the_restart_does_not_displace_its_successor() {
    for has_snapshot in [false, true] {
        let (mut server, relay, locker) = relayed().await;
        let successor = connect(server.url()).await;
        let stale = locker.lock(["a"]).await.unwrap();
        successor.force_release(["a"]).await.unwrap();
        let guard = successor.lock(["a"]).await.unwrap();
        relay.cut();
        if has_snapshot {
            server.run("SAVE");
        }
        server.restart_from_snapshot();
        keys_become(&server, &["a"]).await;
        relay.mend();
        soon(stale.lost()).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_release_or_a_detach_that_comes_before_the_restore_is_no_loss() {
    let (mut server, relay, locker) = relayed().await;
    let (released, detached) =
        (locker.lock(["a"]).shared(["b"]).await.unwrap(), locker.lock(["c"]).await.unwrap());
    let bystander = locker.lock(["d"]).await.unwrap();
    relay.cut();
    server.restart();
    let (release, detach) = (released.release(), detached.detach(600 * SECOND));
    let (released, ticket, ()) = tokio::join!(biased; release, detach, async { relay.mend() });
    let ticket = released.and(ticket).unwrap();
    keys_become(&server, &["c", "d"]).await;
    bystander.release().await.unwrap();
    drop(locker.lock(["c"]).resume(ticket).await.unwrap());
}

#[tokio::test]
async fn a_holder_is_lost_if_a_rival_that_ignores_the_grace_has_had_its_key() {
    for (is_still_there, has_snapshot) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let (mut server, relay, locker) = relayed().await;
        let _bystander = connect(server.url()).await;
        if has_snapshot {
            server.run("SAVE");
        }
        let guard = locker.lock(["a"]).await.unwrap();
        relay.cut();
        let marker = server.get::<Vec<u8>>(("GET", MARKER));
        server.restart_from_snapshot();
        let has_new_marker =
            || server.get::<Option<Vec<u8>>>(("GET", MARKER)).is_some_and(|it| it != marker);
        eventually("the grace begins", has_new_marker).await;
        let rival = connect(server.url() + "?grace=0s").await;
        let theirs = rival.try_lock(["a"]).await.unwrap();
        if !is_still_there {
            theirs.release().await.unwrap();
        }
        relay.mend();
        assert_eq!(kind(guard.release().await), Lost);
    }
}

#[tokio::test]
async fn a_foreign_value_never_gives_way() {
    let (mut server, relay, locker) = relayed().await;
    let guard = locker.lock(["a"]).await.unwrap();
    relay.cut();
    server.restart();
    server.run(("SET", "lock:a", "theirs", "NX"));
    relay.mend();
    soon(guard.lost()).await;
    assert_eq!(record(&server, "a"), "theirs");
}

#[tokio::test]
async fn a_key_that_is_deleted_in_a_grace_stays_deleted() {
    for deletion in [&["DEL", "lock:a"][..], &["FLUSHALL"]] {
        let mut server = Server::start();
        let locker = connect(server.url()).await;
        let guard = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
        server.restart();
        keys_become(&server, &["a"]).await;
        let renewals = server.calls("pexpire");
        eventually("a later renewal runs", || server.calls("pexpire") > renewals + 1).await;
        server.run(deletion);
        soon(guard.lost()).await;
        assert!(locker.diagnose().await.unwrap().grace_left().is_some(), "it outlasted the grace");
        assert_fails(guard.release().await, Lost, "deleted");
        assert!(server.keys().is_empty());
    }
}

#[tokio::test]
async fn flushall_loses_the_holds_and_starts_no_grace_even_on_a_promoted_server() {
    let primary = Server::start();
    let server = Server::replica_of(primary.port());
    server.run(("REPLICAOF", "NO", "ONE"));
    let locker = connect(server.url() + "?grace=1s").await;
    let guard = locker.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    server.run("FLUSHALL");
    soon(guard.lost()).await;
    assert_eq!(locker.diagnose().await.unwrap().grace_left(), None);
    assert!(server.raw_keys().contains(&MARKER.to_vec()), "a new locker would start a grace");
    drop(locker.try_lock(["a"]).await.unwrap());
}

#[tokio::test]
async fn a_full_server_takes_a_marker_and_restored_keys() {
    let mut server = Server::start();
    let locker = connect(server.url()).await;
    let guard = locker.lock(["a"]).shared(["b"]).await.unwrap();
    server.run(("CONFIG", "SET", "maxmemory", 1));
    server.run(("CONFIG", "REWRITE"));
    server.restart();
    assert!(server.try_run::<()>(("SET", "other", 1)).is_err());
    keys_become(&server, &["a", "b"]).await;
    assert!(server.raw_keys().contains(&MARKER.to_vec()));
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_kept_key_is_restored_and_still_excludes_others() {
    let mut server = Server::start();
    let (locker, rival) = (connect(server.url()).await, impatient(server.url()).await);
    let keep = || locker.lock(["a"]).keep(600 * SECOND);
    drop(locker.lock(["other"]).await.unwrap());
    let fence = keep().run(async |held| held.fence("a")).await.unwrap();
    server.restart();
    keys_become(&server, &["a"]).await;
    assert!(rival.try_lock(["a"]).await.is_err());
    assert!(keep().run(async |held| held.fence("a")).await.unwrap() > fence);
}

#[tokio::test]
async fn the_next_fence_is_above_a_restored_one_whatever_the_clock_says() {
    let mut server = Server::start();
    let locker = briefly(server.url()).await;
    server.run(("SET", COUNTER, 1_u64 << 52));
    let guard = locker.lock(["a"]).await.unwrap();
    let fence = guard.fence("a");
    server.restart();
    guard.release().await.unwrap();
    assert!(locker.lock(["a"]).await.unwrap().fence("a") > fence);
}

#[tokio::test]
async fn a_proxy_that_gives_each_connection_its_own_run_id_starts_no_grace() {
    let server = Server::start();
    let proxy = Relay::to(&server);
    proxy.vary(server.info::<String>("run_id").unwrap().leak());
    let first = impatient(proxy.url()).await;
    let guard = first.lock(["a"]).await.unwrap();
    let marker: String = server.get(("GET", MARKER));
    server.run(("CLIENT", "KILL", "TYPE", "normal"));
    for locker in [first, impatient(proxy.url()).await] {
        locker.try_lock(["b"]).await.unwrap().release().await.unwrap();
    }
    guard.release().await.unwrap();
    assert_eq!(server.get::<String>(("GET", MARKER)), marker);
}

#[tokio::test]
async fn a_quorum_whose_servers_all_restart_gives_no_second_holder_and_keeps_its_holds() {
    let mut quorum = Quorum::start(3);
    let (relays, lease) = (quorum.relays(), builder().lease(GRACE));
    let cut_off = lease.clone().connect_quorum(relays.iter().map(Relay::url)).await.unwrap();
    let rival = lease.connect_quorum(quorum.urls()).await.unwrap();
    let (doomed, kept) = (cut_off.lock(["a"]).await.unwrap(), rival.lock(["b"]).await.unwrap());
    relays.iter().for_each(Relay::cut);
    quorum.servers.iter_mut().for_each(|server| server.process.kill());
    quorum.servers.iter_mut().for_each(Server::restart);
    eventually("the connected holder restores its key", || quorum.keys() == ["lock:b"; 3]).await;
    take_after(&doomed, &rival, "a").await;
    kept.release().await.unwrap();
}
