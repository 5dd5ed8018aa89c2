//! The *greeting* is the first exchange on every connection: the login, the database, and what the
//! server is.
//!
//! The `redis` crate's own handshake hides the codes of its replies, so it cannot tell a full or
//! busy server from a wrong password. `HELLO` gives the server's role, and unlike `ROLE` it needs
//! no right.

use std::collections::HashMap;

use redis::{Cmd, ServerError, Value};

use super::address::Address;
use super::credentials::Credentials;
use super::login::Login;
use super::replies::{self, Meaning};
use super::socket::{Socket, pipeline};
use crate::protocol::{Error, Fault, Result};

#[derive(Clone)]
pub(crate) struct Greeting {
    pub(crate) credentials: Credentials,
    pub(crate) database: u32,
    /// If this is false, the server must be a primary or a cluster's node.
    pub(crate) is_for_sentinels: bool,
}

struct Heard {
    /// The replies to `AUTH`, `SELECT` and `HELLO`, for each that was sent and answered.
    replies: [Option<Value>; 3],
    end: Result<(), Fault>,
}

/// A server's reply to `HELLO`. A proxy's may be empty.
struct Hello(HashMap<String, Value>);

/// Sends `HELLO`, which any server answers even before a login.
pub(crate) async fn say_hello(mut socket: Socket<'_>) -> Result<(), Fault> {
    socket.ask(&pipeline([hello()])).await.map(drop)
}

pub(crate) fn hello() -> Cmd {
    redis::cmd("HELLO").arg(2).take()
}

pub(crate) fn version_in_hello(reply: &Value) -> Option<String> {
    redis::from_redis_value_ref(Hello::read(Some(reply)).0.get("version")?).ok()
}

impl Greeting {
    pub(super) async fn give(&self, socket: &mut Socket<'_>, login: &Login) -> Result<(), Fault> {
        let (address, mut heard) = (socket.address, self.exchange(socket, login).await);
        // Some servers that are not Redis have passwords, but no users.
        let wants_no_user = |it: &ServerError| replies::details(it).starts_with("wrong number");
        if heard.errors()[0].is_some_and(wants_no_user) {
            let password_only = Login { username: String::new(), ..login.clone() };
            heard = self.exchange(socket, &password_only).await;
        }
        for error in heard.errors().into_iter().flatten() {
            if matches!(replies::meaning(error), Meaning::Later | Meaning::Protected) {
                return Err(replies::discreet_fault(address, error));
            }
        }
        let hello = Hello::read(heard.replies[2].as_ref());
        match heard.errors() {
            [Some(_), ..] => Err(self.credentials.refused(login.refusal(address))),
            [_, Some(error), _] => Err(self.bad_database(address, error, &hello)),
            _ if self.is_for_sentinels => heard.end,
            _ => heard.end.and_then(|()| hello.check_role(address)),
        }
    }

    async fn exchange(&self, socket: &mut Socket<'_>, login: &Login) -> Heard {
        let select = (self.database != 0).then(|| redis::cmd("SELECT").arg(self.database).take());
        let (commands, mut replies) = ([login.command(), select, Some(hello())], Vec::new());
        let end =
            socket.ask_into(&pipeline(commands.iter().flatten().cloned()), &mut replies).await;
        let mut replies = replies.into_iter();
        Heard { replies: commands.map(|command| command.and_then(|_| replies.next())), end }
    }

    fn bad_database(&self, address: &Address, error: &ServerError, hello: &Hello) -> Fault {
        if replies::meaning(error) == Meaning::NeedsLogin {
            return replies::fault(address, error);
        }
        let cause = match hello.says("mode", "cluster") && error.code() != "NOPERM" {
            true => "a cluster has only database 0, unless it runs Valkey 9 or later with more \
                     cluster-databases; take the number out of the URL"
                .to_owned(),
            false => replies::quote(error),
        };
        let database = self.database;
        Fault::Rejected(Error::rejected(format_args!(
            "{address} refused database {database}: {cause}"
        )))
    }
}

impl Heard {
    fn errors(&self) -> [Option<&ServerError>; 3] {
        self.replies.each_ref().map(|reply| reply.as_ref().and_then(replies::error_of))
    }
}

impl Hello {
    fn read(reply: Option<&Value>) -> Self {
        Self(reply.and_then(|it| redis::from_redis_value_ref(it).ok()).unwrap_or_default())
    }

    fn says(&self, field: &str, text: &str) -> bool {
        matches!(self.0.get(field), Some(Value::BulkString(it)) if it == text.as_bytes())
    }

    /// Refuses a Sentinel or a replica. A replica answers reads and may even accept writes. A
    /// cluster's replica only redirects, so it is allowed.
    fn check_role(&self, address: &Address) -> Result<(), Fault> {
        if self.says("mode", "sentinel") {
            return Err(Fault::Rejected(Error::rejected(format_args!(
                "{address} is a Sentinel; write redis+sentinel://{address}/name"
            ))));
        }
        let is_replica = self.says("role", "replica") || self.says("role", "slave");
        if is_replica && !self.says("mode", "cluster") {
            return Err(Fault::NotRun(Error::rejected(format_args!(
                "{address} is a replica (READONLY), and only a primary can keep locks"
            ))));
        }
        Ok(())
    }
}
