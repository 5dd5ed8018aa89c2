//! URLs as people write them.

use batchlock::ErrorKind::{InvalidInput, Rejected};
use batchlock::Locker;
use testkit::{Cluster, SentinelSet, Server};

use crate::support::*;

#[tokio::test]
async fn logins_sockets_and_databases_work_from_the_url() {
    let server = Server::start();
    server.run(("ACL", "SETUSER", "app", "on", ">p@ss/word", "+@all", "~*"));
    let (port, socket) = (server.port(), server.socket().display().to_string());
    let by_port = connect(format!("valkey://app:p%40ss%2Fword@localhost:{port}/3")).await;
    let by_socket = connect(format!("unix://{socket}?db=3&user=app&pass=p%40ss/word")).await;
    let _guard = by_port.lock(["a"]).await.unwrap();
    assert_eq!((held_keys(&by_socket).await.len(), server.keys().len()), (1, 0));
    assert_fails(builder().connect(format!("{}/99", server.url())).await, Rejected, "database");
}

#[test]
fn a_bad_url_or_setting_says_what_to_change() {
    for (url, fix) in [
        ("localhost:6379", "must start with redis://"),
        ("http://localhost", "must start with redis://"),
        ("redis://", "host or port"),
        ("redis://localhost:port", "host or port"),
        ("redis://localhost:1,localhost:2", "redis+cluster://"),
        ("redis+sentinel://localhost", "master name"),
        ("unix://relative", "absolute path"),
        ("redis://localhost#insecure", "rediss://"),
        ("redis://localhost/0#top", "fragment"),
        ("redis://localhost?ssl_cert_reqs=none", "rediss"),
        ("rediss://localhost?ssl_cert_reqs=maybe", "none nor required"),
        ("redis://:100%ff@localhost", "%25"),
    ] {
        assert_fails(Locker::builder().connect_lazy(url), InvalidInput, fix);
    }
    assert_fails(Locker::builder().lease(MS).in_memory(), InvalidInput, "100 ms");
    assert_fails(Locker::builder().max_keys(0).in_memory(), InvalidInput, "max_keys");
    assert_fails(
        Locker::builder().response_timeout(std::time::Duration::ZERO).in_memory(),
        InvalidInput,
        "response_timeout",
    );
}

#[tokio::test]
async fn a_url_may_come_from_a_file() {
    let server = Server::start();
    server.add_user(true);
    for end in ["/0\n", "\r\n", "/0 ", "?user=app&pass=secret\n"] {
        connect(format!(" {}{end}", server.url())).await;
    }
    connect("memory://\n".into()).await;
}

#[tokio::test]
async fn a_lone_name_is_a_user_and_a_password_in_its_place_is_explained() {
    let server = Server::start();
    server.run(("ACL", "SETUSER", "open", "on", "nopass", "+@all", "~*"));
    server.run(("CONFIG", "SET", "requirepass", "hunter2"));
    connect(server.url().replace("://", "://open@")).await;
    let error = builder().connect(server.url().replace("://", "://hunter2@")).await;
    assert!(!format!("{error:?}").contains("hunter2"));
    assert_fails(error, Rejected, ":password@host");
}

#[tokio::test]
async fn a_plus_that_was_read_as_a_space_is_explained() {
    let server = Server::with("requirepass a+b");
    for query in ["pass=a+b", "user=a+b&pass=c"] {
        assert_fails(builder().connect(format!("{}?{query}", server.url())).await, Rejected, "%2B");
    }
    connect(format!("{}?pass=a%2Bb", server.url())).await;
}

#[tokio::test]
async fn a_cluster_node_says_that_it_has_only_database_0() {
    let cluster = Cluster::start();
    let result = builder().connect(cluster.nodes[0].url() + "/1").await;
    assert_fails(result, Rejected, "a cluster has only database 0");
    let result = builder().connect(format!("{}/1", cluster.url())).await;
    assert_fails(result, Rejected, "a cluster has only database 0");
}

/// Begins and ends with a mark, so that no part of it can be shown unnoticed.
fn password(rng: &mut fastrand::Rng) -> String {
    let pieces =
        ["@", ":", "/", "?", "#", "&", "=", "%", "+", ",", ";", " ", "\n", "%40", "[", "é"];
    let piece = |rng: &mut fastrand::Rng| match rng.u8(..8) {
        0 => rng.char(..).to_string(),
        1 | 2 => MARK.to_owned(),
        _ => rng.choice(pieces).unwrap().to_owned(),
    };
    let middle = String::from_iter((0..rng.usize(..10)).map(|_| piece(rng)));
    format!("{MARK}{middle}{MARK}")
}

const MARK: &str = "qzq";

