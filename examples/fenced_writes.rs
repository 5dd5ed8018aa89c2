//! Two editors each read a document, and write it back with a word added. The first stalls until its
//! lock is lost, and then writes between the second's read and its write. The fence keeps it out.

mod support;

use anyhow::{Context, Result, ensure};
use batchlock::locked;
use tokio::sync::{Mutex, Notify};

/// Stands in for a row that has a fence and a text.
#[derive(Default)]
struct Document(Mutex<(u64, String)>);

impl Document {
    /// `UPDATE docs SET fence = $1 WHERE id = $2 AND fence <= $1 RETURNING text`
    async fn claim(&self, fence: u64) -> Option<String> {
        let mut row = self.0.lock().await;
        row.0 = row.0.max(fence);
        (row.0 == fence).then(|| row.1.clone())
    }

    /// `UPDATE docs SET text = $1 WHERE id = $2 AND fence = $3`. Returns how many rows it changed.
    async fn update(&self, fence: u64, text: String) -> u64 {
        let mut row = self.0.lock().await;
        if row.0 != fence {
            return 0;
        }
        row.1 = text;
        1
    }
}

/// `finish` lets the body run on after the loss, as a frozen process would until its next `.await`.
#[locked(keys = "doc:1", held = held, max_hold = "1s", on_lost = finish)]
async fn append(document: &Document, word: &str, stall: impl Future<Output = ()>) -> Result<()> {
    let fence = held.fence("doc:1").context("doc:1 is in the batch")?;
    // The fence is recorded before the read. If only the write recorded it, an earlier holder could
    // still write in between, and that write would be accepted and then undone.
    let text = document.claim(fence).await.context("a later holder has read it")?;
    stall.await;
    // A refusal is no error to the database, so it must be made one.
    ensure!(document.update(fence, text + word).await == 1, "a later holder has read it");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let document = Document::default();
    let [stale_has_read, fresh_has_read, stale_has_ended] = [(); 3].map(|()| Notify::new());
    let stale = async {
        let result = append(&document, "stale", hand_over(&stale_has_read, &fresh_has_read)).await;
        stale_has_ended.notify_one();
        result
    };
    let fresh = async {
        stale_has_read.notified().await;
        append(&document, "fresh", hand_over(&fresh_has_read, &stale_has_ended)).await
    };
    let (stale, fresh) = tokio::join!(stale, fresh);
    for (name, result) in [("stale", stale), ("fresh", fresh)] {
        match result {
            Ok(()) => println!("The {name} write was accepted."),
            Err(error) => println!("The {name} write was refused: {error}."),
        }
    }
    println!("The document says {:?}.", document.0.lock().await.1);
    Ok(())
}

/// Lets the other editor go on, and waits for it.
async fn hand_over(tell: &Notify, wait_for: &Notify) {
    tell.notify_one();
    wait_for.notified().await;
}
