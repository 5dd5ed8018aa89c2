//! A socket that moves between runtimes. tokio registers a socket with one runtime, and only that
//! runtime's threads then hear of its data.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::roamer::Roamer;

tokio::task_local! {
    /// Set while a future whose socket follows the I/O is polled. TLS and the protocol lie between
    /// the two, so this cannot be an argument.
    static FOLLOWED: Arc<Roamer>;
}

/// It stays where it was opened, unless it is polled by a future that [`follow`] has wrapped.
pub(crate) struct RoamingSocket<S> {
    /// It is `None` after a move has failed, which closes it.
    stream: Option<S>,
    /// The trip on whose runtime it is registered, or `None` at home.
    trip: Option<u64>,
}

pub(crate) trait Movable: AsyncRead + AsyncWrite + Unpin + Sized {
    fn move_to_current_runtime(self) -> io::Result<Self>;
}

pub(super) fn follow<F: Future>(roamer: Arc<Roamer>, work: F) -> impl Future<Output = F::Output> {
    FOLLOWED.scope(roamer, work)
}

impl Movable for TcpStream {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

#[cfg(unix)]
impl Movable for tokio::net::UnixStream {
    fn move_to_current_runtime(self) -> io::Result<Self> {
        Self::from_std(self.into_std()?)
    }
}

impl<S: Movable> RoamingSocket<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream: Some(stream), trip: None }
    }

    /// The stream, after it has moved to where the I/O is.
    fn stream(&mut self) -> io::Result<Pin<&mut S>> {
        let news = FOLLOWED.try_with(|roamer| roamer.whereabouts_unless(self.trip));
        if let Ok(Some((trip, runtime))) = news {
            let _there = runtime.enter();
            self.stream = self.stream.take().map(S::move_to_current_runtime).transpose()?;
            self.trip = trip;
        }
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl<S: Movable> AsyncRead for RoamingSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.stream()?.poll_read(cx, buffer))?;
        let _ = FOLLOWED.try_with(|roamer| roamer.has_read.store(true, Relaxed));
        Poll::Ready(Ok(()))
    }
}

impl<S: Movable> AsyncWrite for RoamingSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}
