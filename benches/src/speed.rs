//! Lock-and-release cycles per second, with no contention.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{Relay, Server};
use tokio::task::JoinSet;

use crate::builds::Build;
use crate::chart;
use crate::contenders::Contender;
use crate::contenders::Kind::{self, *};
use crate::sample::{Sample, cpu_micros, turns};

const ROUNDS: usize = 51;
const SLICE: Duration = Duration::from_millis(100);
const EVERYONE: &[Kind] =
    &[Batchlock, OnRuntime, AsyncRedisLock, Rslock, KeyByKey, PlainLua, Floor];
const DELAYED: &[Kind] = &[Batchlock, Background, AsyncRedisLock, KeyByKey];

#[derive(Clone, Copy)]
struct Workload {
    callers: usize,
    keys: usize,
    is_delayed: bool,
    /// How many different batches each caller goes through.
    batches: usize,
}

impl Workload {
    fn name(self) -> String {
        let count = |number, noun| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        let delay = if self.is_delayed { ", 1 ms delay" } else { "" };
        let repeats = if self.batches == 1 { ", same keys" } else { "" };
        format!("{}, {}{delay}{repeats}", count(self.callers, "caller"), count(self.keys, "key"))
    }
}

pub async fn run(server_name: &str) -> Result<()> {
    let server = Server::start();
    let mut everyone = EVERYONE.to_vec();
    if server.has_command("msetex") {
        server.run(("ACL", "SETUSER", "plain", "on", "nopass", "~*", "&*", "+@all", "-msetex"));
        everyone.insert(2, NoMsetex);
    }
    let relay = Relay::to(&server);
    relay.delay(Duration::from_millis(1));
    let direct = |callers, keys| Workload { callers, keys, is_delayed: false, batches: 8 };
    let delayed = |batches| Workload { callers: 1, keys: 10, is_delayed: true, batches };
    let workloads = [
        direct(1, 10),
        direct(1, 100),
        direct(64, 1),
        direct(64, 2),
        direct(64, 10),
        direct(64, 100),
        delayed(8),
        delayed(1),
    ];

    println!(
        "| Workload | Contender | Cycles/s | Redis µs/cycle | × async-redis-lock | × key by key | × the release |\n|---|---|---|---|---|---|---|"
    );
    let mut bars = Vec::new();
    for workload in workloads {
        let (kinds, url) = if workload.is_delayed {
            (DELAYED, relay.url())
        } else {
            (&everyone[..], server.url())
        };
        let mut entrants = Vec::new();
        for kind in kinds {
            let builds = if kind.is_ours() { &Build::BOTH[..] } else { &[Build::Today] };
            entrants.extend(builds.iter().map(|build| (*kind, *build)));
        }
        let results = compare(workload, &entrants, &url, &server).await?;
        let result =
            |kind, build| Some(&results[entrants.iter().position(|it| *it == (kind, build))?]);
        let today = |kind| result(kind, Build::Today).unwrap();
        for kind in kinds {
            let (rate, cpu) = today(*kind);
            let (peer, naive) =
                (rate.over(&today(AsyncRedisLock).0), rate.over(&today(KeyByKey).0));
            let gain =
                result(*kind, Build::Released).map(|(old, _)| format!("{:.2}", rate.over(old)));
            println!(
                "| {} | {} | {rate} | {:.1} | {peer:.2} | {naive:.1} | {} |",
                workload.name(),
                kind.name(),
                cpu.median(),
                gain.unwrap_or_default()
            );
        }
        if !workload.is_delayed {
            bars.push((
                workload.name(),
                kinds.iter().map(|kind| (*kind, today(*kind).0.median())).collect(),
            ));
        }
    }
    Ok(std::fs::write(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.svg"),
        chart::draw(server_name, &bars),
    )?)
}

/// Each contender's cycles per second, and Redis's processor time for each cycle.
async fn compare(
    workload: Workload,
    entrants: &[(Kind, Build)],
    url: &str,
    server: &Server,
) -> Result<Vec<(Sample, Sample)>> {
    let mut contenders = Vec::new();
    for (kind, build) in entrants {
        let contender = Arc::new(Contender::connect(*kind, *build, url).await?);
        slice(&contender, workload, contenders.len()).await?;
        contenders.push(contender);
    }
    let mut results = vec![(Sample::default(), Sample::default()); entrants.len()];
    for round in 0..ROUNDS {
        for index in turns(round, entrants.len()) {
            let cpu_before = cpu_micros(server);
            let (cycles, elapsed) = slice(&contenders[index], workload, index).await?;
            results[index].0.push(cycles / elapsed.as_secs_f64());
            results[index].1.push((cpu_micros(server) - cpu_before) / cycles);
        }
    }
    Ok(results)
}

async fn slice(
    contender: &Arc<Contender>,
    workload: Workload,
    space: usize,
) -> Result<(f64, Duration)> {
    let batch = |caller, batch| {
        Vec::from_iter(
            (0..workload.keys).map(|key| format!("item:{space:x}:{caller}:{batch}:{key}")),
        )
    };
    let batches =
        |caller| Vec::from_iter((0..workload.batches).map(|number| batch(caller, number)));
    let callers: Vec<_> = (0..workload.callers).map(batches).collect();
    let start = Instant::now();
    let run = |batches: Vec<Vec<String>>| {
        let contender = contender.clone();
        async move {
            let mut cycles = 0;
            while start.elapsed() < SLICE {
                contender.cycle(&batches[cycles % batches.len()]).await?;
                cycles += 1;
            }
            Ok(cycles)
        }
    };
    let cycles: Result<usize> =
        JoinSet::from_iter(callers.into_iter().map(run)).join_all().await.into_iter().sum();
    Ok((cycles? as f64, start.elapsed()))
}
