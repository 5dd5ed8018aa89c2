//! The builder's settings that only Redis needs.

use std::fmt;

use super::login::Login;
use super::provider::Provider;

#[derive(Clone, Debug, Default)]
pub(crate) struct ConnectOptions {
    pub(crate) min_replicas: u32,
    /// A provider takes precedence over `login`, which takes precedence over the URL's login.
    pub(crate) provider: Option<Provider>,
    pub(crate) login: Option<Login>,
    pub(crate) sentinel_login: Option<Login>,
    pub(crate) tls: TlsOptions,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsOptions {
    pub(crate) roots: Option<Vec<u8>>,
    /// A certificate chain and its private key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
    pub(crate) server_name: Option<String>,
    pub(crate) is_insecure: bool,
}

impl fmt::Debug for TlsOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsOptions")
            .field("server_name", &self.server_name)
            .field("is_insecure", &self.is_insecure)
            .finish_non_exhaustive()
    }
}

#[cfg(not(all(feature = "cluster", feature = "sentinel", feature = "tls")))]
pub(crate) fn needs_feature(name: &str) -> crate::protocol::Error {
    crate::protocol::Error::invalid(format_args!(
        "this URL needs batchlock's {name:?} feature; turn it on in Cargo.toml"
    ))
}
