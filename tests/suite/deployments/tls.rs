use std::process::Command;

use batchlock::ErrorKind::{InvalidInput, Rejected};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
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

#[tokio::test]
async fn roots_and_client_certificates() {
    let (authority, folder, port) =
        (Authority::new(), tempfile::tempdir().unwrap(), Port::reserve());
    let (roots, (certificate, key)) = (authority.0.pem(), authority.issue());
    let mut config = format!("tls-port {}\ntls-auth-clients no", port.number);
    for (name, pem) in [("ca-cert", &roots), ("cert", &certificate), ("key", &key)] {
        std::fs::write(folder.path().join(name), pem).unwrap();
        config += &format!("\ntls-{name}-file {:?}", folder.path().join(name));
    }
    let (server, url) = (Server::with(&config), format!("rediss://localhost:{}", port.number));
    let trusting = || builder().tls_roots(roots.clone());

    let (one, other) =
        (trusting().connect(&url).await.unwrap(), trusting().connect(&url).await.unwrap());
    let guard = one.lock(["a"]).await.unwrap();
    let waiter = enqueue(&other, other.lock(["a"])).await;
    eventually("it listens over TLS", || subscribers(&server) == 1).await;
    drop(guard);
    soon(waiter).await.unwrap().unwrap().release().await.unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
    command.args([&url, "return"]).env("SSL_CERT_FILE", folder.path().join("ca-cert"));
    assert!(Process::spawn(&mut command).wait().success(), "the system's roots are the default");

    let stranger = builder().tls_roots(Authority::new().0.pem());
    assert_fails(stranger.connect(&url).await, Rejected, "certificate");
    assert_fails(
        trusting().connect(url.replace("localhost", "127.0.0.1")).await,
        Rejected,
        "certificate",
    );

    server.run(("CONFIG", "SET", "tls-auth-clients", "yes"));
    trusting().connect(&url).await.unwrap_err();
    let (certificate, key) = authority.issue();
    trusting().tls_identity(certificate, key).connect(&url).await.unwrap();
}

#[test]
fn bad_certificates_are_refused_at_once() {
    let roots = Authority::new().0.pem();
    assert_fails(
        builder().tls_roots("junk").connect_lazy("rediss://localhost"),
        InvalidInput,
        "PEM",
    );
    let no_key = builder().tls_roots(roots.clone()).tls_identity(roots.clone(), "junk");
    assert_fails(no_key.connect_lazy("rediss://localhost"), InvalidInput, "private key");
    assert_fails(
        builder().tls_roots(roots).connect_lazy("redis://localhost"),
        InvalidInput,
        "rediss",
    );
}