/// Percent-encodes what `must` be, and any of the rest at random.
fn encode(text: &str, must: &str, rng: &mut fastrand::Rng) -> String {
    let one_in = rng.choice([1, 2, u32::MAX]).unwrap();
    let encode_one =
        |it: char| match must.contains(it) || !it.is_alphanumeric() && rng.u32(..one_in) == 0 {
            true => it.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect(),
            false => it.to_string(),
        };
    text.chars().map(encode_one).collect()
}

/// Every place that a URL has for a password, with what the docs say to encode there.
fn urls(password: &str, set: &SentinelSet, rng: &mut fastrand::Rng) -> [String; 8] {
    let (login, query) = (encode(password, "%?", rng), encode(password, "%&+", rng));
    let (plain, socket) = (set.servers[0].url(), set.servers[0].socket().display().to_string());
    let with_login = |url: &str| url.replacen("://", &format!("://app:{login}@"), 1);
    let sentinels = format!("{}?sentinel_user=app&sentinel_pass={query}", set.url());
    [
        with_login(&plain),
        with_login(&plain.replace("redis", "redis+cluster")),
        with_login(&format!("unix://{socket}")),
        with_login(&sentinels),
        format!("{plain}/2?user=app&pass={query}"),
        format!("unix://{socket}?pass={query}&user=app"),
        format!("{sentinels}&user=app&pass={query}"),
        sentinels,
    ]
}

#[tokio::test]
async fn any_password_survives_in_any_place_and_shows_in_no_message() {
    let set = SentinelSet::start();
    let set_password = |password: &str| {
        let rules = ("reset", "on", format!(">{password}"), "+@all", "~*", "&*");
        let servers = set.sentinels.iter().chain(&set.servers[..1]);
        servers.for_each(|server| server.run(("ACL", "SETUSER", "app", &rules)));
    };
    for seed in testkit::seeds(30) {
        let rng = &mut fastrand::Rng::with_seed(seed.0);
        let password = password(rng);
        let urls = urls(&password, &set, rng);
        set_password(&password);
        for url in &urls {
            let shown = format!("{:?}", builder().connect(url).await);
            assert!(shown.starts_with("Ok") && !shown.contains(MARK), "{url:?} gave {shown}");
        }
        set_password("another");
        for url in &urls {
            let result = builder().connect(url).await;
            assert!(!format!("{result:?}").contains(MARK), "{url:?} gave {result:?}");
            assert_fails(result, Rejected, "password");
        }
        assert!(!format!("{:?}", builder().credentials(&password, &password)).contains(MARK));
    }
}

#[tokio::test]
async fn a_sentinels_password_may_have_an_at_sign() {
    let unused = testkit::Port::reserve();
    let password = format!("p@127.0.0.1:{}/main", unused.number);
    let set = SentinelSet::with(&format!("requirepass {password}"));
    connect(format!("{}?sentinel_pass={password}", set.url())).await;
}

/// The name of a host or a primary is shown in errors, so no part of a password may become one.
#[tokio::test]
async fn a_mistyped_url_shows_no_password() {
    let set = SentinelSet::start();
    let (plain, sentinels) = (set.servers[0].url(), set.url());
    for url in [
        format!("{plain}?password=qzq@127.0.0.1:1"),
        format!("{plain}?pwd=qzq@127.0.0.1:1"),
        format!("{plain}x?pass=qzq@127.0.0.1:1"),
        format!("{plain}?timeout=1&pass=qzq@127.0.0.1:1"),
        format!("{plain}?pass=qzq&qzq"),
        format!("{plain}/0&pass=qzq"),
        format!("{plain},password=qzq"),
        format!("{sentinels}&sentinel_pass=qzq"),
        format!("{sentinels}#sentinel_pass=qzq"),
        "unix:///run/redis.sock&pass=qzq".into(),
        "redis://localhost;auth=qzq".into(),
        "redis://app:qzq".into(),
        "redis://:qzq@".into(),
        "redis:/:qzq@localhost".into(),
    ] {
        let result = builder().connect_lazy(&url);
        assert!(!format!("{result:?}").contains(MARK), "{url} gave {result:?}");
        assert_eq!(kind(result), InvalidInput, "{url}");
    }
}

/// The first address takes connections, and never answers.
#[cfg(target_os = "linux")]
#[test]
fn a_hosts_next_address_is_tried_when_its_first_is_silent() {
    let (server, hosts) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    let silent = std::net::TcpListener::bind(("127.0.0.2", server.port())).unwrap();
    std::fs::write(&hosts, "127.0.0.2 redis.test\n127.0.0.1 redis.test\n").unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_worker"));
    command.args([&format!("redis://redis.test:{}", server.port()), "return"]);
    command.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", hosts.path());
    assert!(testkit::Process::spawn(&mut command).wait().success());
    silent.set_nonblocking(true).unwrap();
    silent.accept().expect("the silent address was tried");
}
