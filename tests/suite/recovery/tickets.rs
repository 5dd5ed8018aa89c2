//! A ticket works at most once, even if its keys come back.

use super::*;

const LONG: Duration = Duration::from_secs(600);

#[tokio::test]
async fn a_used_ticket_does_not_work_again_after_a_restart_from_a_snapshot() {
    for login in [str::to_owned, testkit::as_user] {
        let mut server = Server::start();
        server.add_user(false);
        let locker = Locker::connect(login(&server.url())).await.unwrap();
        let ticket = locker.lock(["a", "b"]).await.unwrap().detach(LONG).await.unwrap();
        server.run("SAVE");
        locker.lock(["a", "b"]).resume(&ticket).await.unwrap().release().await.unwrap();
        server.restart_from_snapshot();
        assert_eq!(server.keys(), ["lock:a", "lock:b"]);
        assert_fails(locker.lock(["a", "b"]).resume(&ticket).await, Lost, "restarted");
        assert!(server.keys().is_empty());
    }
}

#[tokio::test]
async fn the_holder_that_used_a_ticket_keeps_its_keys_when_the_ticket_is_tried_again() {
    let (mut server, relay, holder) = relayed().await;
    let other = connect(server.url()).await;
    let ticket = other.lock(["a"]).await.unwrap().detach(LONG).await.unwrap();
    server.run("SAVE");
    let guard = holder.lock(["a"]).resume(&ticket).await.unwrap();
    relay.cut();
    server.restart_from_snapshot();
    assert_eq!(kind(other.lock(["a"]).resume(&ticket).await), Lost);
    relay.mend();
    keys_become(&server, &["a"]).await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_ticket_outlasts_reconnecting_and_works_between_lockers_of_any_grace_and_rights() {
    let server = Server::start();
    server.add_user(false);
    let urls = [server.url(), server.url() + "?grace=0s", testkit::as_user(&server.url())];
    for (from, to) in urls.iter().flat_map(|from| urls.iter().map(move |to| (from, to))) {
        let (issuer, resumer) = (connect(from.clone()).await, connect(to.clone()).await);
        let ticket = issuer.lock(["a"]).await.unwrap().detach(LONG).await.unwrap();
        if *from == urls[0] && *to == urls[0] {
            server.run(("CLIENT", "KILL", "TYPE", "normal"));
        }
        resumer.lock(["a"]).resume(ticket).await.unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn a_revoked_ticket_frees_its_shares_and_no_other_readers() {
    let mut server = Server::start();
    let locker = Locker::connect(server.url()).await.unwrap();
    let (reader, seat) =
        (locker.lock_shared(["venue"]).await.unwrap(), || locker.lock(["seat"]).shared(["venue"]));
    let ticket = seat().await.unwrap().detach(LONG).await.unwrap();
    server.run("SAVE");
    seat().resume(&ticket).await.unwrap().release().await.unwrap();
    server.restart_from_snapshot();
    assert_eq!(locker.holders(["venue"]).await.unwrap().len(), 2);
    assert_fails(seat().resume(&ticket).await, Lost, "restarted");
    assert_eq!(locker.holders(["seat", "venue"]).await.unwrap().len(), 1);
    reader.release().await.unwrap();
    assert!(server.keys().is_empty());
}

#[tokio::test]
async fn shared_keys_that_a_restart_has_lost_are_restored_and_detached() {
    let (mut server, relay, locker) = relayed().await;
    let other = builder().grace(NO_WAIT).connect(server.url()).await.unwrap();
    let batch = |locker: &Locker| locker.lock(["seat"]).shared(["alone", "in company"]);
    let (reader, guard) =
        (locker.lock_shared(["in company"]).await.unwrap(), batch(&locker).await.unwrap());
    relay.cut();
    server.restart();
    let (ticket, ()) = tokio::join!(biased; guard.detach(LONG), async { relay.mend() });
    reader.release().await.unwrap();
    assert_eq!(server.keys(), ["lock:alone", "lock:in company", "lock:seat"]);
    batch(&other).resume(ticket.unwrap()).await.unwrap().release().await.unwrap();
    assert!(server.keys().is_empty());
}

/// A shared key that other readers use is detached in two calls: a copy, and a move of that copy.
#[tokio::test]
async fn a_restart_between_the_steps_of_detaching_a_shared_key_is_no_loss() {
    let (mut server, relay, locker) = relayed().await;
    let other = builder().grace(NO_WAIT).connect(server.url()).await.unwrap();
    let (reader, guard) =
        (locker.lock_shared(["a"]).await.unwrap(), locker.lock_shared(["a"]).await.unwrap());
    let holders = |server: &Server| shares(server, "a");
    relay.hold_replies();
    let (ticket, ()) = tokio::join!(biased; guard.detach(LONG), async {
        eventually("the share is copied", || holders(&server) == 2).await;
        relay.hold_requests();
        relay.pass_replies();
        eventually("the move is sent", || relay.has_held_a_request()).await;
        server.restart();
        relay.mend();
    });
    reader.release().await.unwrap();
    other.lock_shared(["a"]).resume(ticket.unwrap()).await.unwrap().release().await.unwrap();
    assert!(server.keys().is_empty());
}
