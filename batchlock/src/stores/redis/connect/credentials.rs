//! Where the login for each new connection comes from.

use std::time::Duration;

use super::login::Login;
use super::provider::ProviderThread;
use crate::protocol::{Error, Fault, Result};

#[derive(Clone)]
pub(crate) enum Credentials {
    Fixed(Login),
    Provided(ProviderThread),
}

impl Credentials {
    pub(super) async fn login(&self, limit: Duration) -> Result<Login, Fault> {
        match self {
            Self::Fixed(login) => Ok(login.clone()),
            Self::Provided(provider) => provider.ask(limit).await.map_err(Fault::NotRun),
        }
    }

    /// The fault for a login that was refused. A provider's token may just have expired, so its
    /// next one is worth trying.
    pub(crate) fn refused(&self, error: Error) -> Fault {
        match self {
            Self::Fixed(_) => Fault::Rejected(error),
            Self::Provided(_) => Fault::NotRun(error),
        }
    }
}
