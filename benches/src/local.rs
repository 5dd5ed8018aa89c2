//! Cycles that need no round trip: on the memory store, and nested calls that only borrow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::Server;

use crate::builds::{Build, Locker, Setup};
use crate::sample::{Sample, turns};

const ROUNDS: usize = 15;
const SLICE: Duration = Duration::from_millis(100);

pub async fn run() -> Result<()> {
    let server = Server::start();
    let (memory, redis) = ("memory://", &*server.url());
    println!("| Workload | µs a cycle | The release's | Speed × the release |\n|---|---|---|---|");
    for (name, url, size, is_nested) in [
        ("Memory store, 10 keys", memory, 10, false),
        ("Borrowing 1 key", redis, 1, true),
        ("Borrowing 10 keys", redis, 10, true),
    ] {
        let keys = Vec::from_iter((0..size).map(|key| format!("item:{key}")));
        let (mut lockers, mut times) = (Vec::new(), <[Sample; 2]>::default());
        for build in Build::BOTH {
            lockers.push(Arc::new(Locker::connect(build, Setup::default(), url).await?));
        }
        for index in (0..ROUNDS).flat_map(|round| turns(round, lockers.len())) {
            let (locker, keys) = (lockers[index].clone(), keys.clone());
            let task = tokio::spawn(async move {
                let slice = micros_a_cycle(&locker, &keys);
                if is_nested { locker.run(&keys, slice).await? } else { slice.await }
            });
            times[index].push(task.await??);
        }
        let [today, released] = &times;
        println!("| {name} | {today:.1} | {released:.1} | {:.1} |", released.over(today));
    }
    Ok(())
}

async fn micros_a_cycle(locker: &Locker, keys: &[String]) -> Result<f64> {
    let (start, mut cycles) = (Instant::now(), 0.0);
    while start.elapsed() < SLICE {
        locker.cycle(keys).await?;
        cycles += 1.0;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / cycles)
}
