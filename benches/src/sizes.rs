//! How one caller's cost grows with its batch.

use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::Locker;
use testkit::{Cluster, Server};

use crate::ours;
use crate::sample::{Sample, cpu_micros};

const ROUNDS: usize = 51;
const SLICE: Duration = Duration::from_millis(100);

/// A cycle's time and the servers' processor time for it, in µs.
#[derive(Clone, Default)]
struct Cost {
    time: Sample,
    server_time: Sample,
}

/// The cost of each batch. Every round measures them all, so that they share the machine's noise.
async fn time(url: &str, servers: &[Server], batches: &[Vec<String>]) -> Result<Vec<Cost>> {
    let locker = Locker::builder().max_keys(100_000).connect(url).await?;
    let cpu = || servers.iter().map(cpu_micros).sum::<f64>();
    let mut results = vec![Cost::default(); batches.len()];
    for _ in 0..ROUNDS {
        for (batch, cost) in batches.iter().zip(&mut results) {
            ours::cycle(&locker, batch).await?;
            let (cpu_before, start, mut cycles) = (cpu(), Instant::now(), 0.0);
            while start.elapsed() < SLICE {
                ours::cycle(&locker, batch).await?;
                cycles += 1.0;
            }
            cost.time.push(start.elapsed().as_secs_f64() * 1e6 / cycles);
            cost.server_time.push((cpu() - cpu_before) / cycles);
        }
    }
    Ok(results)
}

fn batch(start: &str, size: usize) -> Vec<String> {
    (0..size).map(|key| format!("{start}:{key}")).collect()
}

pub async fn on_one_server() -> Result<()> {
    let (server, sizes) = ([Server::start()], [1000, 10_000, 100_000]);
    let results = time(&server[0].url(), &server, &sizes.map(|size| batch("item", size))).await?;
    let per_key =
        |sample: &Sample, size: usize| sample.over(&Sample::from_iter([size as f64; ROUNDS]));
    println!("| Keys | µs a key | Redis µs a key | × the time at 1,000 |\n|---|---|---|---|");
    for (size, cost) in sizes.into_iter().zip(&results) {
        let (time, base) = (per_key(&cost.time, size), per_key(&results[0].time, sizes[0]));
        println!(
            "| {size} | {time:.2} | {:.2} | {:.2} |",
            per_key(&cost.server_time, size).median(),
            time.over(&base),
        );
    }
    Ok(())
}

pub async fn on_a_cluster() -> Result<()> {
    let cluster = Cluster::start();
    let batches = [batch("{tag}", 10), batch("item", 10), batch("{tag}", 100), batch("item", 100)];
    let results = time(&cluster.url(), &cluster.nodes, &batches).await?;
    println!("| Keys | Slots | µs a cycle | Redis µs a cycle, all nodes |\n|---|---|---|---|");
    for (batch, Cost { time, server_time }) in batches.iter().zip(results) {
        let slots = if batch[0].starts_with('{') { "one" } else { "many" };
        let server_time = server_time.median();
        println!("| {} | {slots} | {time} | {server_time:.0} |", batch.len());
    }
    Ok(())
}
