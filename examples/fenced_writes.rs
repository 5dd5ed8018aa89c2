//! A writer stalls until its lock is lost, and then writes anyway. The fence keeps its write out.

mod support;

use anyhow::{Context, Result, ensure};
use batchlock::locked;
use tokio::sync::{Mutex, Notify};

/// Stands in for `UPDATE docs SET text = $1, fence = $2 WHERE id = $3 AND fence <= $2`.
#[derive(Default)]
struct Document(Mutex<(u64, String)>);

impl Document {
    /// Returns how many rows it changed.
    async fn update(&self, fence: u64, text: &str) -> u64 {
        let mut row = self.0.lock().await;
        if fence < row.0 {
            return 0;
        }
        *row = (fence, text.to_owned());
        1
    }
}

/// `finish` lets the body run on after the loss, as a frozen process would until its next `.await`.
#[locked(keys = "doc:1", held = held, max_hold = "1s", on_lost = finish)]
async fn edit(document: &Document, text: &str, stall: impl Future<Output = ()>) -> Result<()> {
    let fence = held.fence("doc:1").context("doc:1 is in the batch")?;
    stall.await;
    // A refusal is no error to the database, so it must be made one.
    ensure!(document.update(fence, text).await == 1, "a later holder has written");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let (document, stalled, overtaken) = (Document::default(), Notify::new(), Notify::new());
    let stale = edit(&document, "stale", async {
        stalled.notify_one();
        overtaken.notified().await;
    });
    let fresh = async {
        stalled.notified().await;
        let result = edit(&document, "fresh", async {}).await;
        overtaken.notify_one();
        result
    };
    let (stale, fresh) = tokio::join!(stale, fresh);
    for (name, result) in [("fresh", fresh), ("stale", stale)] {
        match result {
            Ok(()) => println!("The {name} write was accepted."),
            Err(error) => println!("The {name} write was refused: {error}."),
        }
    }
    println!("The document says {:?}.", document.0.lock().await.1);
    Ok(())
}
