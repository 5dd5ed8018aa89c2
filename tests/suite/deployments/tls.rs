use std::process::Command;

use batchlock::ErrorKind::{InvalidInput, Rejected};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use testkit::{Port, Process, Server, eventually, soon};

use crate::support::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate for localhost, and its key.
    fn issue(&self) -> (String, String) {
        let (key, params) =
            (KeyPair::generate().unwrap(), CertificateParams::new(["localhost".into()]).unwrap());
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }
}

/// A certificate that is its own authority, as `openssl req -x509` makes it, and its key.
fn self_signed(names: &[&str], change: impl FnOnce(&mut CertificateParams)) -> (String, String) {
    let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
    let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::new(names).unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    change(&mut params);
    (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

struct TlsServer {
    server: Server,
    url: String,
    folder: TempDir,
    _port: Port,
}

impl TlsServer {
    fn with(roots: &str, (certificate, key): &(String, String), config: &str) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
        let mut config = format!("tls-port {}\ntls-auth-clients no\n{config}", port.number);
        for (name, pem) in [("ca-cert", roots), ("cert", certificate), ("key", key)] {
            std::fs::write(folder.path().join(name), pem).unwrap();
            config += &format!("\ntls-{name}-file {:?}", folder.path().join(name));
        }
        let url = format!("rediss://localhost:{}", port.number);
        Self { server: Server::with(&config), url, folder, _port: port }
    }
}

#[tokio::test]
async fn roots_are_the_systems_or_those_given() {
    let authority = Authority::new();
    let roots = authority.0.pem();
    let TlsServer { server, url, folder, .. } = &TlsServer::with(&roots, &authority.issue(), "");
    let trusting = || builder().tls_roots(roots.clone());

    let (one, other) =
        (trusting().connect(url).await.unwrap(), trusting().connect(url).await.unwrap());
    let guard = one.lock(["a"]).await.unwrap();
    let waiter = enqueue(&other, other.lock(["a"])).await;
    eventually("it listens over TLS", || subscribers(server) == 1).await;
    drop(guard);
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
    command.args([url, "return"]).env("SSL_CERT_FILE", folder.path().join("ca-cert"));
    assert!(Process::spawn(&mut command).wait().success(), "the system's roots are the default");

    let stranger = builder().tls_roots(Authority::new().0.pem());
    assert_fails(stranger.connect(url).await, Rejected, "certificate");
    assert_fails(
        trusting().connect(url.replace("localhost", "127.0.0.1")).await,
        Rejected,
        "tls_server_name",
    );
}

#[tokio::test]
async fn a_missing_or_strange_client_certificate_is_named() {
    let authority = Authority::new();
    let trusting = || builder().tls_roots(authority.0.pem());
    let showing = |(certificate, key)| trusting().tls_identity(certificate, key);
    for version in ["TLSv1.2", "TLSv1.3"] {
        let config = format!("tls-auth-clients yes\ntls-protocols {version}");
        let tls = TlsServer::with(&authority.0.pem(), &authority.issue(), &config);
        // The server's reason races with its hanging up.
        for _ in 0..20 {
            assert_fails(trusting().connect(&tls.url).await, Rejected, "tls_identity");
        }
        let stranger = showing(Authority::new().issue());
        assert_fails(stranger.connect(&tls.url).await, Rejected, "tls_identity");
        showing(authority.issue()).connect(&tls.url).await.unwrap();
    }
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_as_itself_while_its_name_and_dates_fit() {
    let try_own = async |own: (String, String), host| {
        let tls = TlsServer::with(&own.0, &own, "");
        let another = builder().tls_roots(self_signed(&["localhost"], |_| ()).0);
        assert_fails(another.connect(&tls.url).await, Rejected, "tls_roots");
        builder().tls_roots(own.0).connect(tls.url.replace("localhost", host)).await
    };
    let usual = || self_signed(&["localhost"], |_| ());
    try_own(usual(), "localhost").await.unwrap();
    assert_fails(try_own(usual(), "127.0.0.1").await, Rejected, "tls_server_name");
    assert_fails(try_own(self_signed(&[], |_| ()), "localhost").await, Rejected, "subjectAltName");
    let expired = self_signed(&["localhost"], |it| it.not_after = rcgen::date_time_ymd(2020, 1, 1));
    assert_fails(try_own(expired, "localhost").await, Rejected, "expired");
}

#[tokio::test]
async fn a_certificate_is_taken_on_trust_only_when_that_is_asked_for() {
    let own = self_signed(&["elsewhere"], |_| ());
    let TlsServer { url, .. } = &TlsServer::with(&own.0, &own, "");
    for end in ["#insecure", "/0#insecure\n", "?ssl_cert_reqs=none", "/?ssl_cert_reqs=CERT_NONE"] {
        connect(format!("{url}{end}")).await;
    }
    builder().tls_insecure().connect(url).await.unwrap();
    for end in ["", "?ssl_cert_reqs=required"] {
        let careful = builder().tls_roots(Authority::new().0.pem());
        assert_fails(careful.connect(format!("{url}{end}")).await, Rejected, "certificate");
    }
}

#[tokio::test]
async fn a_cluster_that_announces_addresses_is_checked_against_one_name() {
    let authority = Authority::new();
    let config = "cluster-enabled yes\ntls-cluster yes\ncluster-announce-ip 127.0.0.1";
    let TlsServer { server, url, .. } =
        &TlsServer::with(&authority.0.pem(), &authority.issue(), config);
    server.serve_every_slot();
    let trusting = || builder().tls_roots(authority.0.pem());
    let locker = trusting().tls_server_name("localhost").connect(url).await.unwrap();
    locker.lock(numbered(5)).await.unwrap().release().await.unwrap();
    for wrong in [trusting(), trusting().tls_server_name("elsewhere")] {
        assert_fails(wrong.connect(url).await, Rejected, "tls_server_name");
    }
}

#[test]
fn bad_certificates_are_refused_at_once() {
    let roots = Authority::new().0.pem();
    assert_fails(
        builder().tls_roots("junk").connect_lazy("rediss://localhost"),
        InvalidInput,
        "PEM",
    );
    let with_port = builder().tls_roots(roots.clone()).tls_server_name("localhost:6379");
    assert_fails(with_port.connect_lazy("rediss://localhost"), InvalidInput, "no port");
    let no_key = builder().tls_roots(roots.clone()).tls_identity(roots.clone(), "junk");
    assert_fails(no_key.connect_lazy("rediss://localhost"), InvalidInput, "private key");
    assert_fails(
        builder().tls_roots(roots).connect_lazy("redis://localhost"),
        InvalidInput,
        "rediss",
    );
}

/// `openssl x509 -req` made such certificates until OpenSSL 3.2. The file has its key too.
const VERSION_1: &str = include_str!("x509-version-1.pem");

#[tokio::test]
async fn a_version_1_certificate_works_unverified_and_is_otherwise_named() {
    for version in ["TLSv1.2", "TLSv1.3"] {
        let (own, config) =
            ((VERSION_1.into(), VERSION_1.into()), format!("tls-protocols {version}"));
        let TlsServer { url, .. } = &TlsServer::with(VERSION_1, &own, &config);
        connect(format!("{url}#insecure")).await;
        assert_fails(builder().tls_roots(VERSION_1).connect(url).await, Rejected, "version 1");
        let client = builder().tls_insecure().tls_identity(VERSION_1, VERSION_1);
        assert_fails(client.connect_lazy(url), InvalidInput, "version 1");
    }
}
