//! Cycles that need no round trip: on the memory store, and nested calls that only borrow.

use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::Locker;
use testkit::Server;

use crate::ours;
use crate::sample::Sample;

const ROUNDS: usize = 15;
const SLICE: Duration = Duration::from_millis(100);

pub async fn run() -> Result<()> {
    let server = Server::start();
    let (memory, redis) = ("memory://", &*server.url());
    println!("| Workload | µs a cycle |\n|---|---|");
    for (name, url, size, is_nested) in [
        ("Memory store, 10 keys", memory, 10, false),
        ("Borrowing 1 key", redis, 1, true),
        ("Borrowing 10 keys", redis, 10, true),
    ] {
        let keys = Vec::from_iter((0..size).map(|key| format!("item:{key}")));
        let (locker, mut times) = (Locker::connect(url).await?, Sample::default());
        for _ in 0..ROUNDS {
            let (locker, keys) = (locker.clone(), keys.clone());
            let task = tokio::spawn(async move {
                let slice = micros_a_cycle(&locker, &keys);
                if is_nested {
                    locker.lock(&keys).run(async |_| slice.await).await?
                } else {
                    slice.await
                }
            });
            times.push(task.await??);
        }
        println!("| {name} | {times:.1} |");
    }
    Ok(())
}

async fn micros_a_cycle(locker: &Locker, keys: &[String]) -> Result<f64> {
    let (start, mut cycles) = (Instant::now(), 0.0);
    while start.elapsed() < SLICE {
        ours::cycle(locker, keys).await?;
        cycles += 1.0;
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / cycles)
}
