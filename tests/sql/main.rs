//! Tests `batchlock_fence` on real PostgreSQL and MariaDB servers. They need a database driver, so
//! they are built only with the feature `sql`.

/// Makes a test for each database from each named `async fn(Fenced)`.
macro_rules! on_both_databases {
    ($($test:ident),* $(,)?) => {
        on_both_databases!(@ postgres, Postgres, $($test),*);
        on_both_databases!(@ mysql, Mysql, $($test),*);
    };
    (@ $module:ident, $dialect:ident, $($test:ident),*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $test() {
                super::$test(crate::support::Fenced::start(testkit::Dialect::$dialect).await).await;
            }
        )*}
    };
}

mod bank;
mod example;
mod holders;
mod isolation;
mod migration;
mod support;
mod tokens;
