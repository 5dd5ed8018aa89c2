//! An axum service that reserves stock for orders. It listens on `PORT` (3000) until Ctrl-C or
//! `SIGTERM`.
//!
//! ```text
//! curl localhost:3000/acme/orders/7 --json '[{"sku": "tea", "count": 2}]'
//! curl localhost:3000/acme/stock/tea
//! curl localhost:3000/acme/restock -X POST
//! curl localhost:3000/metrics
//! ```

mod support;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use batchlock::{ErrorKind, locked};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::sync::Mutex;

#[derive(serde::Deserialize)]
struct Item {
    sku: String,
    count: u32,
}

/// Stands in for a database that several instances share: each tenant's stock of each SKU.
type Stock = Arc<Mutex<HashMap<String, HashMap<String, u32>>>>;

enum Refusal {
    OutOfStock(String),
    Lock(batchlock::Error),
}

/// The order and all its SKUs are taken in one step, so two orders cannot deadlock. Checking and
/// then taking is safe, since nobody else touches these SKUs in between. It only reads its tenant,
/// so orders for other SKUs run beside it.
///
/// It writes one SKU at a time, with no transaction to roll back. So once it has started it must
/// finish, even if the client hangs up or the lock is lost.
#[locked(
    keys = ["order:{order}", "sku:{tenant}:{items[..].sku}"],
    shared = "tenant:{tenant}",
    wait = "2s",
    on_cancel = finish,
    on_lost = finish
)]
async fn reserve(
    State(stock): State<Stock>,
    Path((tenant, order)): Path<(String, u64)>,
    Json(items): Json<Vec<Item>>,
) -> Result<String, Refusal> {
    let mut remaining = HashMap::new();
    for item in &items {
        let level = remaining.entry(&item.sku).or_insert(level(&stock, &tenant, &item.sku).await?);
        *level =
            level.checked_sub(item.count).ok_or_else(|| Refusal::OutOfStock(item.sku.clone()))?;
    }
    for (sku, level) in remaining {
        set_level(&stock, &tenant, sku, level).await?;
    }
    Ok(format!("order {order} is reserved"))
}

/// Writes the whole tenant. It waits for the orders in progress, and later ones wait for it.
#[locked(keys = "tenant:{tenant}", wait = "2s")]
async fn restock(State(stock): State<Stock>, Path(tenant): Path<String>) -> Result<(), Refusal> {
    stock.lock().await.insert(tenant, full_shelves());
    Ok(())
}

async fn show(
    State(stock): State<Stock>,
    Path((tenant, sku)): Path<(String, String)>,
) -> Result<Json<u32>, Refusal> {
    level(&stock, &tenant, &sku).await.map(Json)
}

fn full_shelves() -> HashMap<String, u32> {
    [("tea".into(), 10), ("jam".into(), 10)].into()
}

/// Safe to call alone. Called from `reserve`, it borrows both keys without asking Redis.
#[locked(shared = ["sku:{tenant}:{sku}", "tenant:{tenant}"])]
async fn level(stock: &Stock, tenant: &str, sku: &str) -> Result<u32, Refusal> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    Ok(stock.lock().await.get(tenant).and_then(|levels| levels.get(sku)).copied().unwrap_or(0))
}

#[locked(keys = "sku:{tenant}:{sku}", shared = "tenant:{tenant}")]
async fn set_level(stock: &Stock, tenant: &str, sku: &str, level: u32) -> Result<(), Refusal> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    stock.lock().await.entry(tenant.to_owned()).or_default().insert(sku.to_owned(), level);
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
                ErrorKind::Lost => {
                    (StatusCode::INTERNAL_SERVER_ERROR, "the outcome is unknown".into())
                }
                _ => (StatusCode::SERVICE_UNAVAILABLE, "try again later".into()),
            },
        };
        (status, message).into_response()
    }
}

/// With batchlock's `metrics` feature, any recorder hears of each locked function's waits and holds.
fn record_metrics() -> anyhow::Result<PrometheusHandle> {
    let seconds = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0];
    let metrics = PrometheusBuilder::new().set_buckets(&seconds)?.install_recorder()?;
    let upkeep = metrics.clone();
    // Its samples pile up otherwise, for as long as nobody scrapes them.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(metrics)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let metrics = record_metrics()?;
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let stock = Stock::new(Mutex::new([("acme".into(), full_shelves())].into()));
    let app = Router::new()
        .route("/{tenant}/orders/{order}", post(reserve))
        .route("/{tenant}/stock/{sku}", get(show))
        .route("/{tenant}/restock", post(restock))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(stock);
    support::serve(app).await
}
