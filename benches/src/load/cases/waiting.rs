//! What waiting and holding cost Redis.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use batchlock::{Guard, Locker};
use futures_util::future::try_join_all;
use testkit::Server;
use tokio::time::sleep;

use crate::sample::{Sample, cpu_micros};

/// Long enough for every long-wait warning to be given, and every row to be posted.
const SETTLING: Duration = Duration::from_secs(8);
/// Long enough for every row to be posted again twice.
const WATCH: Duration = Duration::from_secs(16);
/// How often a nested waiter looks for a deadlock.
const SEARCH_INTERVAL: Duration = Duration::from_secs(20);

async fn connect(server: &Server) -> Result<Locker> {
    Ok(Locker::builder().wait(Duration::MAX).max_keys(100_000).connect(server.url()).await?)
}

async fn share_of_a_core(server: &Server) -> f64 {
    sleep(SETTLING).await;
    let (before, start) = (cpu_micros(server), Instant::now());
    sleep(WATCH).await;
    100.0 * (cpu_micros(server) - before) / start.elapsed().as_micros() as f64
}

pub async fn idle_lockers(count: usize) -> Result<String> {
    let server = Server::start();
    let guard = connect(&server).await?.lock(["leader"]).await?;
    let mut waiters = Vec::new();
    for _ in 0..count {
        let turn = connect(&server).await?.lock(["leader"]).run(async |held| held.fence("leader"));
        waiters.push(tokio::spawn(turn));
        // Arrivals closer than a round trip have no order.
        sleep(Duration::from_millis(5)).await;
    }
    let (share, start) = (share_of_a_core(&server).await, Instant::now());
    guard.release().await?;
    let fences = try_join_all(waiters).await?.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (each, order) =
        (start.elapsed() / count as u32, if fences.is_sorted() { "in" } else { "OUT OF" });
    Ok(format!("Redis {share:.1}%; served {order} order, {each:.1?} each"))
}

/// The lockers wait for one of five permits, or to read a key that a writer has. Either way, each
/// heartbeat must look at how the key is held.
pub async fn idle_sharers(count: usize, wants_permit: bool) -> Result<String> {
    let server = Server::start();
    let (holder, mut guards, mut waiters) = (connect(&server).await?, Vec::new(), Vec::new());
    for _ in 0..if wants_permit { 5 } else { 1 } {
        let held = if wants_permit { holder.lock_permit("key", 5) } else { holder.lock(["key"]) };
        guards.push(held.await?);
    }
    for _ in 0..count {
        let locker = connect(&server).await?;
        let wanted =
            if wants_permit { locker.lock_permit("key", 5) } else { locker.lock_shared(["key"]) };
        waiters.push(tokio::spawn(wanted.run(async |_| ())));
        sleep(Duration::from_millis(5)).await;
    }
    let share = share_of_a_core(&server).await;
    drop(guards);
    try_join_all(waiters).await?.into_iter().collect::<Result<(), _>>()?;
    Ok(format!("Redis {share:.1}%"))
}

/// Each locker holds a key of its own, and inside that waits for the first key, or in a chain for the key of
/// the locker before it. No wait is in a cycle. The time that is watched includes a search by each.
pub async fn nested_lockers(count: usize, is_chain: bool) -> Result<String> {
    let server = Server::start();
    let (guard, mut waiters) = (connect(&server).await?.lock([0]).await?, Vec::new());
    for number in 1..=count {
        let locker = connect(&server).await?;
        let own = locker.lock([number]).await?;
        let wanted = locker.lock([if is_chain { number - 1 } else { 0 }]);
        waiters.push(tokio::spawn(async move { own.lend(wanted.run(async |_| ())).await }));
    }
    sleep(SETTLING).await;
    let (before, start) = (cpu_micros(&server), Instant::now());
    sleep(SEARCH_INTERVAL).await;
    let share = 100.0 * (cpu_micros(&server) - before) / start.elapsed().as_micros() as f64;
    guard.release().await?;
    try_join_all(waiters).await?.into_iter().collect::<Result<(), _>>()?;
    Ok(format!("Redis {share:.1}%"))
}

/// Ten lockers hold the permits of one key between them, with the default lease.
pub async fn permit_holders(count: usize) -> Result<String> {
    let (server, mut guards) = (Server::start(), Vec::new());
    for _ in 0..10 {
        let locker = connect(&server).await?;
        let permit = |_| locker.lock_permit("key", u32::MAX).into_future();
        guards.push(try_join_all((0..count / 10).map(permit)).await?);
    }
    let share = share_of_a_core(&server).await;
    try_join_all(guards.into_iter().flatten().map(Guard::release)).await?;
    Ok(format!("Redis {share:.1}%"))
}

pub async fn distinct_keys(count: usize) -> Result<String> {
    let server = Server::start();
    let (guard, locker) = (connect(&server).await?.lock(0..count).await?, connect(&server).await?);
    let waiters =
        Vec::from_iter((0..count).map(|key| tokio::spawn(locker.lock([key]).run(async |_| ()))));
    let share = share_of_a_core(&server).await;
    ensure!(
        !waiters.iter().any(|waiter| waiter.is_finished()),
        "Redis {share:.0}%, and waiters gave up"
    );
    guard.release().await?;
    try_join_all(waiters).await?.into_iter().collect::<Result<(), _>>()?;
    Ok(format!("Redis {share:.1}%"))
}

/// Measures two servers in turn. Only one of them has the waiter.
pub async fn unrelated_waiter(callers: usize) -> Result<String> {
    let servers = [Server::start(), Server::start()];
    let lockers = [connect(&servers[0]).await?, connect(&servers[1]).await?];
    let _held = connect(&servers[1]).await?.lock(["other"]).await?;
    let _waiter = tokio::spawn(connect(&servers[1]).await?.lock(["other"]).into_future());
    let mut costs = [Sample::default(), Sample::default()];
    for round in 0..61 {
        for side in crate::sample::turns(round, 2) {
            let (before, end) =
                (cpu_micros(&servers[side]), Instant::now() + Duration::from_millis(100));
            let caller = |key| {
                let locker = lockers[side].clone();
                tokio::spawn(async move {
                    let mut cycles = 0;
                    while Instant::now() < end {
                        locker.lock([key]).run(async |_| cycles += 1).await?;
                    }
                    anyhow::Ok(cycles)
                })
            };
            let cycles =
                try_join_all((0..callers).map(caller)).await?.into_iter().sum::<Result<u32>>()?;
            costs[side].push((cpu_micros(&servers[side]) - before) / f64::from(cycles));
        }
    }
    Ok(format!("Redis's time a cycle × {:.2}", costs[1].over(&costs[0])))
}
