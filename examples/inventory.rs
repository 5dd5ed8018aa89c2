//! An axum service that reserves stock for orders. It listens on `PORT` (3000) until Ctrl-C.
//!
//! ```text
//! curl localhost:3000/orders/7 --json '[{"sku": "tea", "count": 2}, {"sku": "jam", "count": 1}]'
//! ```

mod support;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use batchlock::{ErrorKind, locked};
use tokio::sync::Mutex;

#[derive(serde::Deserialize)]
struct Item {
    sku: String,
    count: u32,
}

/// Stands in for a database that several instances share.
type Stock = Arc<Mutex<HashMap<String, u32>>>;

enum Refusal {
    OutOfStock(String),
    Lock(batchlock::Error),
}

/// The order and all its SKUs are taken in one step, so two orders cannot deadlock. Checking and
/// then taking is safe, since nobody else touches these SKUs in between.
#[locked(
    keys = ["order:{order}", ..items.iter().map(|item| format!("sku:{}", item.sku))],
    wait = "2s",
    on_lost = finish
)]
async fn reserve(
    State(stock): State<Stock>,
    Path(order): Path<u64>,
    Json(items): Json<Vec<Item>>,
) -> Result<String, Refusal> {
    let mut remaining = HashMap::new();
    for item in &items {
        let level = remaining.entry(&item.sku).or_insert(level(&stock, &item.sku).await?);
        *level =
            level.checked_sub(item.count).ok_or_else(|| Refusal::OutOfStock(item.sku.clone()))?;
    }
    for (sku, level) in remaining {
        set_level(&stock, sku, level).await?;
    }
    Ok(format!("order {order} is reserved"))
}

/// Safe to call alone. Called from `reserve`, it borrows the key without asking Redis.
#[locked(keys = "sku:{sku}")]
async fn level(stock: &Stock, sku: &str) -> Result<u32, Refusal> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    Ok(stock.lock().await.get(sku).copied().unwrap_or(0))
}

#[locked(keys = "sku:{sku}")]
async fn set_level(stock: &Stock, sku: &str, level: u32) -> Result<(), Refusal> {
    stock.lock().await.insert(sku.to_owned(), level);
    Ok(())
}

impl From<batchlock::Error> for Refusal {
    fn from(error: batchlock::Error) -> Self {
        Self::Lock(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, message) = match self {
            Self::OutOfStock(sku) => {
                (StatusCode::UNPROCESSABLE_ENTITY, format!("not enough {sku}"))
            }
            // The error's own text names hosts and processes, which is for logs and not for clients.
            Self::Lock(error) => match error.kind() {
                ErrorKind::Busy => (StatusCode::CONFLICT, "busy; try again".into()),
                ErrorKind::InvalidInput => {
                    (StatusCode::BAD_REQUEST, "too many or too long SKUs".into())
                }
                _ => (StatusCode::SERVICE_UNAVAILABLE, "try again later".into()),
            },
        };
        (status, message).into_response()
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let stock = Stock::new(Mutex::new([("tea".into(), 10), ("jam".into(), 10)].into()));
    let app = Router::new().route("/orders/{order}", post(reserve)).with_state(stock);

    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("Listening on {}", listener.local_addr()?);
    axum::serve(listener, app)
        .with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) })
        .await?;

    // Sends the releases of requests that were cancelled, which would otherwise stay for a lease.
    batchlock::global()?.close().await;
    println!("Stopped with no key held.");
    Ok(())
}
