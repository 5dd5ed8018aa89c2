//! What connects: from a URL and a login to an open link with one server.

pub(super) mod dial;
pub(super) mod fault;
pub(super) mod link;
pub(super) mod links;
pub(super) mod options;
pub(super) mod replicas;
#[cfg(feature = "tls")]
mod tls;
pub(super) mod url;
