//! What a quorum refuses.

use batchlock::ErrorKind::{InvalidInput, Rejected};
use testkit::as_user;

use super::*;

#[tokio::test]
async fn servers_that_make_no_quorum_are_refused_with_the_reason() {
    let quorum = Quorum::start(3);
    let [a, b, c] = quorum.urls().try_into().unwrap();
    let (relay, node) = (Relay::to(&quorum.servers[0]), Server::with("cluster-enabled yes"));
    node.serve_every_slot();
    let thirds = [
        (a.clone(), "same server"),
        (format!("{a}/1"), "same server"),
        (relay.url(), "same server"),
        (format!("unix://{}", quorum.servers[0].socket().display()), "same server"),
        (c.replace("redis", "redis+cluster"), "a cluster"),
        (format!("{}/name", c.replace("redis", "redis+sentinel")), "a Sentinel"),
        (node.url(), "cluster node"),
        ("memory://".into(), "memory store"),
    ];
    for (third, reason) in thirds {
        assert_fails(builder().connect_quorum([&a, &b, &third]).await, InvalidInput, reason);
    }
    for count in [0, 2, 33] {
        assert_fails(builder().connect_quorum(vec![&a; count]).await, InvalidInput, "from 3 to 32");
    }
    let with_replicas = builder().min_replicas(1).connect_quorum([a, b, c]).await;
    assert_fails(with_replicas, InvalidInput, "min_replicas");
}

#[tokio::test]
async fn a_server_that_is_named_twice_has_one_vote_in_a_lazy_quorum() {
    let mut quorum = trusted();
    let ([a, b, _], relay) = (quorum.urls().try_into().unwrap(), Relay::to(&quorum.servers[0]));
    let locker = builder()
        .lease(LEASE)
        .response_timeout(5 * SECOND)
        .connect_quorum_lazy([a, b, relay.url()])
        .unwrap();
    locker.lock(["a"]).await.unwrap().release().await.unwrap();

    quorum.servers[1].process.kill();
    assert!(locker.try_lock(["a"]).await.is_err());
}

#[tokio::test]
async fn each_server_has_its_own_login_and_must_allow_info() {
    let quorum = Quorum::start(3);
    quorum.servers[0].run(("ACL", "SETUSER", "other", "on", ">word", "~*", "&*", "+@all"));
    let [a, b, c] = quorum.urls().try_into().unwrap();
    let urls = [a.replace("://", "://other:word@"), as_user(&b), c];
    let locker = builder().connect_quorum(&urls).await.unwrap();
    locker.try_lock(["a"]).await.unwrap().release().await.unwrap();

    quorum.servers[1].run(("ACL", "SETUSER", "app", "-info"));
    assert_fails(builder().connect_quorum(&urls).await, Rejected, "+info");
}

#[tokio::test]
async fn requests_that_a_quorum_cannot_serve_are_refused_with_nothing_written() {
    let quorum = Quorum::start(3);
    let locker = direct(&quorum, builder().keep(SECOND)).await;
    let elsewhere = Locker::in_memory().lock(["a"]).await.unwrap();
    let ticket = elsewhere.detach(SECOND).await.unwrap();
    let requests = [
        (locker.lock(["a"]).shared(["b"]), "shared keys"),
        (locker.lock_permit("a", 2), "permits"),
        (locker.lock_any(["a", "b"], 1), "lock_any"),
        (locker.lock(["a"]).resume(&ticket), "resume"),
        (locker.lock(["a"]).keep(MS), "keep"),
        (locker.lock(["a"]).lease(3601 * SECOND), "Builder::lease"),
    ];
    for (request, reason) in requests {
        assert_fails(request.await, InvalidInput, reason);
    }
    assert_fails(locker.try_set("a", "x", SECOND).await, InvalidInput, "try_set");
    assert!(quorum.keys().is_empty());

    assert_fails(locker.lock(["a"]).await.unwrap().detach(SECOND).await, InvalidInput, "detach");
    eventually("it is released instead", || quorum.keys().is_empty()).await;
}
