//! Eight workers share out a list of jobs. Each takes any ten that are free, and frees each as it is
//! done. Every job calls a partner, who allows five calls at once and 200 in any second, from all the
//! workers together.
//!
//! On Ctrl-C or `SIGTERM`, each worker finishes its current job, and frees those that it has not begun.

mod support;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use batchlock::{Guard, Result, global, locked};
use tokio::task::JoinSet;

const JOBS: usize = 500;

/// Stands in for a table of jobs that several instances share.
static TO_DO: LazyLock<Mutex<BTreeSet<String>>> =
    LazyLock::new(|| Mutex::new((0..JOBS).map(|number| format!("job:{number:04}")).collect()));

static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// What the partner sees.
static CALLS: AtomicU32 = AtomicU32::new(0);
static OPEN_CALLS: AtomicU32 = AtomicU32::new(0);
static MOST_OPEN_CALLS: AtomicU32 = AtomicU32::new(0);

async fn worker() -> Result<()> {
    while !IS_STOPPING.load(SeqCst) {
        let oldest = Vec::from_iter(TO_DO.lock().unwrap().iter().take(100).cloned());
        // It never waits for another worker, and gets nothing once they have all that is left.
        let jobs = global()?.lock_any(oldest, 10).await?.split();
        if jobs.is_empty() {
            break;
        }
        // The guards that are left are dropped, which frees their jobs for other instances.
        for job in jobs.into_iter().take_while(|_| !IS_STOPPING.load(SeqCst)) {
            work(&job).await?;
            job.release().await?;
        }
    }
    Ok(())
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

/// The rate is spent inside the permit, so that nothing delays a call once the rate has counted it.
#[locked(permit = "partner:{name}", limit = 5)]
async fn call_partner(name: &str) -> Result<()> {
    send(name).await
}

#[locked(permit = "partner:{name}:rate", limit = 200, per = "1s")]
async fn send(name: &str) -> Result<()> {
    CALLS.fetch_add(1, SeqCst);
    MOST_OPEN_CALLS.fetch_max(OPEN_CALLS.fetch_add(1, SeqCst) + 1, SeqCst);
    tokio::time::sleep(Duration::from_millis(5)).await;
    OPEN_CALLS.fetch_sub(1, SeqCst);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    let stop = support::stop_signal()?;
    tokio::spawn(async {
        stop.await;
        IS_STOPPING.store(true, SeqCst);
        println!("Stopping after the current jobs.");
    });
    let started = Instant::now();
    let workers = JoinSet::from_iter((0..8).map(|_| worker()));
    workers.join_all().await.into_iter().collect::<Result<()>>()?;
    // Closing comes last, or it would refuse the permits that the current jobs still need.
    global()?.close().await;

    let (done, calls) = (JOBS - TO_DO.lock().unwrap().len(), CALLS.load(SeqCst));
    println!("{done} of {JOBS} jobs were done, with {calls} calls to the partner.");
    println!("That took {} ms.", started.elapsed().as_millis());
    println!("Most calls at once: {}", MOST_OPEN_CALLS.load(SeqCst));
    Ok(())
}
