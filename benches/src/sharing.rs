//! What a key with many readers or permits costs Redis, and how fast workers share out jobs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use batchlock::{Guard, Locker, Mode, Request};
use futures_util::future::try_join_all;
use testkit::Server;
use tokio::time::sleep;

use crate::sample::Sample;

/// Three rounds of renewals, at the default lease.
const WATCH: Duration = Duration::from_secs(10);
const LONG: Duration = Duration::from_secs(3600);
const CYCLES: usize = 1000;
const JOBS: usize = 10_000;

pub async fn run() -> Result<()> {
    println!(
        "| Mode | Holders | µs an acquire | µs a release | Both, × among 10 | µs a renewal |\n|---|---|---|---|---|---|"
    );
    for mode in [Mode::Shared, Mode::Permit] {
        let few = Crowd::gather(mode, 10).await?;
        for count in [10, 1000, 100_000] {
            println!(
                "| {mode:?} | {count} | {} |",
                Crowd::gather(mode, count).await?.measure(&few).await?
            );
        }
    }
    println!("\n{}", drain().await?);
    Ok(())
}

fn request(locker: &Locker, mode: Mode) -> Request {
    let request = match mode {
        Mode::Shared => locker.lock_shared(["tenant:1"]),
        _ => locker.lock_permit("tenant:1", u32::MAX),
    };
    request.label("shop::orders::place")
}

/// The scripts' time in µs, and their count, since this was last asked.
fn take_script_time(server: &Server) -> (f64, f64) {
    let stats = server.info::<String>("cmdstat_evalsha").unwrap_or_default();
    let field = |index| stats.split([',', '=']).nth(index).and_then(|it: &str| it.parse().ok());
    server.run(("CONFIG", "RESETSTAT"));
    (field(3).unwrap_or(0.0), field(1).unwrap_or(0.0))
}

/// A key that lacks one of its holders, and the locker that will be the last.
struct Crowd {
    mode: Mode,
    last: Locker,
    /// The guards that are renewed while the crowd is measured.
    renewed: Vec<Guard>,
    /// The guards whose lease outlasts the measurement.
    lasting: Vec<Guard>,
    server: Server,
}

impl Crowd {
    /// Each holder has a locker of its own, up to 1,000. Further readers are detached, because a locker's
    /// readers would count as one holder. Further permits have a long lease, because their renewals would
    /// leave no gap in which to time a cycle alone.
    async fn gather(mode: Mode, count: usize) -> Result<Self> {
        let (server, mut lockers) = (Server::start(), Vec::new());
        let (mut renewed, mut lasting) = (Vec::new(), Vec::new());
        for _ in 1..count.min(1000) {
            lockers.push(Locker::connect(server.url()).await?);
        }
        for (number, locker) in (1..count).zip(lockers.iter().cycle()) {
            let request = request(locker, mode);
            match mode {
                _ if number <= lockers.len() => renewed.push(request.await?),
                Mode::Shared => _ = request.await?.detach(LONG).await?,
                _ => lasting.push(request.lease(LONG).await?),
            }
        }
        Ok(Self { mode, last: Locker::connect(server.url()).await?, renewed, lasting, server })
    }

    /// Its cycles take turns with those of a crowd of `few`.
    async fn measure(self, few: &Self) -> Result<String> {
        // Each locker opens its connection for renewals.
        sleep(WATCH / 2).await;
        take_script_time(&self.server);
        sleep(WATCH).await;
        let renewal = take_script_time(&self.server).0 / (3 * self.renewed.len()) as f64;

        let [mut acquires, mut releases, mut ratios] = <[Sample; 3]>::default();
        for _ in 0..CYCLES {
            if let Some(([acquire, release], among_few)) =
                self.cycle().await?.zip(few.cycle().await?)
            {
                acquires.push(acquire);
                releases.push(release);
                ratios.push((acquire + release) / among_few.iter().sum::<f64>());
            }
        }
        for guard in self.renewed.into_iter().chain(self.lasting) {
            guard.release().await?;
        }
        let (acquire, release) = (acquires.median(), releases.median());
        Ok(format!("{acquire:.0} | {release:.0} | {ratios:.2} | {renewal:.0}"))
    }

    /// The scripts' time for an acquire and for its release, unless a renewal ran beside them.
    async fn cycle(&self) -> Result<Option<[f64; 2]>> {
        take_script_time(&self.server);
        let guard = request(&self.last, self.mode).await?;
        let acquire = take_script_time(&self.server);
        guard.release().await?;
        let calls = [acquire, take_script_time(&self.server)];
        Ok(calls.iter().all(|(_, count)| *count == 1.0).then(|| calls.map(|(time, _)| time)))
    }
}

/// Eight lockers each take any ten of the oldest hundred jobs, and free each by itself.
async fn drain() -> Result<String> {
    let (server, mut workers) = (Server::start(), Vec::new());
    let to_do = Arc::new(Mutex::new(BTreeSet::from_iter(0..JOBS)));
    let start = Instant::now();
    for _ in 0..8 {
        let (locker, to_do) = (Locker::connect(server.url()).await?, to_do.clone());
        workers.push(tokio::spawn(async move {
            let mut done = 0;
            loop {
                let oldest = Vec::from_iter(to_do.lock().unwrap().iter().copied().take(100));
                let jobs = locker.lock_any(oldest, 10).await?.split();
                if jobs.is_empty() {
                    return anyhow::Ok(done);
                }
                for job in jobs {
                    let number: usize = job.keys().collect::<String>().parse()?;
                    done += usize::from(to_do.lock().unwrap().remove(&number));
                }
            }
        }));
    }
    let done = try_join_all(workers).await?.into_iter().sum::<Result<usize>>()?;
    ensure!(done == JOBS, "{done} jobs were done");
    let (time, calls) = (start.elapsed(), server.script_calls());
    Ok(format!("8 workers drained {JOBS} empty jobs in {time:.2?}, with {calls} calls."))
}
