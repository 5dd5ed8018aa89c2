//! An axum service that moves money between accounts in PostgreSQL. Run any number of instances on one
//! database and one Redis. Each listens on `PORT` (3000) until Ctrl-C or `SIGTERM`.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/test cargo run --example bank --features sql
//! curl localhost:3000/transfers/1 --json '{"from": 1, "to": 2, "cents": 30}'
//! curl localhost:3000/balances
//! ```
//!
//! It makes the tables `bank_accounts` and `bank_transfers`, and batchlock's own.

mod support;

use anyhow::Context;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use batchlock::{ErrorKind, locked};
use sqlx::{PgConnection, PgPool};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS bank_accounts (id bigint PRIMARY KEY, cents bigint NOT NULL);
    CREATE TABLE IF NOT EXISTS bank_transfers (id bigint PRIMARY KEY);
    INSERT INTO bank_accounts VALUES (1, 100), (2, 100), (3, 100) ON CONFLICT DO NOTHING;";

#[derive(serde::Deserialize)]
struct Transfer {
    from: i64,
    to: i64,
    cents: u32,
}

enum Failure {
    Declined(&'static str),
    Lock(batchlock::Error),
    Database(sqlx::Error),
}

/// The lock makes transfers of the same accounts take turns, without holding a connection while they
/// wait. `on_cancel = finish` completes a transfer whose client has hung up.
#[locked(keys = ["account:{order.from}", "account:{order.to}"], held = held, on_cancel = finish)]
async fn transfer(
    State(pool): State<PgPool>,
    Path(id): Path<i64>,
    Json(order): Json<Transfer>,
) -> Result<&'static str, Failure> {
    let mut tx = pool.begin().await?;
    // From here on, no earlier holder of these accounts can get in between, or come after.
    sqlx::query("SELECT batchlock_fence($1)").bind(held.fence_token()).execute(&mut *tx).await?;

    // After an error the client may not know whether the money has moved. The id makes a retry safe.
    let record = sqlx::query("INSERT INTO bank_transfers VALUES ($1) ON CONFLICT DO NOTHING");
    if record.bind(id).execute(&mut *tx).await?.rows_affected() == 0 {
        return Ok("already done");
    }
    add(&mut tx, order.from, -i64::from(order.cents)).await?;
    add(&mut tx, order.to, order.cents.into()).await?;
    tx.commit().await?;
    Ok("done")
}

/// Reads a balance and then writes it, which is right only under the account's lock.
async fn add(tx: &mut PgConnection, account: i64, cents: i64) -> Result<(), Failure> {
    let key = format!("account:{account}");
    assert!(batchlock::global()?.enclosing(&key).is_some(), "the caller must lock {key}");

    let read = sqlx::query_scalar("SELECT cents FROM bank_accounts WHERE id = $1").bind(account);
    let balance: Option<i64> = read.fetch_optional(&mut *tx).await?;
    let balance = balance.ok_or(Failure::Declined("no such account"))? + cents;
    if balance < 0 {
        return Err(Failure::Declined("not enough money"));
    }
    let write = sqlx::query("UPDATE bank_accounts SET cents = $2 WHERE id = $1");
    write.bind(account).bind(balance).execute(tx).await?;
    Ok(())
}

/// One statement sees one moment, so it needs no lock.
async fn balances(State(pool): State<PgPool>) -> Result<Json<Vec<i64>>, Failure> {
    let all = sqlx::query_scalar("SELECT cents FROM bank_accounts ORDER BY id");
    Ok(Json(all.fetch_all(&pool).await?))
}

impl From<batchlock::Error> for Failure {
    fn from(error: batchlock::Error) -> Self {
        Self::Lock(error)
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::Declined(why) => return (StatusCode::UNPROCESSABLE_ENTITY, why).into_response(),
            Self::Lock(error) if error.kind() == ErrorKind::Busy => {
                return (StatusCode::CONFLICT, "busy; try again").into_response();
            }
            // A body that is `Lost` may have committed, and so may one whose connection broke.
            Self::Lock(error) => eprintln!("{error}"),
            Self::Database(error) => eprintln!("{error}"),
        }
        (StatusCode::SERVICE_UNAVAILABLE, "it may have been done; send the same id again")
            .into_response()
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a PostgreSQL database")?;
    let pool = PgPool::connect(&url).await?;
    // The migration makes instances that start together take turns, until this transaction ends.
    sqlx::raw_sql(&[batchlock::sql::POSTGRES, SCHEMA].concat()).execute(&pool).await?;
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let app =
        Router::new().route("/transfers/{id}", post(transfer)).route("/balances", get(balances));
    support::serve(app.with_state(pool)).await
}
