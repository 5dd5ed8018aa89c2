//! A writer stalls until its lock is lost, and then writes anyway. The fence keeps its write out.

mod support;

use anyhow::{Context, Result};
use batchlock::locked;
use tokio::sync::{Mutex, Notify};

/// Stands in for `UPDATE docs SET text = $1, fence = $2 WHERE id = $3 AND fence <= $2`.
#[derive(Default)]
struct Document(Mutex<(u64, String)>);

impl Document {
    async fn write(&self, fence: u64, text: &str) {
        let mut row = self.0.lock().await;
        let is_current = row.0 <= fence;
        if is_current {
            *row = (fence, text.to_owned());
        }
        println!("The {text} write was {}.", if is_current { "accepted" } else { "refused" });
    }
}

/// `finish` lets the body run on after the loss, as a frozen process would until its next `.await`.
#[locked(keys = "doc:1", held = held, max_hold = "1s", on_lost = finish)]
async fn edit(document: &Document, text: &str, stall: impl Future<Output = ()>) -> Result<()> {
    let fence = held.fence("doc:1").context("doc:1 is in the batch")?;
    stall.await;
    document.write(fence, text).await;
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
        edit(&document, "fresh", async {}).await?;
        overtaken.notify_one();
        Ok(())
    };
    tokio::try_join!(stale, fresh)?;
    println!("The document says {:?}.", document.0.lock().await.1);
    Ok(())
}
