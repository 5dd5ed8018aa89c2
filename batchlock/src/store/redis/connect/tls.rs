//! TLS, with its own crypto provider so that the program need not install one.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::dial::Stream;
use super::options::Certificates;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Tls(TlsConnector);

impl Tls {
    pub(crate) fn new(certificates: &Certificates) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &certificates.roots {
            Some(pem) => read_certificates(pem, "tls_roots")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(Error::invalid(
                "no usable root certificate was found; pass one to tls_roots",
            ));
        }
        let config =
            ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(Error::invalid)?
                .with_root_certificates(roots);
        let config = match &certificates.identity {
            None => config.with_no_client_auth(),
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| Error::invalid("tls_identity needs a private key in PEM form"))?;
                config
                    .with_client_auth_cert(read_certificates(chain, "tls_identity")?, key)
                    .map_err(|error| Error::invalid(format_args!("tls_identity: {error}")))?
            }
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub(crate) async fn wrap(&self, host: &str, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.0.connect(name, stream).await?))
    }
}

fn read_certificates(pem: &[u8], option: &str) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let found = certificates.ok().filter(|certificates| !certificates.is_empty());
    found.ok_or_else(|| Error::invalid(format_args!("{option} needs certificates in PEM form")))
}
