//! Callers that want the same keys, most often over 4 lockers. Each pauses for as long as it holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{Cluster, Relay, Server};
use tokio::task::JoinSet;

use crate::chart::Bar;
use crate::contenders::Contender;
use crate::contenders::Kind::{self, *};
use crate::rows;
use crate::sample::{Sample, cpu_micros, turns};
use crate::usage::client_cpu;
use crate::waiting::{Mode, pause};

const ROUNDS: usize = 9;
const SLICE: Duration = Duration::from_secs(1);
const NARROWED_SLICE: Duration = Duration::from_millis(300);
const HEADER: &str = "| Workload | Lock | Grants/s | p99 wait, ms | Worst wait, ms | Longest of all, ms | Script calls a grant | Redis µs a grant | Client µs a grant | Real hold, ms |\n|---|---|---|---|---|---|---|---|---|---|";

const OURS: Kind = Batchlock;
const KEEPING: Kind = Keeping;
const PEER: Kind = AsyncRedisLock;
const OTHER_PEER: Kind = DistributedLock;

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    lockers: usize,
    callers: usize,
    batch: usize,
    keys: usize,
    mode: Mode,
    body: Duration,
    /// One more caller takes all the keys, and only its waits count.
    has_wide_caller: bool,
}

const HOT: Workload = Workload {
    name: "One hot key",
    lockers: 4,
    callers: 32,
    batch: 1,
    keys: 1,
    mode: Mode::Exclusive,
    body: Duration::from_millis(2),
    has_wide_caller: false,
};
const PAIRS: Workload = Workload { name: "2 keys of 16", batch: 2, keys: 16, ..HOT };
const EMPTY: Workload = Workload { name: "One hot key, empty bodies", body: Duration::ZERO, ..HOT };
const EMPTY_PAIRS: Workload =
    Workload { name: "2 keys of 16, empty bodies", body: Duration::ZERO, ..PAIRS };

#[derive(Default)]
struct Figures {
    grants_per_second: Sample,
    p99_ms: Sample,
    worst_ms: Sample,
    calls_per_grant: Sample,
    redis_cpu: Sample,
    client_cpu: Sample,
    hold_ms: Sample,
}

pub async fn hand_overs() -> Result<Vec<Bar>> {
    let wide =
        Workload { name: "All 20 among single keys", keys: 20, has_wide_caller: true, ..HOT };
    let name = "2 keys of 16, one locker, empty bodies";
    let alone = Workload { name, lockers: 1, body: Duration::ZERO, ..PAIRS };
    let permits = Workload { name: "5 permits of one key", mode: Mode::Permit(5), ..HOT };
    println!("{HEADER}");
    let server = [Server::start()];
    let url = server[0].url();
    let (relay, name) = (Relay::to(&server[0]), "2 keys of 16, empty bodies, 0.5 ms delay");
    relay.delay(Duration::from_micros(500));
    let mut bars = Vec::new();
    for (workload, entrants, url) in [
        (alone, &[OURS, PEER][..], &url),
        (EMPTY, &[OURS, PEER], &url),
        (EMPTY_PAIRS, &[OURS, PEER], &url),
        (Workload { name, ..EMPTY_PAIRS }, &[OURS, PEER], &relay.url()),
        (HOT, &[OURS, PEER, OTHER_PEER], &url),
        (PAIRS, &[OURS, PEER], &url),
        (permits, &[OURS, OTHER_PEER], &url),
        (wide, &[OURS, PEER], &url),
    ] {
        bars.extend(compare(workload, entrants, url, &server).await?);
    }
    let (cluster, name) = (Cluster::start(), "The same on a cluster");
    compare(Workload { name, ..wide }, &[OURS], &cluster.url(), &cluster.nodes).await?;
    Ok(bars)
}

pub async fn keeping() -> Result<()> {
    let delayed = Workload { name: "One hot key, 1 ms delay", ..HOT };
    // tokio's timer adds about 1 ms to a body, and its real length decides how many fit in a turn.
    let body = Duration::from_millis(1);
    let shorter = Workload { name: "The same, with shorter bodies", body, ..HOT };
    let readers =
        Workload { name: "One shared key, empty bodies", callers: 64, mode: Mode::Shared, ..EMPTY };
    println!("{HEADER}");
    let server = [Server::start()];
    let (url, relay) = (server[0].url(), Relay::to(&server[0]));
    relay.delay(Duration::from_millis(1));
    compare(EMPTY, &[KEEPING, OURS, PEER], &url, &server).await?;
    compare(delayed, &[KEEPING, OURS, PEER], &relay.url(), &server).await?;
    compare(shorter, &[KEEPING, OURS, PEER], &relay.url(), &server).await?;
    compare(readers, &[KEEPING, OURS, OTHER_PEER], &url, &server).await?;
    compare(PAIRS, &[KEEPING, PEER], &url, &server).await?;
    Ok(())
}

