//! At each isolation level, a holder either sees all that earlier holders have committed, or is
//! refused.

use sqlx::{Executor, Row};
use testkit::Dialect;

use crate::support::*;

const LEVELS: [&str; 4] = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];

/// The modes of an earlier holder and of the next, which must wait for it.
#[derive(Clone, Copy, Debug)]
enum Succession {
    WriterAfterWriter,
    WriterAfterReader,
    ReaderAfterWriter,
}

use Succession::*;

/// An earlier holder has added a row, and commits only when the next holder waits for it. Returns
/// whether the next holder sees that row.
async fn sees_earlier_row(it: &Fenced, modes: Succession, levels: [&str; 2]) -> Outcome<bool> {
    it.run("CREATE TABLE IF NOT EXISTS orders (id INT PRIMARY KEY); DELETE FROM orders").await;
    it.visit(&it.writer("tenant").await).await?;
    let tokens = match modes {
        WriterAfterWriter => [it.writer("tenant").await, it.writer("tenant").await],
        WriterAfterReader => [it.reader("tenant").await, it.writer("tenant").await],
        ReaderAfterWriter => [it.writer("tenant").await, it.reader("tenant").await],
    };
    let mut earlier = it.fence(it.begin_at(levels[0]).await, &tokens[0]).await.unwrap()?;
    earlier.execute("INSERT INTO orders VALUES (1)").await.unwrap();
    let next = it.fence(it.begin_at(levels[1]).await, &tokens[1]);
    it.until_waiting(1).await;
    earlier.commit().await.unwrap();
    let mut next = next.await.unwrap()?;
    let count: i64 = next.fetch_one("SELECT COUNT(*) FROM orders").await.map_err(state)?.get(0);
    next.commit().await.map_err(state)?;
    Ok(count == 1)
}

async fn check_safe(it: &Fenced, levels: &[&str]) {
    for (earlier, next) in levels.iter().flat_map(|a| levels.iter().map(move |b| (*a, *b))) {
        for modes in [WriterAfterWriter, WriterAfterReader, ReaderAfterWriter] {
            let outcome = sees_earlier_row(it, modes, [earlier, next]).await;
            assert_eq!(outcome, Ok(true), "{modes:?}, at {next} after {earlier}");
        }
        let (stale, later) = (it.writer("a").await, it.writer("a").await);
        let later = it.fence(it.begin_at(earlier).await, &later).await.unwrap().unwrap();
        later.commit().await.unwrap();
        let stale = it.fence(it.begin_at(next).await, &stale).await.unwrap();
        assert_eq!(stale.err().as_deref(), Some(STALE), "at {next} after {earlier}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mysql_is_safe_at_every_level() {
    check_safe(&Fenced::start(Dialect::Mysql).await, &LEVELS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_is_safe_up_to_read_committed_and_refuses_the_higher_levels() {
    let it = Fenced::start(Dialect::Postgres).await;
    check_safe(&it, &LEVELS[..2]).await;
    for level in &LEVELS[2..] {
        for token in [it.writer("a").await, it.reader("a").await] {
            let outcome = it.fence(it.begin_at(level).await, &token).await.unwrap();
            assert_eq!(outcome.err().as_deref(), Some(OLD_SNAPSHOT), "{level}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_each_level_that_postgres_refuses_a_writer_would_miss_a_readers_rows() {
    let it = Fenced::start(Dialect::Postgres).await;
    let all = "'read uncommitted', 'repeatable read', 'serializable'";
    it.run(&it.migration().replace("'read uncommitted'", all)).await;
    for level in &LEVELS[2..] {
        let outcome = sees_earlier_row(&it, WriterAfterReader, ["READ COMMITTED", level]).await;
        assert_eq!(outcome, Ok(false), "{level}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mysql_refuses_a_snapshot_that_is_older_than_the_previous_writer() {
    let it = Fenced::start(Dialect::Mysql).await;
    it.run("CREATE TABLE orders (id INT PRIMARY KEY)").await;
    // The key has no row the first time.
    for is_reader in [false, false, true] {
        let earlier = it.enter(&it.writer("a").await).await.unwrap();
        let next = if is_reader { it.reader("a").await } else { it.writer("a").await };
        let mut has_read = it.begin().await;
        has_read.execute("SELECT * FROM orders").await.unwrap();
        earlier.commit().await.unwrap();
        assert_eq!(it.fence(has_read, &next).await.unwrap().err().as_deref(), Some(OLD_SNAPSHOT));

        let mut has_read = it.begin().await;
        has_read.execute("SELECT * FROM orders").await.unwrap();
        it.fence(has_read, &next).await.unwrap().unwrap().commit().await.unwrap();
    }
}

/// The snapshot must not be taken between two of the batch's rows.
#[tokio::test(flavor = "multi_thread")]
async fn mysql_takes_its_snapshot_after_the_last_row_of_a_batch() {
    let it = Fenced::start(Dialect::Mysql).await;
    it.run("CREATE TABLE orders (id INT PRIMARY KEY)").await;
    let keys = ["a", "b", "c"];
    it.visit(&token(it.locker.lock(keys)).await).await.unwrap();
    for (id, key) in (1_i64..).zip(keys) {
        let mut earlier = it.enter(&it.reader(key).await).await.unwrap();
        earlier.execute(&*format!("INSERT INTO orders VALUES ({id})")).await.unwrap();
        let next = it.fence(it.begin().await, &token(it.locker.lock(keys)).await);
        it.until_waiting(1).await;
        earlier.commit().await.unwrap();
        let mut next = next.await.unwrap().unwrap();
        assert_eq!(
            next.fetch_one("SELECT COUNT(*) FROM orders").await.unwrap().get::<i64, _>(0),
            id
        );
        next.commit().await.unwrap();
    }
}
