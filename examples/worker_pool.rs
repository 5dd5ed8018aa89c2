//! Eight workers share out a list of jobs. Each takes any ten that are free, and frees each as it is
//! done. Every job calls a partner, who allows five calls at once from all the workers together.

mod support;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use batchlock::{Guard, Result, global, locked};
use tokio::task::JoinSet;

const JOBS: usize = 500;

/// Stands in for a table of jobs that several instances share.
static TO_DO: LazyLock<Mutex<BTreeSet<String>>> =
    LazyLock::new(|| Mutex::new((0..JOBS).map(|number| format!("job:{number:04}")).collect()));

/// What the partner sees.
static CALLS: AtomicU32 = AtomicU32::new(0);
static OPEN_CALLS: AtomicU32 = AtomicU32::new(0);
static MOST_OPEN_CALLS: AtomicU32 = AtomicU32::new(0);

async fn worker() -> Result<()> {
    loop {
        let oldest = Vec::from_iter(TO_DO.lock().unwrap().iter().take(100).cloned());
        // It never waits for another worker, and gets nothing once they have all that is left.
        let jobs = global()?.lock_any(oldest, 10).await?.split();
        if jobs.is_empty() {
            return Ok(());
        }
        for job in jobs {
            work(&job).await?;
            job.release().await?;
        }
    }
}

async fn work(job: &Guard) -> Result<()> {
    for name in job.keys() {
        // Another worker may have finished it between our reading the list and locking.
        if TO_DO.lock().unwrap().contains(name) && !job.is_lost() {
            call_partner("acme").await?;
            TO_DO.lock().unwrap().remove(name);
        }
    }
    Ok(())
}

#[locked(permit = "partner:{name}", limit = 5)]
async fn call_partner(name: &str) -> Result<()> {
    CALLS.fetch_add(1, SeqCst);
    MOST_OPEN_CALLS.fetch_max(OPEN_CALLS.fetch_add(1, SeqCst) + 1, SeqCst);
    tokio::time::sleep(Duration::from_millis(5)).await;
    OPEN_CALLS.fetch_sub(1, SeqCst);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let workers = JoinSet::from_iter((0..8).map(|_| worker()));
    workers.join_all().await.into_iter().collect::<Result<()>>()?;
    global()?.close().await;

    let (done, calls) = (JOBS - TO_DO.lock().unwrap().len(), CALLS.load(SeqCst));
    println!("{done} of {JOBS} jobs were done, with {calls} calls to the partner.");
    println!("Most calls at once: {}", MOST_OPEN_CALLS.load(SeqCst));
    Ok(())
}
