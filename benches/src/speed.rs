//! Lock-and-release cycles per second, with no contention.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{Relay, Server};
use tokio::task::JoinSet;

use crate::chart::Bar;
use crate::contenders::Contender;
use crate::contenders::Kind::{self, *};
use crate::rows;
use crate::sample::{Sample, cpu_micros, turns};
use crate::usage::client_cpu;

pub const ROUNDS: usize = 31;
const SLICE: Duration = Duration::from_millis(100);
const EVERYONE: &[Kind] = &[
    Batchlock,
    OnRuntime,
    Background,
    Keeping,
    AsyncRedisLock,
    Rslock,
    DistributedLock,
    KeyByKey,
    PlainLua,
    Floor,
];
const FEW: &[Kind] = &[Batchlock, Background, Keeping, AsyncRedisLock, KeyByKey];

#[derive(Clone, Copy)]
pub struct Workload {
    callers: usize,
    keys: usize,
    is_delayed: bool,
    /// Whether every cycle uses the same keys. Otherwise no key is used twice.
    repeats: bool,
}

impl Workload {
    pub fn direct(callers: usize, keys: usize) -> Self {
        Self { callers, keys, is_delayed: false, repeats: false }
    }

    pub fn name(self) -> String {
        let count = |number, noun| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        let delay = if self.is_delayed { ", 1 ms delay" } else { "" };
        let repeats = if self.repeats { ", same keys" } else { "" };
        format!("{}, {}{delay}{repeats}", count(self.callers, "caller"), count(self.keys, "key"))
    }
}

/// Processor times are in µs a cycle.
#[derive(Clone, Default)]
struct Figures {
    cycles_per_second: Sample,
    redis_cpu: Sample,
    client_cpu: Sample,
}

pub async fn run() -> Result<Vec<Bar>> {
    let server = Server::start();
    let relay = Relay::to(&server);
    relay.delay(Duration::from_millis(1));
    let direct = Workload::direct;
    let workloads = [
        direct(1, 1),
        direct(1, 10),
        direct(1, 100),
        direct(64, 1),
        direct(64, 2),
        direct(64, 10),
        direct(64, 100),
        Workload { repeats: true, ..direct(1, 10) },
        Workload { is_delayed: true, ..direct(1, 10) },
        Workload { is_delayed: true, repeats: true, ..direct(1, 10) },
    ];

    println!(
        "| Workload | Contender | Cycles/s | Redis µs/cycle | Client µs/cycle | × async-redis-lock | × key by key |\n|---|---|---|---|---|---|---|"
    );
    let mut bars = Vec::new();
    for workload in workloads.into_iter().filter(|it| rows::is_chosen(&it.name())) {
        let kinds = match workload.is_delayed || workload.repeats {
            _ if rows::are_narrowed() => &[Batchlock, AsyncRedisLock, KeyByKey],
            true => FEW,
            false => EVERYONE,
        };
        let url = if workload.is_delayed { relay.url() } else { server.url() };
        let results = compare(workload, kinds, &url, &server).await?;
        let figures = |kind| &results[kinds.iter().position(|it| *it == kind).unwrap()];
        for kind in kinds {
            let Figures { cycles_per_second: rate, redis_cpu, client_cpu } = figures(*kind);
            let over = |other: &Figures| rate.over(&other.cycles_per_second);
            let (peer, naive) = (over(figures(AsyncRedisLock)), over(figures(KeyByKey)));

            println!(
                "| {} | {} | {rate} | {:.1} | {:.1} | {peer:.2} | {naive:.1} |",
                workload.name(),
                kind.name(),
                redis_cpu.median(),
                client_cpu.median()
            );
        }
        let rate = |kind| &figures(kind).cycles_per_second;
        bars.push((workload.name(), rate(Batchlock).over(rate(AsyncRedisLock))));
    }
    Ok(bars)
}

async fn compare(
    workload: Workload,
    entrants: &[Kind],
    url: &str,
    server: &Server,
) -> Result<Vec<Figures>> {
    let mut contenders = Vec::new();
    for kind in entrants {
        let contender = Arc::new(Contender::connect(*kind, url).await?);
        slice(&contender, workload, "warm").await?;
        drain(server).await;
        contenders.push(contender);
    }
    let mut results = vec![Figures::default(); entrants.len()];
    for round in 0..ROUNDS {
        for index in turns(round, entrants.len()) {
            let (redis_before, client_before) = (cpu_micros(server), client_cpu()?);
            let (cycles, elapsed) =
                slice(&contenders[index], workload, &format!("{round}:{index}")).await?;
            drain(server).await;
            let (figures, client) =
                (&mut results[index], client_cpu()?.saturating_sub(client_before));
            figures.cycles_per_second.push(cycles / elapsed.as_secs_f64());
            figures.redis_cpu.push((cpu_micros(server) - redis_before) / cycles);
            figures.client_cpu.push(client.as_secs_f64() * 1e6 / cycles);
        }
    }
    Ok(results)
}

/// `name` sets its keys apart from every other slice's.
pub async fn slice(
    contender: &Arc<Contender>,
    workload: Workload,
    name: &str,
) -> Result<(f64, Duration)> {
    let batch = |caller| {
        Vec::from_iter((0..workload.keys).map(|key| format!("item:{name}:{caller}:{key}:")))
    };
    let (batches, start) = (Vec::from_iter((0..workload.callers).map(batch)), Instant::now());
    let run = |mut keys: Vec<String>| {
        let contender = contender.clone();
        async move {
            let mut cycles = 0_usize;
            while start.elapsed() < SLICE {
                if !workload.repeats {
                    let number = cycles.to_string();
                    for key in &mut keys {
                        key.truncate(key.trim_end_matches(|it| it != ':').len());
                        key.push_str(&number);
                    }
                }
                contender.cycle(&keys).await?;
                cycles += 1;
            }
            Ok(cycles)
        }
    };
    let cycles: Result<usize> =
        JoinSet::from_iter(batches.into_iter().map(run)).join_all().await.into_iter().sum();
    Ok((cycles? as f64, start.elapsed()))
}

/// Lets the releases finish that no caller waited for, so that they count against their own slice.
pub async fn drain(server: &Server) {
    let has_locks = || server.raw_keys().iter().any(|key| key.starts_with(b"lock:item:"));
    while has_locks() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
