//! Everything between a URL and an open link to one server.

pub(super) mod address;
pub(super) mod credentials;
pub(super) mod dial;
pub(super) mod greeting;
pub(super) mod info;
pub(super) mod link;
pub(super) mod links;
pub(super) mod login;
pub(super) mod options;
pub(super) mod provider;
pub(super) mod replicas;
pub(super) mod replies;
pub(super) mod roster;
pub(super) mod socket;
#[cfg(feature = "tls")]
mod tls;
#[cfg(feature = "tls")]
mod trust;
pub(crate) mod url;
pub(super) mod visits;

pub(crate) use self::login::Login;
pub(crate) use self::options::ConnectOptions;
pub(crate) use self::provider::Provider;