/// Prints each entrant's figures, and then the ratios of batchlock to the rest. Returns the bar for the
/// chart, if async-redis-lock took part.
async fn compare(
    workload: Workload,
    entrants: &[Kind],
    url: &str,
    servers: &[Server],
) -> Result<Option<Bar>> {
    if !rows::is_chosen(workload.name) {
        return Ok(None);
    }
    let mut all = Vec::new();
    for &kind in entrants {
        let mut lockers = Vec::new();
        for _ in 0..workload.lockers {
            lockers.push(Arc::new(Contender::connect(kind, url).await?));
        }
        all.push((lockers, Figures::default()));
    }
    for round in 0..ROUNDS {
        for index in turns(round, all.len()) {
            let (lockers, figures) = &mut all[index];
            figures.add_round(workload, lockers, servers, round as u64).await?;
        }
    }

    let results = entrants.iter().zip(all.iter().map(|(_, figures)| figures));
    results.clone().for_each(|(entrant, figures)| figures.print(workload, entrant.name()));
    let rate = |kind| Some(&results.clone().find(|(it, _)| **it == kind)?.1.grants_per_second);
    let ratios = rate(OURS).zip(rate(PEER)).map(|(ours, theirs)| ours.over(theirs));
    let (ours, others): (Vec<_>, Vec<_>) =
        results.partition(|(it, _)| [OURS, KEEPING].contains(it));
    for (entrant, figures) in ours {
        for (other, theirs) in &others {
            figures.print_ratio(
                workload,
                theirs,
                &format!("{} × {}", entrant.name(), other.name()),
            );
        }
    }
    Ok(ratios.map(|ratios| (workload.name.to_owned(), ratios)))
}

impl Figures {
    async fn add_round(
        &mut self,
        workload: Workload,
        lockers: &[Arc<Contender>],
        servers: &[Server],
        round: u64,
    ) -> Result<()> {
        let Workload { callers, mode, body, has_wide_caller, .. } = workload;
        let calls = || servers.iter().map(Server::script_calls).sum::<u64>();
        let redis_cpu = || servers.iter().map(cpu_micros).sum::<f64>();
        let (redis_before, client_before) = (redis_cpu(), client_cpu()?);
        let (calls_before, start) = (calls(), Instant::now());
        let slice = if rows::are_narrowed() { NARROWED_SLICE } else { SLICE };
        let caller = |number: usize| {
            let locker = lockers[number % lockers.len()].clone();
            let mut rng = fastrand::Rng::with_seed(100 * round + number as u64);
            let size = if number == callers { workload.keys } else { workload.batch };
            let mut keys = Vec::from_iter((0..workload.keys).map(|key| format!("key:{key}")));
            async move {
                let mut waits = Vec::new();
                // A wait that is still open when time is up is seen to its end, and counted.
                while start.elapsed() < slice {
                    rng.shuffle(&mut keys);
                    waits.push((number, locker.hold(&keys[..size], mode, body).await?));
                    pause(body).await;
                }
                Ok(waits)
            }
        };
        let tasks = JoinSet::from_iter((0..callers + usize::from(has_wide_caller)).map(caller));
        let (waits, elapsed) = (tasks.join_all().await, start.elapsed());
        let waits = waits.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let (grants, millis) = (waits.len() as f64, |span: &Duration| span.as_secs_f64() * 1e3);
        self.grants_per_second.push(grants / elapsed.as_secs_f64());
        self.calls_per_grant.push((calls() - calls_before) as f64 / grants);
        self.redis_cpu.push((redis_cpu() - redis_before) / grants);
        self.client_cpu.push(millis(&client_cpu()?.saturating_sub(client_before)) * 1e3 / grants);
        self.hold_ms.push(waits.iter().map(|(_, [_, held])| millis(held)).sum::<f64>() / grants);
        let counted = waits.iter().filter(|(number, _)| !has_wide_caller || *number == callers);
        let waits: Sample = counted.map(|(_, [wait, _])| millis(wait)).collect();
        self.p99_ms.push(waits.quantile(0.99));
        self.worst_ms.push(waits.quantile(1.0));
        Ok(())
    }

    fn print_ratio(&self, workload: Workload, other: &Self, name: &str) {
        let rate = self.grants_per_second.over(&other.grants_per_second);
        let (p99, worst) = (self.p99_ms.over(&other.p99_ms), self.worst_ms.over(&other.worst_ms));
        println!("| {} | {name} | {rate:.2} | {p99:.2} | {worst:.2} | | | | | |", workload.name);
    }

    fn print(&self, workload: Workload, lock: &str) {
        let Self { grants_per_second, p99_ms, worst_ms, calls_per_grant, hold_ms, .. } = self;
        println!(
            "| {} | {lock} | {grants_per_second} | {p99_ms:.1} | {worst_ms} | {:.0} | {:.3} | {:.0} | {:.0} | {:.2} |",
            workload.name,
            worst_ms.quantile(1.0),
            calls_per_grant.median(),
            self.redis_cpu.median(),
            self.client_cpu.median(),
            hold_ms.median()
        );
    }
}
