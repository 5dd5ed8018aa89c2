//! ACLs, and first connections.

use batchlock::ErrorKind::{Busy, Rejected, Unavailable};
use batchlock::Permit;
use testkit::{Cluster, Relay, Server, as_user, eventually, soon};
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// The rules of the `ACL SETUSER` command at this position in the deployment page.
fn documented_rules(position: usize) -> Vec<&'static str> {
    let command = include_str!("../../../docs/deployment.md")
        .split("ACL SETUSER app ")
        .nth(position + 1)
        .unwrap();
    command.split("```").next().unwrap().split_whitespace().collect()
}

async fn use_everything(url: String) {
    let login = || builder().credentials("app", "secret").connect(&url);
    let (one, other) = (login().await.unwrap(), login().await.unwrap());
    let guard = one.lock(numbered(20)).lease(SHORT_LEASE).await.unwrap();
    assert_fails(other.lock(["key:1"]).wait(SHORT_LEASE).await, Busy, "key:1");
    let waiter = enqueue(&other, other.lock(numbered(5))).await;
    guard.release().await.unwrap();
    let _guard = soon(waiter).await.unwrap().unwrap();
    assert!(one.try_set("marker", "x", 600 * SECOND).await.unwrap());
    assert_eq!(held_keys(&one).await.len(), 6);
    let mixed = one.lock_shared(["a"]).permit("b", 1).lease(SHORT_LEASE).await.unwrap();
    assert!(other.lock_permit("b", 1).wait(SHORT_LEASE).await.is_err() && !mixed.is_lost());
    let rate = || one.lock_permits(Permit::new("c", 1).per(600 * SECOND)).wait(NO_WAIT);
    assert!(rate().await.is_ok() && rate().await.is_err());
    assert_eq!(one.force_release(["marker", "key:1", "a"]).await.unwrap(), 3);
}

#[tokio::test]
async fn the_least_documented_rights_are_enough_for_everything() {
    let (server, cluster) = (Server::start(), Cluster::start());
    for node in cluster.nodes.iter().chain([&server]) {
        node.run(("ACL", "SETUSER", "app", documented_rules(0)));
    }
    tokio::join!(use_everything(server.url()), use_everything(cluster.url()));
    assert_eq!(server.calls("publish") + server.calls("subscribe"), 0);
}

#[tokio::test]
async fn without_sorted_sets_exclusive_keys_work_and_shares_name_the_rights_to_add() {
    let server = Server::start();
    let rules = Vec::from_iter(documented_rules(0).into_iter().filter(|it| !it.starts_with("+z")));
    server.run(("ACL", "SETUSER", "app", rules));
    let (limited, other) = (connect(as_user(&server.url())).await, connect(server.url()).await);
    let reader = other.lock_shared(["a"]).await.unwrap();
    assert_eq!(kind(limited.try_lock(["a"]).await), Busy);
    for key in ["a", "z"] {
        let (denied, beside) = tokio::join!(limited.lock(["b"]).shared([key]), limited.lock(["c"]));
        assert_fails(denied, Rejected, "+zadd +zrem +zrange +zscore +zcard");
        beside.unwrap().release().await.unwrap();
        eventually("nothing is left", || server.keys() == ["lock:a"]).await;
    }
    let waiter = enqueue(&limited, limited.lock(["a"])).await;
    eventually("it waits", || rows(&server, "a") == 1).await;
    reader.release().await.unwrap();

    let writer = soon(waiter).await.unwrap().unwrap();
    let _reader = writer.lend(limited.lock_shared(["a"])).await.unwrap();
    assert_fails(writer.release().await, Rejected, "+zadd");
    assert_eq!(kind(other.try_lock(["a"]).await), Busy, "a failed downgrade has freed the key");
}

