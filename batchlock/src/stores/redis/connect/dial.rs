//! Opens connections and greets them, each within a time limit.

use std::ops::Range;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use redis::aio::MultiplexedConnection;
#[cfg(feature = "sentinel")]
use redis::aio::PubSub;
use redis::{AsyncConnectionConfig, Cmd, RedisConnectionInfo, Value};

use super::address::Address;
use super::greeting::Greeting;
use super::roster::Roster;
use super::socket::{Connector, Socket, failed, pipeline};
use crate::protocol::{Error, Fault, Result, since_1970};
use crate::support::Roaming;

#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) connector: Connector,
    pub(crate) greeting: Greeting,
    pub(crate) response_timeout: Duration,
    /// Set if the server is a member of a quorum.
    pub(crate) roster: Option<Roster>,
    pub(crate) roaming: Roaming,
}

impl Dialer {
    /// Returns a connection, and the future that runs it until it ends.
    pub(crate) async fn connect(
        &self,
        address: &Address,
    ) -> Result<(MultiplexedConnection, BoxFuture<'static, ()>), Fault> {
        let connecting = self.dial(address, |mut socket| async move {
            if let Some(roster) = &self.roster {
                roster.call(&mut socket).await?;
            }
            let (info, config) = (no_handshake(), AsyncConnectionConfig::new());
            let config = config.set_response_timeout(None);
            let opening = MultiplexedConnection::new_with_config(&info, socket.stream, config);
            let (connection, run) = opening.await.map_err(|error| failed(address, &error))?;
            Ok((connection, Box::pin(run) as _))
        });
        match connecting.await {
            // The other servers carry on without this one. As a rejection, this would make every
            // call dial it again.
            Err(Fault::Rejected(error)) if self.roster.is_some() => Err(Fault::Unreachable(error)),
            result => result,
        }
    }

    /// Sends `commands` on a connection of their own. A reply may be an error.
    pub(crate) async fn ask(
        &self,
        address: &Address,
        commands: impl IntoIterator<Item = Cmd>,
    ) -> Result<Vec<Value>, Fault> {
        let commands = &pipeline(commands);
        self.dial(address, |mut socket| async move { socket.ask(commands).await }).await
    }

    /// Sends one command on a connection of its own. Also returns its round trip, without the time
    /// to connect, as two times since 1970.
    pub(crate) async fn ask_timed(
        &self,
        address: &Address,
        command: Cmd,
    ) -> Result<(Value, Range<Duration>), Fault> {
        self.dial(address, |mut socket| async move {
            let sent = since_1970();
            let reply = socket.ask(&pipeline([command])).await?.pop().unwrap_or_default();
            Ok((reply, sent..since_1970()))
        })
        .await
    }

    /// Subscribes to one channel, and returns its messages. Unlike `subscribe`,
    /// this spawns no task, so whoever polls the messages reads the socket.
    pub(crate) async fn listen(
        &self,
        address: &Address,
        channel: &str,
    ) -> Result<BoxStream<'static, Value>, Fault> {
        self.dial(address, |socket| async move {
            let mut replies = socket.into_replies(redis::cmd("SUBSCRIBE").arg(channel)).await;
            match replies.next().await {
                Some(Value::Array(_)) => Ok(replies),
                _ => Err(failed(address, &"it refused the subscription")),
            }
        })
        .await
    }

    #[cfg(feature = "sentinel")]
    pub(crate) async fn subscribe(
        &self,
        address: &Address,
        channels: &[&str],
    ) -> Result<PubSub, Fault> {
        self.dial(address, |Socket { stream, .. }| async move {
            let failed = |error| failed(address, &error);
            let mut pubsub = PubSub::new(&no_handshake(), stream).await.map_err(failed)?;
            for channel in channels {
                pubsub.subscribe(channel).await.map_err(failed)?;
            }
            Ok(pubsub)
        })
        .await
    }

    /// Runs `talk` on a socket that has not been greeted, so no credentials provider is asked.
    pub(crate) async fn knock<'a, T, F: Future<Output = Result<T, Fault>>>(
        &self,
        address: &'a Address,
        talk: impl Fn(Socket<'a>) -> F,
    ) -> Result<T, Fault> {
        self.in_time(address, self.connector.open(address, self.limit(), talk)).await
    }

    async fn dial<'a, T, F: Future<Output = Result<T, Fault>>>(
        &self,
        address: &'a Address,
        talk: impl FnOnce(Socket<'a>) -> F,
    ) -> Result<T, Fault> {
        let login = &self.greeting.credentials.login(self.limit()).await?;
        let greet = |mut socket| async move {
            self.greeting.give(&mut socket, login).await.map(|()| socket)
        };
        let greeted = self.connector.open(address, self.limit(), greet);
        self.in_time(address, async { talk(greeted.await?).await }).await
    }

    async fn in_time<T>(
        &self,
        address: &Address,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let limit = self.limit();
        let silence = || format!("no answer from {address} within {limit:?}");
        let result = tokio::time::timeout(limit, work).await;
        result.unwrap_or_else(|_| Err(Fault::Unreachable(Error::unavailable(silence()))))
    }

    /// The limit for one dial. It is half the response timeout, which leaves time to try again.
    fn limit(&self) -> Duration {
        self.response_timeout / 2
    }
}

fn no_handshake() -> RedisConnectionInfo {
    RedisConnectionInfo::default().set_skip_set_lib_name()
}
