//! What a key with many readers or permits costs Redis, and how fast workers share out jobs.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use batchlock::{Guard, Locker, Mode, Request};
use futures_util::future::try_join_all;
use testkit::{Server, as_user};
use tokio::time::sleep;

use crate::sample::{Sample, cpu_micros};

/// Three rounds of renewals, at the default lease.
const WATCH: Duration = Duration::from_secs(10);
const CYCLES: usize = 200;
const JOBS: usize = 10_000;

pub async fn run() -> Result<()> {
    println!(
        "| Mode | Holders | Rights | µs an acquire | µs a release | µs a renewal | Renewals' scripts, share of a core | All Redis's share |\n|---|---|---|---|---|---|---|---|"
    );
    for mode in [Mode::Shared, Mode::Permit] {
        for (count, has_rights) in [(10, true), (100, true), (1000, true), (1000, false)] {
            let rights = if has_rights { "all" } else { "least" };
            println!(
                "| {mode:?} | {count} | {rights} | {} |",
                crowd(mode, count, has_rights).await?
            );
        }
    }
    println!("\n{}", drain().await?);
    Ok(())
}

fn request(locker: &Locker, mode: Mode) -> Request {
    let request = match mode {
        Mode::Shared => locker.lock_shared(["tenant:1"]),
        _ => locker.lock_permit("tenant:1", 1000),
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

/// Each holder has a locker of its own, as a process would.
async fn crowd(mode: Mode, count: usize, has_rights: bool) -> Result<String> {
    let server = Server::start();
    server.add_user(false);
    let url = if has_rights { server.url() } else { as_user(&server.url()) };
    let (last, mut guards) = (Locker::connect(&url).await?, Vec::new());
    for _ in 1..count {
        guards.push(request(&Locker::connect(&url).await?, mode).await?);
    }
    let guard = request(&last, mode).await?;
    // Each opens its connection for renewals.
    sleep(WATCH / 2).await;
    take_script_time(&server);
    let (before, start) = (cpu_micros(&server), Instant::now());
    sleep(WATCH).await;
    let (used, percent) =
        (cpu_micros(&server) - before, start.elapsed().as_micros() as f64 / 100.0);
    let (time, renewals) = take_script_time(&server);
    guard.release().await?;

    // Only those calls count that no renewal ran beside.
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..CYCLES {
        take_script_time(&server);
        let guard = request(&last, mode).await?;
        samples[0].push(take_script_time(&server));
        guard.release().await?;
        samples[1].push(take_script_time(&server));
    }
    let [acquire, release] = samples.map(|calls| {
        let alone = calls.into_iter().filter(|(_, count)| *count == 1.0);
        alone.map(|(time, _)| time).collect::<Sample>().median()
    });
    try_join_all(guards.into_iter().map(Guard::release)).await?;
    let (renewal, scripts, all) = (time / renewals, time / percent, used / percent);
    Ok(format!("{acquire:.0} | {release:.0} | {renewal:.0} | {scripts:.1}% | {all:.1}%"))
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
