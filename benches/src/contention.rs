//! Callers that want the same keys: 4 lockers of 8 callers, each holding 2 ms and pausing 2 ms.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_redis_lock::options::Options;
use testkit::{Cluster, Server};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::builds::{Build, Locker, Setup};
use crate::contenders::client;
use crate::sample::{Sample, turns};

const LOCKERS: usize = 4;
const CALLERS: usize = 32;
const HOLD: Duration = Duration::from_millis(2);
const ROUNDS: usize = 9;
const SLICE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    batch: usize,
    keys: usize,
    /// One more caller takes all the keys, and only its waits count.
    has_wide_caller: bool,
}

enum Lock {
    Ours(Locker),
    Peer(Box<async_redis_lock::Locker>),
}

impl Lock {
    /// Returns how long it waited, and how long it held.
    async fn hold(&self, keys: &[String]) -> Result<[Duration; 2]> {
        let start = Instant::now();
        let work = async || {
            let waited = start.elapsed();
            sleep(HOLD).await;
            [waited, start.elapsed() - waited]
        };
        match self {
            Self::Ours(locker) => locker.run(keys, work()).await,
            Self::Peer(locker) => {
                let options = Options::new().retry(Duration::from_millis(1)).timeout(None);
                let lock = locker.acquire_with_options(&options, keys).await?;
                let times = work().await;
                lock.release().await?;
                Ok(times)
            }
        }
    }
}

#[derive(Default)]
struct Figures {
    grants_per_second: Sample,
    p99_ms: Sample,
    worst_ms: Sample,
    calls_per_grant: Sample,
    hold_ms: Sample,
}

pub async fn run() -> Result<()> {
    let hot = Workload { name: "One hot key", batch: 1, keys: 1, has_wide_caller: false };
    let pairs = Workload { name: "2 keys of 16", batch: 2, keys: 16, has_wide_caller: false };
    let wide =
        Workload { name: "All 20 among single keys", batch: 1, keys: 20, has_wide_caller: true };
    println!(
        "| Workload | Lock | Grants/s | p99 wait, ms | Worst wait, ms | Script calls a grant | Real hold, ms |\n|---|---|---|---|---|---|---|"
    );
    let server = [Server::start()];
    let [today, released] = Build::BOTH.map(Some);
    for workload in [hot, pairs, wide] {
        let [ours, released, peer] =
            compare(workload, [today, released, None], &server[0].url(), &server).await?;
        ours.print(workload, "batchlock");
        released.print(workload, "the release");
        peer.print(workload, "async-redis-lock");
        ours.print_ratio(workload, &peer, "async-redis-lock");
        ours.print_ratio(workload, &released, "the release");
    }
    let cluster = Cluster::start();
    let [ours, released] = compare(wide, [today, released], &cluster.url(), &cluster.nodes).await?;
    ours.print(wide, "batchlock on a cluster");
    ours.print_ratio(wide, &released, "the release on a cluster");
    Ok(())
}

/// The contender with no build is the peer.
async fn compare<const N: usize>(
    workload: Workload,
    builds: [Option<Build>; N],
    url: &str,
    servers: &[Server],
) -> Result<[Figures; N]> {
    let (mut locks, mut figures) = (Vec::new(), builds.map(|_| Figures::default()));
    for build in builds {
        locks.push(connect(url, build).await?);
    }
    for round in 0..ROUNDS {
        for index in turns(round, N) {
            figures[index].add_round(workload, &locks[index], servers, round as u64).await?;
        }
    }
    Ok(figures)
}

async fn connect(url: &str, build: Option<Build>) -> Result<Vec<Arc<Lock>>> {
    let mut locks = Vec::new();
    for _ in 0..LOCKERS {
        locks.push(Arc::new(match build {
            Some(build) => Lock::Ours(Locker::connect(build, Setup::default(), url).await?),
            None => Lock::Peer(async_redis_lock::Locker::from_client(client(url)?).await?.into()),
        }));
    }
    Ok(locks)
}

impl Figures {
    async fn add_round(
        &mut self,
        workload: Workload,
        locks: &[Arc<Lock>],
        servers: &[Server],
        round: u64,
    ) -> Result<()> {
        let calls = || servers.iter().map(Server::script_calls).sum::<u64>();
        let (calls_before, start) = (calls(), Instant::now());
        let caller = |number: usize| {
            let (lock, mut rng) = (
                locks[number % LOCKERS].clone(),
                fastrand::Rng::with_seed(100 * round + number as u64),
            );
            let size = if number == CALLERS { workload.keys } else { workload.batch };
            async move {
                let mut waits = Vec::new();
                // A wait that is still open when time is up is seen to its end, and counted.
                while start.elapsed() < SLICE {
                    let keys = rng
                        .choose_multiple(0..workload.keys, size)
                        .into_iter()
                        .map(|key| format!("key:{key}"));
                    waits.push((number, lock.hold(&Vec::from_iter(keys)).await?));
                    sleep(HOLD).await;
                }
                Ok(waits)
            }
        };
        let callers =
            JoinSet::from_iter((0..CALLERS + usize::from(workload.has_wide_caller)).map(caller));
        let waits = callers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        self.grants_per_second.push(waits.len() as f64 / start.elapsed().as_secs_f64());
        self.calls_per_grant.push((calls() - calls_before) as f64 / waits.len() as f64);
        self.hold_ms.push(
            waits.iter().map(|(_, [_, held])| held.as_secs_f64() * 1e3).sum::<f64>()
                / waits.len() as f64,
        );
        let counted =
            waits.iter().filter(|(number, _)| !workload.has_wide_caller || *number == CALLERS);
        let waits: Sample = counted.map(|(_, [wait, _])| wait.as_secs_f64() * 1e3).collect();
        self.p99_ms.push(waits.quantile(0.99));
        self.worst_ms.push(waits.quantile(1.0));
        Ok(())
    }

    fn print_ratio(&self, workload: Workload, other: &Self, name: &str) {
        let rate = self.grants_per_second.over(&other.grants_per_second);
        let (p99, worst) = (self.p99_ms.over(&other.p99_ms), self.worst_ms.over(&other.worst_ms));
        println!("| {} | × {name} | {rate:.2} | {p99:.2} | {worst:.2} | | |", workload.name);
    }

    fn print(&self, workload: Workload, lock: &str) {
        let Self { grants_per_second, p99_ms, worst_ms, calls_per_grant, hold_ms } = self;
        println!(
            "| {} | {lock} | {grants_per_second} | {p99_ms} | {worst_ms} | {:.1} | {:.2} |",
            workload.name,
            calls_per_grant.median(),
            hold_ms.median()
        );
    }
}
