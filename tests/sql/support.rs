//! A database that has the fence, and a locker that gives tokens for it.

use batchlock::{Locker, Request};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool, Executor, Row};
use testkit::{Database, Dialect, eventually, soon};
use tokio::task::JoinHandle;

pub const STALE: &str = "LK001";
pub const MALFORMED: &str = "LK002";
pub const OLD_SNAPSHOT: &str = "LK003";

pub type Transaction = sqlx::Transaction<'static, Any>;
/// The error is an SQLSTATE.
pub type Outcome<T> = Result<T, String>;

pub struct Fenced {
    pub locker: Locker,
    pub pool: AnyPool,
    pub database: Database,
}

impl Fenced {
    pub async fn start(dialect: Dialect) -> Self {
        sqlx::any::install_default_drivers();
        let database = Database::start(dialect);
        let pool = AnyPoolOptions::new().max_connections(20).connect(&database.url()).await;
        let fenced = Self { locker: Locker::in_memory(), pool: pool.unwrap(), database };
        fenced.run(fenced.migration()).await;
        fenced
    }

    /// Chooses between what PostgreSQL and MySQL need.
    pub fn either<T>(&self, postgres: T, mysql: T) -> T {
        if self.database.dialect == Dialect::Postgres { postgres } else { mysql }
    }

    pub fn migration(&self) -> &'static str {
        self.either(batchlock::sql::POSTGRES, batchlock::sql::MYSQL)
    }

    pub async fn run(&self, script: &str) {
        soon(self.pool.execute(script)).await.unwrap();
    }

    pub async fn number(&self, query: &str) -> i64 {
        soon(self.pool.fetch_one(query)).await.unwrap().get(0)
    }

    pub async fn rows(&self) -> i64 {
        self.number("SELECT COUNT(*) FROM batchlock_fences").await
    }

    /// The token of a writer that has come and gone.
    pub async fn writer(&self, key: &str) -> String {
        token(self.locker.lock([key])).await
    }

    pub async fn reader(&self, key: &str) -> String {
        token(self.locker.lock_shared([key])).await
    }

    /// Begins a transaction at the database's default isolation level.
    pub async fn begin(&self) -> Transaction {
        self.pool.begin().await.unwrap()
    }

    pub async fn begin_at(&self, level: &str) -> Transaction {
        let statement = self.either(
            format!("BEGIN ISOLATION LEVEL {level}"),
            format!("SET TRANSACTION ISOLATION LEVEL {level}; BEGIN"),
        );
        self.pool.begin_with(statement).await.unwrap()
    }

    /// Calls the fence in a task of its own, which gives the transaction back if it is admitted.
    pub fn fence(&self, mut tx: Transaction, token: &str) -> JoinHandle<Outcome<Transaction>> {
        let query = sqlx::query(self.database.dialect.fence()).bind(token.to_owned());
        tokio::spawn(async move { soon(query.execute(&mut *tx)).await.map(|_| tx).map_err(state) })
    }

    /// A transaction that the fence has admitted.
    pub async fn enter(&self, token: &str) -> Outcome<Transaction> {
        self.fence(self.begin().await, token).await.unwrap()
    }

    /// Commits a transaction that only calls the fence.
    pub async fn visit(&self, token: &str) -> Outcome<()> {
        self.enter(token).await?.commit().await.map_err(state)
    }

    /// Returns once this many transactions wait for a row lock.
    pub async fn until_waiting(&self, count: usize) {
        let query = self.either(
            "SELECT count(*) FROM pg_locks WHERE NOT granted",
            "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'",
        );
        let waiting = || self.database.script(query).rsplit('\t').next().unwrap().parse();
        eventually("transactions wait", || waiting() == Ok(count)).await;
    }
}

pub async fn token(request: Request) -> String {
    request.run(async |held| held.fence_token()).await.unwrap()
}

pub fn state(error: sqlx::Error) -> String {
    let code = error.as_database_error().and_then(|it| it.code());
    code.unwrap_or_else(|| panic!("{error}")).into_owned()
}
