//! Opens sockets, and sends commands on one before it is shared. The `redis` crate could open them,
//! but it would not let this crate see a connection end, or end one.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, FuturesUnordered, unfold};
use redis::{Cmd, Pipeline, Value};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, lookup_host};

use super::address::Address;
use super::options::TlsOptions;
use crate::protocol::{Error, Fault, Result};
use crate::support::RoamingSocket;

/// Keepalive finds a dead subscription, which sends nothing and so would never notice by itself.
const KEEPALIVE: socket2::TcpKeepalive =
    socket2::TcpKeepalive::new().with_time(Duration::from_secs(15));
/// How long one of a host's addresses is tried alone, before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub(crate) struct Connector {
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Tls>,
}

pub(crate) struct Socket<'a> {
    pub(super) address: &'a Address,
    pub(super) stream: Box<dyn Stream>,
}

pub(crate) fn pipeline(commands: impl IntoIterator<Item = Cmd>) -> Pipeline {
    let mut pipeline = Pipeline::new();
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

impl Connector {
    pub(crate) fn new(tls: bool, options: &TlsOptions) -> Result<Self> {
        if !tls && *options != TlsOptions::default() {
            return Err(Error::invalid(
                "a TLS option is set, but the URL has no TLS; start it with rediss",
            ));
        }
        #[cfg(not(feature = "tls"))]
        if tls {
            return Err(super::options::needs_feature("tls"));
        }
        Ok(Self {
            #[cfg(feature = "tls")]
            tls: tls.then(|| super::tls::Tls::new(options)).transpose()?,
        })
    }

    /// Runs `greet` on a new socket. If a host has several addresses, each is tried within `limit`,
    /// and the first to be greeted wins.
    pub(super) async fn open<'a, T, F: Future<Output = Result<T, Fault>>>(
        &self,
        address: &'a Address,
        limit: Duration,
        greet: impl Fn(Socket<'a>) -> F,
    ) -> Result<T, Fault> {
        let unreachable = |error: io::Error| Fault::Unreachable(cannot_connect(address, &error));
        let (host, found) = match address {
            Address::Tcp(host, port) => (host, lookup_host((host.as_str(), *port)).await),
            #[cfg(unix)]
            Address::Unix(path) => {
                let stream = tokio::net::UnixStream::connect(path).await.map_err(unreachable)?;
                let stream = Box::new(RoamingSocket::new(stream));
                return greet(Socket { address, stream }).await;
            }
            #[cfg(not(unix))]
            Address::Unix(_) => return Err(unreachable(io::ErrorKind::Unsupported.into())),
        };
        let try_one = async |ip| {
            let stream = connect(ip).await.map_err(unreachable)?;
            let stream = self.secure(host, stream).await.map_err(|it| broken(address, &it))?;
            greet(Socket { address, stream }).await
        };
        let mut untried = Vec::from_iter(found.map_err(unreachable)?).into_iter();
        let head_start = HEAD_START.min(limit / untried.len().max(1) as u32);
        let (mut tries, mut fault) = (FuturesUnordered::new(), None);
        loop {
            tries.extend(untried.next().map(&try_one));
            tokio::select! {
                () = tokio::time::sleep(head_start), if untried.len() > 0 => {}
                result = tries.next() => match result {
                    Some(result @ (Ok(_) | Err(Fault::Rejected(_)))) => return result,
                    Some(Err(latest @ Fault::Unreachable(_))) => _ = fault.get_or_insert(latest),
                    Some(Err(latest)) => fault = Some(latest),
                    None => break,
                },
            }
        }
        Err(fault.unwrap_or_else(|| unreachable(io::ErrorKind::AddrNotAvailable.into())))
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    async fn secure(&self, host: &str, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let stream = RoamingSocket::new(stream);
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return Ok(Box::new(tls.wrap(host, stream).await?));
        }
        Ok(Box::new(stream))
    }
}

impl Socket<'_> {
    /// One reply for each command, of which any may be an error.
    pub(crate) async fn ask(&mut self, commands: &Pipeline) -> Result<Vec<Value>, Fault> {
        let mut replies = Vec::new();
        self.ask_into(commands, &mut replies).await.map(|()| replies)
    }

    /// Like [`ask`](Self::ask), but it keeps the replies that came before a fault. A server may say
    /// why it is hanging up.
    pub(super) async fn ask_into(
        &mut self,
        commands: &Pipeline,
        replies: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let Self { address, stream } = self;
        // If the write fails, a read will fail too, but only after it has returned the server's
        // reason.
        let _ = stream.write_all(&commands.get_packed_pipeline()).await.and(stream.flush().await);
        let (mut reader, mut decoder) = (BufReader::new(stream), Default::default());
        reader.fill_buf().await.map_err(|error| broken(address, &error))?;
        for _ in 0..commands.len() {
            let reply = redis::parse_redis_value_async(&mut decoder, &mut reader).await;
            replies.push(reply.map_err(|error| failed(address, &error))?);
        }
        Ok(())
    }

    /// Sends `command`, and returns all that the server says until the connection ends.
    pub(super) async fn into_replies(self, command: &Cmd) -> BoxStream<'static, Value> {
        let mut stream = self.stream;
        let _ = stream.write_all(&command.get_packed_command()).await.and(stream.flush().await);
        let read = |(mut stream, mut decoder)| async move {
            let reply = redis::parse_redis_value_async(&mut decoder, &mut stream).await.ok()?;
            Some((reply, (stream, decoder)))
        };
        unfold((stream, Default::default()), read).boxed()
    }
}

async fn connect(ip: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(ip).await?;
    stream.set_nodelay(true)?;
    socket2::SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(stream)
}

fn broken(address: &Address, error: &io::Error) -> Fault {
    #[cfg(feature = "tls")]
    if let Some(refusal) = super::tls::refusal(address, error) {
        return Fault::Rejected(refusal);
    }
    failed(address, error)
}

/// The fault for a connection that was made, but failed before it could be used.
pub(super) fn failed(address: &Address, error: &dyn Display) -> Fault {
    Fault::NotRun(cannot_connect(address, error))
}

fn cannot_connect(address: &Address, error: &dyn Display) -> Error {
    Error::unavailable(format_args!("cannot connect to {address}: {error}"))
}
