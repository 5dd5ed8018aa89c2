//! TLS, with its own crypto provider so that the program need not install one.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore};

use super::address::Address;
use super::options::TlsOptions;
use super::trust::{Roots, Trust};
use crate::protocol::{Error, Result};
use crate::support::RoamingSocket;

const OLD_VERSION: &str = "the certificate is X.509 version 1, and only version 3 can be verified; \
                           issue it again with a subjectAltName";

#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    /// The name to verify, in place of each server's host.
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    pub(crate) fn new(options: &TlsOptions) -> Result<Self> {
        let crypto = Arc::new(aws_lc_rs::default_provider());
        let roots = (!options.is_insecure).then(|| read_roots(options, &crypto)).transpose()?;
        let trust = Trust { roots, algorithms: crypto.signature_verification_algorithms };
        let config = ClientConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .map_err(Error::invalid)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(trust));
        let config = match &options.identity {
            None => config.with_no_client_auth(),
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| Error::invalid("tls_identity needs a private key in PEM form"))?;
                config
                    .with_client_auth_cert(read_certificates(chain, "tls_identity")?, key)
                    .map_err(|error| match is_old_version(&error) {
                        true => Error::invalid(format_args!("tls_identity: {OLD_VERSION}")),
                        false => Error::invalid(format_args!("tls_identity: {error}")),
                    })?
            }
        };
        let server_name = options.server_name.clone().map(ServerName::try_from).transpose();
        let server_name = server_name.map_err(|_| {
            Error::invalid("tls_server_name needs a host name or an IP address, with no port")
        })?;
        Ok(Self { connector: Arc::new(config).into(), server_name })
    }

    pub(crate) async fn wrap(
        &self,
        host: &str,
        stream: RoamingSocket<TcpStream>,
    ) -> io::Result<TlsStream<RoamingSocket<TcpStream>>> {
        let name = self.server_name.clone().map_or_else(|| host.to_owned().try_into(), Ok);
        self.connector.connect(name.map_err(io::Error::other)?, stream).await
    }
}

/// What to tell the user, if `error` is TLS's own and not the network's.
pub(super) fn refusal(address: &Address, error: &io::Error) -> Option<Error> {
    let fix = match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => "give tls_server_name a name in the certificate's subjectAltName, or use tls_insecure",
        cause if is_old_version(cause) => OLD_VERSION,
        rustls::Error::InvalidCertificate(_) => {
            "the certificate must be in date, and it or its issuer's be given to tls_roots"
        }
        rustls::Error::AlertReceived(_) => {
            "if the server wants a client certificate, give tls_identity one that it trusts"
        }
        _ => "check that this is the server's TLS port",
    };
    Some(Error::rejected(format_args!("TLS with {address} failed: {error}; {fix}")))
}

/// rustls passes this error on from webpki, and does not export its type.
fn is_old_version(error: &rustls::Error) -> bool {
    matches!(error, rustls::Error::InvalidCertificate(CertificateError::Other(cause))
        if cause.to_string().contains("UnsupportedCertVersion"))
}

fn read_roots(options: &TlsOptions, crypto: &Arc<CryptoProvider>) -> Result<Roots> {
    let certificates = match &options.roots {
        Some(pem) => read_certificates(pem, "tls_roots")?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates.iter().cloned());
    let verifier =
        WebPkiServerVerifier::builder_with_provider(store.into(), crypto.clone()).build().map_err(
            |_| Error::invalid("no usable root certificate was found; pass one to tls_roots"),
        )?;
    Ok(Roots { verifier, certificates })
}

fn read_certificates(pem: &[u8], option: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let found = certificates.ok().filter(|certificates| !certificates.is_empty());
    found.ok_or_else(|| Error::invalid(format_args!("{option} needs certificates in PEM form")))
}
