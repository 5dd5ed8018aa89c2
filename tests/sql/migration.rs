//! Running the migration, and pruning its table.

use futures_util::future::join_all;
use sqlx::Executor;
use testkit::Dialect;

use crate::support::*;

on_both_databases! {
    it_runs_again_through_a_driver_or_the_client_and_keeps_its_rows,
    instances_that_start_together_can_all_run_it,
    pruning_deletes_only_old_rows_that_are_not_in_use,
    an_application_needs_only_the_documented_rights,
}

async fn drop_the_fence(it: &Fenced) {
    for name in ["batchlock_fence", "batchlock_prune_fences"] {
        it.run(&format!("DROP {} {name}", it.either("FUNCTION", "PROCEDURE"))).await;
    }
    it.run("DROP TABLE batchlock_fences").await;
}

async fn it_runs_again_through_a_driver_or_the_client_and_keeps_its_rows(it: Fenced) {
    drop_the_fence(&it).await;
    it.database.script(it.migration());
    let (earlier, later) = (it.writer("a").await, it.writer("a").await);
    it.visit(&later).await.unwrap();
    it.run(it.migration()).await;
    it.database.script(it.migration());
    assert_eq!((it.visit(&earlier).await, it.visit(&later).await), (Err(STALE.into()), Ok(())));
}

async fn instances_that_start_together_can_all_run_it(it: Fenced) {
    for _ in 0..5 {
        drop_the_fence(&it).await;
        join_all((0..8).map(|_| it.run(it.migration()))).await;
        assert_eq!(it.visit(&it.writer("a").await).await, Ok(()));
    }
}

async fn pruning_deletes_only_old_rows_that_are_not_in_use(it: Fenced) {
    let prune = it.either(
        "SELECT batchlock_prune_fences('30 days')",
        "CALL batchlock_prune_fences(30 * 24 * 3600)",
    );
    let stale = it.writer("written again").await;
    it.visit(&token(it.locker.lock(["written again", "being read"]).shared(0..100)).await)
        .await
        .unwrap();
    it.run("UPDATE batchlock_fences SET recorded_at = recorded_at - INTERVAL '29' DAY").await;
    it.run(prune).await;
    assert_eq!(it.rows().await, 102);

    it.run("UPDATE batchlock_fences SET recorded_at = recorded_at - INTERVAL '2' DAY").await;
    it.visit(&it.writer("written again").await).await.unwrap();
    let _reader = it.enter(&it.reader("being read").await).await.unwrap();
    it.run(prune).await;
    assert_eq!((it.rows().await, it.visit(&stale).await), (2, Err(STALE.into())));
    assert_eq!(it.visit(&token(it.locker.lock(0..50).shared(50..100)).await).await, Ok(()));
}

async fn an_application_needs_only_the_documented_rights(it: Fenced) {
    let user = it.either("app", "app@localhost");
    it.run(&format!(
        "CREATE USER {user}; GRANT SELECT, INSERT, UPDATE ON batchlock_fences TO {user}"
    ))
    .await;
    if it.database.dialect == Dialect::Mysql {
        it.run("GRANT EXECUTE ON PROCEDURE batchlock_fence TO app@localhost").await;
    }
    let url = it.database.url().replace(it.either("//test@", "//root@"), "//app@");
    let app = Fenced { pool: sqlx::AnyPool::connect(&url).await.unwrap(), ..it };
    assert_eq!(app.visit(&token(app.locker.lock(["a"]).shared(["b"])).await).await, Ok(()));
}

/// With a schema for each tenant, every transaction must still meet the same table.
#[tokio::test(flavor = "multi_thread")]
async fn postgres_uses_its_own_table_whatever_the_callers_search_path() {
    let it = Fenced::start(Dialect::Postgres).await;
    it.run("CREATE SCHEMA tenant; CREATE TABLE tenant.batchlock_fences (LIKE batchlock_fences INCLUDING ALL)").await;
    let (earlier, later) = (it.writer("a").await, it.writer("a").await);
    it.visit(&later).await.unwrap();
    let mut tx = it.begin().await;
    tx.execute("SET LOCAL search_path = tenant, public").await.unwrap();
    assert_eq!(it.fence(tx, &earlier).await.unwrap().err().as_deref(), Some(STALE));
}
