//! Migrations that let a database refuse the transactions of a holder that has lost its lock.
//!
//! A lock cannot stop a `COMMIT` that is already on its way, or a process that is frozen past its
//! lease. The database can. Run one of these migrations, and begin each transaction with
//! `batchlock_fence` and the batch's [fence token](crate::Held::fence_token):
//!
//! ```text
//! BEGIN;
//! SELECT batchlock_fence($1);    -- in MySQL: CALL batchlock_fence(?);
//! -- Read, decide and write. No earlier holder of the keys can get in between, or come after.
//! COMMIT;
//! ```
//!
//! **It must be the first statement of an explicit transaction.** It works by locking a row for each
//! key until the transaction ends, so under autocommit it protects nothing. It works with any driver,
//! and needs no column in your tables.
//!
//! | SQLSTATE | It fails if |
//! |---|---|
//! | `LK001` | a later exclusive holder of one of the keys has called it |
//! | `LK002` | the token is malformed |
//! | `LK003` | the transaction's snapshot could miss an earlier holder's writes |
//!
//! Roll back after any error. "Protecting your data", in the manual, has the rest.

/// Makes the table `batchlock_fences`, and the functions `batchlock_fence(token)` and
/// `batchlock_prune_fences(age)`, in PostgreSQL.
///
/// It is one statement, and is safe to run again. The fence needs `READ COMMITTED`, which is the
/// default, and refuses the higher isolation levels.
pub const POSTGRES: &str = include_str!("postgres.sql");

/// Makes the table `batchlock_fences`, and the procedures `batchlock_fence(token)` and
/// `batchlock_prune_fences(age_in_seconds)`, in MySQL 8.0.29 or MariaDB 10.6, or later.
///
/// It is several statements, so run it as a script and not as a prepared statement. It is safe to
/// run again. The fence works at every isolation level.
pub const MYSQL: &str = include_str!("mysql.sql");
