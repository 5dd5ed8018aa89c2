//! Where the login for each new connection comes from.

use std::fmt;
use std::time::Duration;

use redis::Cmd;

use super::provider::ProviderThread;
use super::url::Address;
use crate::Error;
use crate::store::Fault;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Login {
    pub(crate) username: String,
    pub(crate) password: String,
}

#[derive(Clone)]
pub(crate) enum Credentials {
    Fixed(Login),
    Provided(ProviderThread),
}

impl Login {
    pub(super) fn command(&self) -> Option<Cmd> {
        let username = Some(&self.username).filter(|name| !name.is_empty());
        let is_needed = username.is_some() || !self.password.is_empty();
        is_needed.then(|| redis::cmd("AUTH").arg(username).arg(&self.password).take())
    }

    /// It names no user, since that may be a password in the wrong place.
    pub(super) fn refusal(&self, address: &Address) -> Error {
        let hint = if self.password.is_empty() {
            "; there is only a username, so if that is the password, write :password@host"
        } else if self.password.contains(' ') || self.username.contains(' ') {
            "; after the ? of a URL a + stands for a space, so write a + there as %2B"
        } else {
            ""
        };
        Error::rejected(format_args!("{address} refused the username or password{hint}"))
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}

impl Credentials {
    pub(super) async fn login(&self, limit: Duration) -> Result<Login, Fault> {
        match self {
            Self::Fixed(login) => Ok(login.clone()),
            Self::Provided(provider) => provider.ask(limit).await.map_err(Fault::NotRun),
        }
    }

    /// A provider's token may just have expired, and its next may be good.
    pub(crate) fn refused(&self, error: Error) -> Fault {
        match self {
            Self::Fixed(_) => Fault::Rejected(error),
            Self::Provided(_) => Fault::NotRun(error),
        }
    }
}
