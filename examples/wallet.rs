//! The service that `docs/guide.md` builds. A test checks that the two have the same code.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use batchlock::{ErrorKind, Locker, locked};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

/// Stands in for a database that every instance of the service shares.
type Balances = Arc<Mutex<HashMap<u64, i64>>>;

#[locked(keys = "account:{id}")]
async fn add(balances: &Balances, id: u64, cents: i64) -> Result<(), Refusal> {
    let balance = balances.lock().await.get(&id).copied().unwrap_or(0);
    if balance + cents < 0 {
        return Err(Refusal::Overdrawn);
    }
    balances.lock().await.insert(id, balance + cents);
    Ok(())
}

#[derive(Debug)]
enum Refusal {
    Overdrawn,
    Lock(batchlock::Error),
}

impl From<batchlock::Error> for Refusal {
    fn from(error: batchlock::Error) -> Self {
        Self::Lock(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self::Lock(error) = self else {
            return (StatusCode::UNPROCESSABLE_ENTITY, "not enough money").into_response();
        };
        // The message names hosts and processes, so it goes to the log and not to the client.
        eprintln!("{error}");
        let response = match error.kind() {
            ErrorKind::Busy => (StatusCode::CONFLICT, "busy; try again"),
            ErrorKind::InvalidInput => (StatusCode::BAD_REQUEST, "a key is not valid"),
            ErrorKind::Lost => (StatusCode::INTERNAL_SERVER_ERROR, "the outcome is unknown"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "try again later"),
        };
        response.into_response()
    }
}

#[locked(keys = ["account:{from}", "account:{to}"], wait = "2s", on_cancel = finish)]
async fn transfer(
    State(balances): State<Balances>,
    Path((from, to, cents)): Path<(u64, u64, u32)>,
) -> Result<(), Refusal> {
    add(&balances, from, -i64::from(cents)).await?;
    add(&balances, to, i64::from(cents)).await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    batchlock::init(Locker::connect(setting("REDIS_URL", "memory://")).await?)?;

    let app = axum::Router::new()
        .route("/transfer/{from}/{to}/{cents}", axum::routing::post(transfer))
        .with_state(Balances::new(Mutex::new([(1, 1000)].into())));
    let address = format!("127.0.0.1:{}", setting("PORT", "3000"));
    let listener = tokio::net::TcpListener::bind(address).await?;
    let mut sigterm = signal(SignalKind::terminate())?;
    println!("Listening on {}", listener.local_addr()?);
    let stop = async move { _ = sigterm.recv().await };
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;

    batchlock::global()?.close().await;
    println!("Stopped with no key held.");
    Ok(())
}

#[tokio::test]
async fn a_transfer_is_refused_while_one_of_its_accounts_is_held() {
    let (locker, balances) = (Locker::in_memory(), Balances::new(Mutex::new([(1, 50)].into())));
    let pay = || transfer(State(balances.clone()), Path((1, 2, 30)));

    // This guard plays another process.
    let guard = locker.lock(["account:2"]).await.unwrap();
    let refused = batchlock::with_locker(locker.clone(), pay()).await;
    assert_eq!(refused.into_response().status(), StatusCode::CONFLICT);

    drop(guard);
    batchlock::with_locker(locker, pay()).await.unwrap();
    assert_eq!(*balances.lock().await, [(1, 20), (2, 30)].into());
}
