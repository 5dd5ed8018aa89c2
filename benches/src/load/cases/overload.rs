//! More work than Redis can do, or no Redis at all. Bystanders hold keys on a short lease meanwhile.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::{Guard, Locker};
use futures_util::future::{join_all, try_join_all};
use testkit::{Cluster, Server};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use crate::usage::{drivers_cpu, resident_bytes};

const SECOND: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(2);
const BATCH: u64 = 100;

async fn bystanders(locker: &Locker) -> Result<Vec<Guard>> {
    let hold = |index| locker.lock([format!("bystander:{index}")]).lease(LEASE).into_future();
    Ok(try_join_all((0..100).map(hold)).await?)
}

fn outcome<T, E>(results: &[Result<T, E>], lockers: &[&Locker], start: Instant) -> String {
    let failed = results.iter().filter(|result| result.is_err()).count();
    let lost: u64 = lockers.iter().map(|locker| locker.stats().lost()).sum();
    format!("{:.1} s; {failed} failed, {lost} lost", start.elapsed().as_secs_f64())
}

/// Two lockers each take the same batch three times.
pub async fn contend_on_a_cluster(keys: usize) -> Result<String> {
    let cluster = Cluster::start();
    let lockers = [&Locker::connect(cluster.url()).await?, &Locker::connect(cluster.url()).await?];
    let (_held, start) = (bystanders(lockers[0]).await?, Instant::now());
    let turns = lockers.map(async |locker| {
        let turn = || locker.lock(0..keys).run(async |_| ());
        [turn().await, turn().await, turn().await]
    });
    Ok(outcome(join_all(turns).await.as_flattened(), &lockers, start))
}

pub async fn burst(tasks: usize) -> Result<String> {
    let server = Server::start();
    let locker = Locker::connect(server.url()).await?;
    let (_held, start) = (bystanders(&locker).await?, Instant::now());
    let task = |index| {
        let locker = locker.clone();
        async move { locker.lock(index * 10_000..(index + 1) * 10_000).run(async |_| ()).await }
    };
    Ok(outcome(&JoinSet::from_iter((0..tasks).map(task)).join_all().await, &[&locker], start))
}

pub async fn outage(rate: usize) -> Result<String> {
    let mut server = Server::start();
    let locker = Locker::connect(server.url()).await?;
    server.process.kill();
    let (arrivals, mut ticks) = (locker.clone(), interval(SECOND / rate as u32));
    tokio::spawn(async move {
        for key in 0u64.. {
            ticks.tick().await;
            tokio::spawn(arrivals.lock([key]).run(async |_| ()));
        }
    });
    sleep(5 * SECOND).await;
    let (cpu, memory) = (drivers_cpu()?, resident_bytes()?);
    sleep(20 * SECOND).await;
    let share = (drivers_cpu()? - cpu).as_secs_f64() * 100.0 / 20.0;
    let growth = resident_bytes()?.saturating_sub(memory) / 1024;
    server.restart();
    let start = Instant::now();
    while locker.stats().granted() == 0 {
        sleep(SECOND / 1000).await;
    }
    Ok(format!("driver {share:.1}%; {growth} KiB more in 20 s; back in {:.0?}", start.elapsed()))
}

/// Lets the server run for about a tenth of the time, until the last other handle is dropped.
fn throttle(server: Weak<Server>) {
    while let Some(server) = server.upgrade() {
        server.process.freeze();
        std::thread::sleep(Duration::from_millis(18));
        server.process.thaw();
        drop(server);
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Batches arrive on schedule at `times` the best rate, however many are still waiting. On a small
/// machine, making them can take the cores from a server that `is_at_full_speed`.
pub async fn offer(times: usize, patience: Duration, is_at_full_speed: bool) -> Result<String> {
    let server = Arc::new(Server::start());
    let throttled = if is_at_full_speed { Weak::new() } else { Arc::downgrade(&server) };
    let throttling = std::thread::spawn(|| throttle(throttled));
    let locker = Locker::builder().lease(LEASE).connect(server.url()).await?;
    let (_held, work) = (bystanders(&locker).await?, Arc::new(Work::new(locker.clone())));
    let best = work.best_rate().await;
    let (start, done, memory) = (Instant::now(), work.done.load(Relaxed), resident_bytes()?);
    let (mut offered, mut ticks) = (0.0, interval(Duration::from_millis(2)));
    while start.elapsed() < 30 * SECOND {
        ticks.tick().await;
        while offered < start.elapsed().min(30 * SECOND).as_secs_f64() * best * times as f64 {
            let work = work.clone();
            tokio::spawn(timeout(patience, async move { work.cycle().await }));
            offered += 1.0;
        }
    }
    let rate = (work.done.load(Relaxed) - done) as f64 / start.elapsed().as_secs_f64();
    let (stats, grown) = (locker.stats(), resident_bytes()?.saturating_sub(memory) >> 20);
    drop(server);
    let _ = throttling.join();
    let (share, live, lost) = (100.0 * rate / best, stats.waiting(), stats.lost());
    Ok(format!("{share:.0}% of the best rate; {lost} lost; {grown} MiB for {live} live requests"))
}

/// Cycles on keys that never repeat.
struct Work {
    locker: Locker,
    begun: AtomicU64,
    done: AtomicU64,
}

impl Work {
    fn new(locker: Locker) -> Self {
        Self { locker, begun: 0.into(), done: 0.into() }
    }

    async fn cycle(&self) {
        let first = self.begun.fetch_add(BATCH, Relaxed);
        let body = async |_| self.done.fetch_add(1, Relaxed);
        let _ = self.locker.lock(first..first + BATCH).run(body).await;
    }

    /// The best of 16, 64 and 256 callers that each wait for their last cycle.
    async fn best_rate(self: &Arc<Self>) -> f64 {
        let mut best = 0.0_f64;
        for callers in [16, 64, 256] {
            let (start, done) = (Instant::now(), self.done.load(Relaxed));
            let caller = |work: Arc<Self>| async move {
                while start.elapsed() < 3 * SECOND {
                    work.cycle().await;
                }
            };
            JoinSet::from_iter((0..callers).map(|_| caller(self.clone()))).join_all().await;
            best =
                best.max((self.done.load(Relaxed) - done) as f64 / start.elapsed().as_secs_f64());
        }
        best
    }
}
