//! Opens connections. We make the socket ourselves, because only then does the `redis` crate let
//! us see a connection end, or end it.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::aio::{MultiplexedConnection, PubSub, PubSubStream};
use redis::{AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisResult, Value};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::fault;
use super::options::ConnectOptions;
use super::url::{Address, Login};
use crate::store::Fault;
use crate::{Error, Result};

/// Finds a dead subscription, which sends nothing and so would never notice.
const KEEPALIVE: socket2::TcpKeepalive =
    socket2::TcpKeepalive::new().with_time(Duration::from_secs(15));

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub(crate) struct Dialer {
    handshake: RedisConnectionInfo,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Tls>,
    pub(crate) response_timeout: Duration,
}

pub(crate) fn pipeline(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let mut pipeline = Pipeline::new();
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

impl Dialer {
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(crate) fn new(
        tls: bool,
        options: &ConnectOptions,
        response_timeout: Duration,
    ) -> Result<Self> {
        #[cfg(not(feature = "tls"))]
        if tls {
            return Err(crate::store::redis::needs_feature("tls"));
        }
        #[cfg(feature = "tls")]
        if !tls && options.certificates != Default::default() {
            return Err(Error::invalid(
                "certificates are set, but the URL has no TLS; start it with rediss",
            ));
        }
        Ok(Self {
            handshake: RedisConnectionInfo::default(),
            #[cfg(feature = "tls")]
            tls: tls.then(|| super::tls::Tls::new(&options.certificates)).transpose()?,
            response_timeout,
        })
    }

    pub(crate) fn with_login(&self, Login { username, password }: &Login, database: u32) -> Self {
        let mut handshake =
            RedisConnectionInfo::default().set_skip_set_lib_name().set_db(database.into());
        if !username.is_empty() {
            handshake = handshake.set_username(username);
        }
        if !(username.is_empty() && password.is_empty()) {
            handshake = handshake.set_password(password);
        }
        Self { handshake, ..self.clone() }
    }

    /// A connection, and the future that runs it until it ends. A server that is full accepts one
    /// all the same, which shows only if it `must_answer` first.
    pub(crate) async fn connect(
        &self,
        address: &Address,
        must_answer: bool,
    ) -> Result<(MultiplexedConnection, BoxFuture<'static, ()>), Fault> {
        self.dial(address, |stream| async move {
            let (mut connection, mut run) = self.multiplex(stream).await?;
            if must_answer {
                // Twice, since the first reply may be the server's farewell.
                let pings = pipeline([redis::cmd("PING"), redis::cmd("PING")]);
                tokio::select! {
                    () = &mut run => return Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
                    replies = connection.send_packed_commands(&pings, 0, 2) => replies?,
                };
            }
            Ok((connection, run))
        })
        .await
    }

    /// Sends `commands` on a connection of their own. A reply may be an error.
    pub(crate) async fn ask(
        &self,
        address: &Address,
        commands: impl IntoIterator<Item = Cmd>,
    ) -> Result<Vec<Value>, Fault> {
        let pipeline = &pipeline(commands);
        self.dial(address, |stream| async move {
            let (mut connection, run) = self.multiplex(stream).await?;
            let _running = AbortOnDropHandle::new(tokio::spawn(run));
            connection.send_packed_commands(pipeline, 0, pipeline.len()).await
        })
        .await
    }

    pub(crate) async fn subscribe(
        &self,
        address: &Address,
        channels: &[&str],
    ) -> Result<PubSubStream, Fault> {
        self.dial(address, |stream| async move {
            let mut pubsub = PubSub::new(&self.handshake, stream).await?;
            for channel in channels {
                pubsub.subscribe(channel).await?;
            }
            Ok(pubsub.into_on_message())
        })
        .await
    }

    async fn multiplex(
        &self,
        stream: Box<dyn Stream>,
    ) -> RedisResult<(MultiplexedConnection, BoxFuture<'static, ()>)> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, run) =
            MultiplexedConnection::new_with_config(&self.handshake, stream, config).await?;
        Ok((connection, Box::pin(run)))
    }

    /// Opens a socket and runs `talk` on it, within half the response timeout, which leaves time
    /// to try again.
    async fn dial<T, F>(
        &self,
        address: &Address,
        talk: impl FnOnce(Box<dyn Stream>) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let limit = self.response_timeout / 2;
        let dial = async {
            let stream =
                self.open(address).await.map_err(|error| fault::of_opening(address, &error))?;
            talk(stream).await.map_err(|error| fault::of_handshake(address, &error))
        };
        let silence = |_| {
            Fault::NotRun(Error::unavailable(format_args!(
                "no answer from {address} within {limit:?}"
            )))
        };
        tokio::time::timeout(limit, dial).await.map_err(silence)?
    }

    async fn open(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let (host, port) = match address {
            Address::Tcp(host, port) => (host.as_str(), *port),
            #[cfg(unix)]
            Address::Unix(path) => {
                return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
            }
            #[cfg(not(unix))]
            Address::Unix(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        socket2::SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.wrap(host, stream).await;
        }
        Ok(Box::new(stream))
    }
}
