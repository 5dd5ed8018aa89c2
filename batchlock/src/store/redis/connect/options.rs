//! The builder's settings that only Redis needs.

use super::url::Login;

#[derive(Clone, Debug, Default)]
pub(crate) struct ConnectOptions {
    pub(crate) min_replicas: u32,
    pub(crate) login: Option<Login>,
    pub(crate) sentinel_login: Option<Login>,
    #[cfg(feature = "tls")]
    pub(crate) certificates: Certificates,
}

#[cfg(feature = "tls")]
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Certificates {
    pub(crate) roots: Option<Vec<u8>>,
    /// A certificate chain and its private key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[cfg(feature = "tls")]
impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Certificates").finish_non_exhaustive()
    }
}
