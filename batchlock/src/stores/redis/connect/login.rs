//! A username and a password.

use std::fmt;

use redis::Cmd;

use super::address::Address;
use crate::protocol::Error;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Login {
    pub(crate) username: String,
    pub(crate) password: String,
}

impl Login {
    pub(super) fn command(&self) -> Option<Cmd> {
        let username = Some(&self.username).filter(|name| !name.is_empty());
        let is_needed = username.is_some() || !self.password.is_empty();
        is_needed.then(|| redis::cmd("AUTH").arg(username).arg(&self.password).take())
    }

    /// The error for a refused login. It does not quote the username, which may be a password in
    /// the wrong place.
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
