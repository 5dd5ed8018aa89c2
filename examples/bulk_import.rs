//! Two imports of overlapping rows, in opposite orders, one chunk at a time.
//!
//! Row by row they would deadlock, and cost two round trips a row. Here a chunk costs two in all.

mod support;

use std::collections::HashMap;

use anyhow::Result;
use batchlock::{Locker, locked};
use tokio::sync::Mutex;

const ROWS: u32 = 20_000;
const CHUNK: usize = 2_000;

struct Row {
    customer: u32,
    points: u32,
}

struct Importer {
    locks: Locker,
    /// Stands in for a database table.
    points: Mutex<HashMap<u32, u32>>,
}

impl Importer {
    async fn import(&self, rows: &[Row]) -> Result<()> {
        for chunk in rows.chunks(CHUNK) {
            self.import_chunk(chunk).await?;
        }
        Ok(())
    }

    #[locked(keys = "customer:{rows[..].customer}", locker = self.locks, wait = "1m")]
    async fn import_chunk(&self, rows: &[Row]) -> Result<()> {
        let before = self.points.lock().await.clone();
        tokio::task::yield_now().await;
        let add = |row: &Row| (row.customer, before.get(&row.customer).unwrap_or(&0) + row.points);
        self.points.lock().await.extend(rows.iter().map(add));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let importer =
        Importer { locks: support::connect("batchlock-example:").await?, points: Mutex::default() };
    let forwards: Vec<_> = (0..ROWS).map(|customer| Row { customer, points: 1 }).collect();
    let backwards: Vec<_> = (0..ROWS).rev().map(|customer| Row { customer, points: 2 }).collect();
    tokio::try_join!(importer.import(&forwards), importer.import(&backwards))?;

    let complete = importer.points.lock().await.values().filter(|points| **points == 3).count();
    println!(
        "{complete} of {ROWS} customers got both imports, under {} locks.",
        importer.locks.stats().granted()
    );
    Ok(())
}
