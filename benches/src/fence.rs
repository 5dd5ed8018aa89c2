//! What `batchlock_fence` adds to a transaction.

use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::Locker;
use sqlx::{AnyConnection, Connection, Executor};
use testkit::{Database, Dialect};

use crate::sample::{Sample, turns};
use crate::speed::ROUNDS;

const SLICE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Fencing {
    None,
    Exclusive,
    Shared,
}

pub async fn run() -> Result<()> {
    sqlx::any::install_default_drivers();
    println!(
        "| Database | Keys | Plain, µs | Exclusive keys, µs | × plain | Shared keys, µs | × plain |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (dialect, migration) in
        [(Dialect::Postgres, batchlock::sql::POSTGRES), (Dialect::Mysql, batchlock::sql::MYSQL)]
    {
        let database = Database::start(dialect);
        database.script(migration);
        let rows = Vec::from_iter((0..10_000).map(|id| format!("({id}, 0)"))).join(",");
        database.script("CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT)");
        database.script(&format!("INSERT INTO accounts VALUES {rows}"));
        let version = database.script("SELECT version()");
        let version = version.split([',', '(']).next().unwrap_or_default();
        let mut bench = Bench {
            dialect,
            locker: Locker::in_memory(),
            connection: AnyConnection::connect(&database.url()).await?,
        };
        for keys in [1, 100] {
            let contenders = [Fencing::None, Fencing::Exclusive, Fencing::Shared];
            let mut times = contenders.map(|_| Sample::default());
            for round in 0..=ROUNDS {
                for index in turns(round, contenders.len()) {
                    let micros = bench.slice(contenders[index], keys).await?;
                    // The first round warms up.
                    if round > 0 {
                        times[index].push(micros);
                    }
                }
            }
            let [plain, exclusive, shared] = &times;
            let [over_exclusive, over_shared] = [exclusive, shared].map(|it| it.over(plain));
            println!(
                "| {version} | {keys} | {plain} | {exclusive} | {over_exclusive:.1} | {shared} | {over_shared:.1} |"
            );
        }
    }
    Ok(())
}

struct Bench {
    dialect: Dialect,
    locker: Locker,
    connection: AnyConnection,
}

impl Bench {
    /// The mean time in µs of a transaction that reads and then writes one row for each key. Taking
    /// the lock is not timed, and making the token is.
    async fn slice(&mut self, fencing: Fencing, keys: u32) -> Result<f64> {
        let fence = self.dialect.fence();
        let (mut spent, mut count) = (Duration::ZERO, 0);
        while spent < SLICE {
            let first = count % 100 * keys;
            let (ids, rows) =
                (first..first + keys, format!("id >= {first} AND id < {}", first + keys));
            let guard = match fencing {
                Fencing::Shared => self.locker.lock_shared(ids).await?,
                _ => self.locker.lock(ids).await?,
            };
            let started = Instant::now();
            let mut tx = self.connection.begin().await?;
            if fencing != Fencing::None {
                sqlx::query(fence).bind(guard.fence_token()).execute(&mut *tx).await?;
            }
            tx.fetch_all(&*format!("SELECT balance FROM accounts WHERE {rows}")).await?;
            tx.execute(&*format!("UPDATE accounts SET balance = balance + 1 WHERE {rows}")).await?;
            tx.commit().await?;
            (spent, count) = (spent + started.elapsed(), count + 1);
        }
        Ok(spent.as_secs_f64() * 1e6 / f64::from(count))
    }
}
