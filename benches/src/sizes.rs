//! How one caller's cost grows with its batch.

use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{Cluster, Server};

use crate::builds::{Build, Locker, Setup};
use crate::sample::{Sample, cpu_micros, turns};

const ROUNDS: usize = 51;
const SLICE: Duration = Duration::from_millis(100);

/// A cycle's time and the servers' processor time for it, in µs.
#[derive(Clone, Default)]
struct Cost {
    time: Sample,
    server_time: Sample,
}

/// For each batch, the cost with today's crate and with the first release.
async fn time(url: &str, servers: &[Server], batches: &[Vec<String>]) -> Result<Vec<[Cost; 2]>> {
    let (setup, mut lockers) = (Setup { max_keys: Some(100_000), ..Setup::default() }, Vec::new());
    for build in Build::BOTH {
        lockers.push(Locker::connect(build, setup, url).await?);
    }
    let cpu = || servers.iter().map(cpu_micros).sum::<f64>();
    let mut results = vec![<[Cost; 2]>::default(); batches.len()];
    for round in 0..ROUNDS {
        for (batch, costs) in batches.iter().zip(&mut results) {
            for index in turns(round, lockers.len()) {
                lockers[index].cycle(batch).await?;
                let (cpu_before, start, mut cycles) = (cpu(), Instant::now(), 0.0);
                while start.elapsed() < SLICE {
                    lockers[index].cycle(batch).await?;
                    cycles += 1.0;
                }
                costs[index].time.push(start.elapsed().as_secs_f64() * 1e6 / cycles);
                costs[index].server_time.push((cpu() - cpu_before) / cycles);
            }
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
    println!(
        "| Keys | µs a key | Redis µs a key | × the time at 1,000 | Speed × the release |\n|---|---|---|---|---|"
    );
    for (size, [today, released]) in sizes.into_iter().zip(&results) {
        let (time, base) = (per_key(&today.time, size), per_key(&results[0][0].time, sizes[0]));
        println!(
            "| {size} | {time:.2} | {:.2} | {:.2} | {:.2} |",
            per_key(&today.server_time, size).median(),
            time.over(&base),
            released.time.over(&today.time),
        );
    }
    Ok(())
}

pub async fn on_a_cluster() -> Result<()> {
    let cluster = Cluster::start();
    let batches = [batch("{tag}", 10), batch("item", 10), batch("{tag}", 100), batch("item", 100)];
    let results = time(&cluster.url(), &cluster.nodes, &batches).await?;
    println!(
        "| Keys | Slots | µs a cycle | Redis µs a cycle, all nodes | Speed × the release |\n|---|---|---|---|---|"
    );
    for (batch, [Cost { time, server_time }, released]) in batches.iter().zip(results) {
        let slots = if batch[0].starts_with('{') { "one" } else { "many" };
        let (server_time, ratio) = (server_time.median(), released.time.over(&time));
        println!("| {} | {slots} | {time} | {server_time:.0} | {ratio:.2} |", batch.len());
    }
    Ok(())
}
