use testkit::{Cluster, SentinelSet, Server, as_user};

use crate::support::*;

#[track_caller]
fn warnings(status: i32, url: &str, options: &str) -> Vec<String> {
    let text = exits(status, &mut batchlock(url, &format!("check {options}")));
    text.lines().filter_map(|line| line.strip_prefix("warning: ")).map(String::from).collect()
}

#[test]
fn a_sound_server_is_described_and_left_as_it_was() {
    let server = Server::start();
    let text = exits(0, &mut batchlock(&server.url(), "check"));
    let version = server.info::<String>("valkey_version").or(server.info("redis_version")).unwrap();
    assert_has(
        &text,
        &["one server", &version, "append-only file off", "round trip: ", "taken and released"],
    );
    assert!(!text.contains("warning"), "{text}");
    assert!(server.raw_keys().iter().all(|key| key == b"lock:\xfffence"));
    assert_has(&warnings(1, "memory://", "").concat(), &["no other process"]);
}

#[test]
fn each_primary_that_may_evict_is_named() {
    let cluster = Cluster::start();
    assert_has(&exits(0, &mut batchlock(&cluster.url(), "check")), &["a cluster"]);
    cluster.nodes[1].run(("CONFIG", "SET", "maxmemory-policy", "allkeys-lru"));
    let [warning] = &warnings(1, &cluster.url(), "")[..] else { panic!() };
    assert_has(warning, &[&cluster.nodes[1].port().to_string(), "allkeys-lru", "noeviction"]);

    cluster.nodes.iter().for_each(|node| node.add_user(true));
    cluster.nodes[0].run(("ACL", "SETUSER", "app", "-asking"));
    assert_has(&warnings(1, &as_user(&cluster.url()), "").concat(), &["+asking"]);
}

/// The rights that the deployment page gives in its two `ACL SETUSER` commands.
fn documented_rights() -> Vec<&'static str> {
    let page = include_str!("../../../docs/deployment.md");
    let blocks = page.split("```").filter(|block| block.contains("ACL SETUSER"));
    blocks
        .flat_map(str::split_whitespace)
        .filter(|word| word.starts_with(['+', '&', '~']))
        .collect()
}

#[test]
fn each_documented_right_that_is_missing_is_named_alone() {
    let server = Server::with("cluster-enabled yes");
    server.serve_every_slot();
    let rights = documented_rights();
    let check_without = |missing: &str| {
        let given = Vec::from_iter(rights.iter().filter(|right| **right != missing));
        server.run(("ACL", "SETUSER", "app", "reset", "resetchannels", "on", ">secret", given));
        let output = batchlock(&as_user(&server.url()), "check").output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    assert!(check_without("").0 && rights.len() > 20);
    for right in &rights {
        let (is_sound, text) = check_without(right);
        let named =
            rights.iter().filter(|it| text.split([' ', ',', '\n']).any(|word| word == **it));
        let named = Vec::from_iter(named.filter(|it| *it == right || !it.starts_with('&')));
        assert!(!is_sound && named == [right], "without {right}:\n{text}");
    }
}

#[test]
fn replicas_that_are_too_few_and_a_sentinel_that_may_not_tell_are_named() {
    let set = SentinelSet::with("user watcher on >secret -@all +sentinel");
    let text = exits(0, &mut batchlock(&set.url(), "check --min-replicas 1"));
    assert_has(&text, &[r#"Sentinels call "main""#]);
    assert!(warnings(0, &set.url(), "").is_empty());
    assert_has(&warnings(69, &set.url(), "--min-replicas 2").concat(), &["set min_replicas to 1"]);
    let watcher = set.url() + "?sentinel_user=watcher&sentinel_pass=secret";
    let found = warnings(1, &watcher, "--min-replicas 1");
    assert_eq!(found.len(), set.sentinels.len());
    assert_has(&found[0], &["+subscribe &+promoted-slave &+switch-master"]);
}

#[test]
fn a_replica_or_a_sharding_proxy_cannot_be_used() {
    let (primary, proxy) = (Server::start(), testkit::Twemproxy::start());
    let replica = Server::replica_of(primary.port());
    assert_has(&exits(69, &mut batchlock(&replica.url(), "check")), &["is a replica"]);
    assert_has(&exits(69, &mut batchlock(&proxy.url(), "check")), &["sharding proxy"]);
}

#[cfg(feature = "tls")]
#[test]
fn an_unverified_certificate_is_named_and_the_tls_options_mend_that() {
    let (folder, port) = (tempfile::tempdir().unwrap(), testkit::Port::reserve());
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let [cert, key] = [("cert", made.cert.pem()), ("key", made.signing_key.serialize_pem())].map(
        |(name, pem)| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).display().to_string()
        },
    );
    let files = format!("tls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}");
    let _server = Server::with(&format!("tls-port {}\n{files}", port.number));
    let (url, identity) = (
        format!("rediss://127.0.0.1:{}", port.number),
        format!("--tls-cert {cert} --tls-key {key}"),
    );
    assert_has(
        &warnings(1, &format!("{url}#insecure"), &identity).concat(),
        &["not verified", "tls_roots"],
    );
    let trust = format!("{identity} --tls-roots {cert} --tls-server-name localhost");
    assert!(warnings(0, &url, &trust).is_empty());
    assert_has(&exits(2, &mut batchlock(&url, "check --tls-roots /no/such")), &["cannot read"]);
}
