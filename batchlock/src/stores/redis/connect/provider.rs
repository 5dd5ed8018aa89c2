//! Runs a user's credentials provider where it cannot delay the driver.
//!
//! Each request for a login has its own thread, so one that blocks delays no other. The threads
//! share one runtime, which lasts as long as the locker. So the provider can keep connections and
//! tasks from one request to the next.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::login::Login;
use crate::protocol::{Error, Result};
use crate::support::thread;

type Provide = dyn Fn() -> BoxFuture<'static, Result<Login>> + Send + Sync;
type Ask = oneshot::Sender<Result<Login>>;

/// A user's provider. It can only panic on its own threads, so no caller sees it in a broken state.
#[derive(Clone)]
pub(crate) struct Provider(Arc<AssertUnwindSafe<Box<Provide>>>);

/// A handle to the provider's thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct ProviderThread(mpsc::UnboundedSender<Ask>);

impl Provider {
    pub(crate) fn new<F, E>(provide: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Display,
    {
        Self(Arc::new(AssertUnwindSafe(Box::new(move || {
            let asked = provide();
            Box::pin(async {
                let (username, password) =
                    asked.await.map_err(|error| failure(format_args!("failed: {error}")))?;
                Ok(Login { username, password })
            })
        }))))
    }

    pub(crate) fn start(self) -> Result<ProviderThread> {
        let (asks, incoming) = mpsc::unbounded_channel();
        thread::spawn("batchlock-login", self.serve(incoming))
            .map_err(|error| failure(format_args!("cannot be given a thread: {error}")))?;
        Ok(ProviderThread(asks))
    }

    async fn serve(self, mut incoming: mpsc::UnboundedReceiver<Ask>) {
        let mut running = JoinSet::new();
        while let Some(mut ask) = incoming.recv().await {
            let provide = self.0.clone();
            running.spawn_blocking(move || {
                Handle::current().block_on(async {
                    tokio::select! {
                        biased;
                        () = ask.closed() => {}
                        login = async { provide.0().await } => drop(ask.send(login)),
                    }
                });
            });
            while running.try_join_next().is_some() {}
        }
        // The providers that are still running would panic on their timers if the runtime ended
        // first.
        while running.join_next().await.is_some() {}
    }
}

impl ProviderThread {
    pub(super) async fn ask(&self, limit: Duration) -> Result<Login> {
        let (ask, answer) = oneshot::channel();
        let _ = self.0.send(ask);
        match tokio::time::timeout(limit, answer).await {
            Ok(login) => login.unwrap_or_else(|_| Err(failure("panicked"))),
            Err(_) => Err(failure(format_args!("gave no answer within {limit:?}"))),
        }
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").finish_non_exhaustive()
    }
}

fn failure(what: impl Display) -> Error {
    Error::unavailable(format_args!("the credentials provider {what}"))
}