#[tokio::test]
async fn the_optional_rights_leave_nothing_denied() {
    let server = Server::start();
    server.run(("ACL", "SETUSER", "app", documented_rules(0), documented_rules(1)));
    use_everything(server.url()).await;
    assert!(server.calls("publish") > 0);
    assert_eq!(server.get::<Vec<redis::Value>>(("ACL", "LOG")), []);
}

#[tokio::test]
async fn one_callers_denied_key_does_not_fail_another() {
    let server = Server::start();
    server.run((
        "ACL",
        "SETUSER",
        "app",
        "on",
        ">secret",
        "+@all",
        "~lock:",
        "~lock:ok:*",
        b"~lock:\xff*",
    ));
    let builder = builder().credentials("app", "secret").runtime(tokio::runtime::Handle::current());
    let locker = builder.connect(server.url()).await.unwrap();
    let (denied, allowed) = tokio::join!(locker.lock(["no"]), locker.lock(["ok:1"]));
    assert_fails(denied, Rejected, "NOPERM");
    allowed.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn a_server_with_no_users_is_given_only_the_password() {
    let server = Server::with("requirepass secret");
    let relay = Relay::to(&server);
    relay.answer("AUTH\r\n$3\r\napp", "-ERR wrong number of arguments");
    connect(as_user(&relay.url())).await;
}

#[tokio::test]
async fn a_server_that_says_no_and_hangs_up_is_not_taken_to_be_down() {
    for (farewell, cause) in [
        ("-WRONGPASS invalid username-password pair\r\n", "username or password"),
        ("-DENIED Redis is running in protected mode\r\n", "protected-mode no"),
    ] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = as_user(&format!("redis://{}", listener.local_addr().unwrap()));
        let refuse = async {
            listener.accept().await.unwrap().0.write_all(farewell.as_bytes()).await.unwrap();
        };
        assert_fails(tokio::join!(builder().connect(url), refuse).0, Rejected, cause);
    }
}

#[tokio::test]
async fn a_lazy_locker_connects_when_the_server_appears() {
    let mut server = Server::start();
    server.process.kill();
    let impatient = builder().response_timeout(200 * MS).connect_lazy(server.url()).unwrap();
    assert_eq!(
        (kind(impatient.ping().await), kind(impatient.list("", 1).await)),
        (Unavailable, Unavailable)
    );
    let locker = builder().connect_lazy(server.url()).unwrap();
    let waiter = enqueue(&locker, locker.lock(["a"])).await;
    server.restart();
    let _guard = soon(waiter).await.unwrap().unwrap();
    eventually("it holds the key", || server.keys() == ["lock:a"]).await;
}

#[tokio::test]
async fn a_server_that_is_too_old_is_refused_with_the_version_that_is_needed() {
    let server = Server::start();
    let relay = Relay::to(&server);
    let old_hello = "*2\r\n$7\r\nversion\r\n$6\r\n6.0.20";
    let old_info = "$20\r\nredis_version:6.0.20";
    for reply in [old_info, old_hello] {
        relay.answer("INFO", reply);
        assert_fails(builder().connect(relay.url()).await, Rejected, "needs Redis 6.2 or later");
        let lazy = builder().connect_lazy(relay.url()).unwrap();
        assert_fails(lazy.ping().await, Rejected, "6.0.20");
        assert_fails(lazy.lock(["a"]).await, Rejected, "6.0.20");
        relay.mend();
    }
}

/// `MSETEX` is such a command. An older replica skips it, and an atomic slot migration loses it.
#[tokio::test]
async fn no_command_is_tried_that_the_oldest_supported_server_lacks() {
    let server = Server::start();
    let locker = connect(server.url()).await;
    // The test's own connections may cause errors too, the same number each time.
    let errors = || server.info::<u64>("total_error_replies").unwrap();
    let (first, second) = (errors(), errors());
    locker.lock(numbered(3)).await.unwrap().release().await.unwrap();
    assert_eq!((errors() - second, server.calls("msetex")), (second - first, 0));
}
