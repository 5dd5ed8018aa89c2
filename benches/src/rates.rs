//! How fast a rate is, how much of its limit it gives, and how much memory it takes in Redis.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::{ErrorKind, Locker, Permit};
use futures_util::future::try_join_all;
use redis::Script;
use testkit::Server;

use crate::sample::{Sample, cpu_micros, turns};
use crate::usage::client_cpu;

const CALLERS: usize = 64;
const ROUNDS: usize = 31;
const SLICE: Duration = Duration::from_millis(150);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// The usual sliding-window log, with no queue and no weights.
const PLAIN_SCRIPT: &str = "
    local time = redis.call('TIME')
    local now = time[1] * 1000 + math.floor(time[2] / 1000)
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[2])
    if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
    redis.call('ZADD', KEYS[1], now, ARGV[3])
    redis.call('PEXPIRE', KEYS[1], ARGV[2])
    return 1";

pub async fn run() -> Result<()> {
    println!(
        "| Tries by {CALLERS} callers | Tries a second | × a plain script | µs in Redis; the script's | µs in the client; the script's |\n|---|---|---|---|---|"
    );
    for (name, limit) in [("All are granted", u32::MAX), ("Nearly all are refused", 1000)] {
        println!("| {name} | {} |", tries(limit).await?);
    }
    println!(
        "\n| Rate, with {CALLERS} callers that wait | Lockers | Share of the limit given |\n|---|---|---|"
    );
    for (limit, window, weights) in
        [(100, SECOND, 1), (10, SECOND / 10, 1), (10_000, SECOND, 1), (10_000, SECOND, 100)]
    {
        for lockers in [1, 4] {
            let share =
                saturation(Permit::new("rate", limit).per(window), limit, window, weights, lockers)
                    .await?;
            let weights =
                if weights > 1 { format!(", weights from 1 to {weights}") } else { String::new() };
            println!("| {limit} per {window:?}{weights} | {lockers} | {share:.1}% |");
        }
    }
    println!("\n{}", memory().await?);
    Ok(())
}

/// Runs `call` again and again in each caller, for this long. Returns the sum of what it returned.
async fn call_for<F>(
    span: Duration,
    call: impl Fn(usize) -> F + Clone + Send + 'static,
) -> Result<u64>
where
    F: Future<Output = Result<u64>> + Send,
{
    let end = Instant::now() + span;
    let caller = |number| {
        let call = call.clone();
        tokio::spawn(async move {
            let mut sum = 0;
            while Instant::now() < end {
                let done = call(number).await?;
                sum += if Instant::now() < end { done } else { 0 };
            }
            anyhow::Ok(sum)
        })
    };
    try_join_all((0..CALLERS).map(caller)).await?.into_iter().sum()
}

async fn tries(limit: u32) -> Result<String> {
    let server = Server::start();
    let locker = Locker::connect(server.url()).await?;
    let connection = redis::Client::open(server.url())?.get_multiplexed_async_connection().await?;
    let ours = move |_| {
        let request =
            locker.lock_permits(Permit::new("ours", limit).per(SECOND)).wait(Duration::ZERO);
        async move {
            match request.await {
                Err(error) if error.kind() != ErrorKind::Busy => Err(error.into()),
                _ => Ok(1),
            }
        }
    };
    let (script, ids) = (Arc::new(Script::new(PLAIN_SCRIPT)), Arc::new(AtomicU64::new(0)));
    let plain = move |_| {
        let (script, mut connection, id) =
            (script.clone(), connection.clone(), ids.fetch_add(1, Relaxed));
        async move {
            script.key("plain").arg((limit, 1000, id)).invoke_async::<u8>(&mut connection).await?;
            Ok(1)
        }
    };
    let [mut rates, mut in_redis, mut in_client] = <[[Sample; 2]; 3]>::default();
    for round in 0..ROUNDS {
        for side in turns(round, 2) {
            let (redis_before, client_before) = (cpu_micros(&server), client_cpu()?);
            let done = match side {
                0 => call_for(SLICE, ours.clone()).await?,
                _ => call_for(SLICE, plain.clone()).await?,
            } as f64;
            rates[side].push(done / SLICE.as_secs_f64());
            in_redis[side].push((cpu_micros(&server) - redis_before) / done);
            in_client[side].push((client_cpu()? - client_before).as_micros() as f64 / done);
        }
    }
    let both = |[ours, plain]: [Sample; 2]| format!("{:.1}; {:.1}", ours.median(), plain.median());
    let ratio = rates[0].over(&rates[1]);
    Ok(format!("{:.0} | {ratio:.2} | {} | {}", rates[0].median(), both(in_redis), both(in_client)))
}

/// The weight that is granted in 20 s, as a percentage of what the limit allows.
async fn saturation(
    permit: Permit,
    limit: u32,
    window: Duration,
    weights: u32,
    lockers: usize,
) -> Result<f64> {
    let server = Server::start();
    let lockers =
        Arc::new(try_join_all((0..lockers).map(|_| Locker::connect(server.url()))).await?);
    let take = move |caller: usize| {
        let weight = fastrand::u32(1..=weights);
        let request =
            Locker::lock_permits(&lockers[caller % lockers.len()], permit.clone().weight(weight));
        async move { anyhow::Ok(request.await.map(|_| u64::from(weight))?) }
    };
    // The first window is left out, because all of it is free at once.
    let (span, counted_from) = (20 * SECOND, Instant::now() + window);
    let counted = move |caller| {
        let granted = take(caller);
        async move {
            granted.await.map(|weight| if counted_from <= Instant::now() { weight } else { 0 })
        }
    };
    let granted = call_for(window + span, counted).await?;
    Ok(100.0 * granted as f64 / (f64::from(limit) * span.div_duration_f64(window)))
}

async fn memory() -> Result<String> {
    let server = Server::start();
    let locker = Locker::connect(server.url()).await?;
    let take = move |_| {
        let request = locker
            .lock_permits(Permit::new("rate", u32::MAX).per(MINUTE))
            .label("shop::chat::answer");
        async move { Ok(request.await.map(|_| 1)?) }
    };
    let (calling, mut most) = (tokio::spawn(call_for(MINUTE, take)), 0);
    while !calling.is_finished() {
        most = most.max(
            server.get::<Option<u64>>(("MEMORY", "USAGE", "lock:rate", "SAMPLES", 0)).unwrap_or(0),
        );
        tokio::time::sleep(SECOND / 20).await;
    }
    Ok(format!(
        "With {} grants in a minute, the key took at most {} KB.",
        calling.await??,
        most / 1000
    ))
}
