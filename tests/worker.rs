//! The other process in tests that need one: `worker <url> <job>`.

use std::time::Duration;

use anyhow::{Result, bail};
use batchlock::{Locker, locked};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [_, url, job] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: worker <url> <job>")
    };
    batchlock::init(Locker::builder().lease(Duration::from_secs(600)).connect(url).await?)?;
    match job.as_str() {
        "count" => count(url).await,
        "hold" => {
            println!("{:?}", hold().await.map_err(|error| error.kind()));
            Ok(())
        }
        "wait" => wait(url).await,
        "return" => call().await,
        "panic" => call().await.map(|()| panic!("after the call")),
        "panic-inside" => panic_inside().await,
        _ => bail!("unknown job"),
    }
}

/// Prints how many increments its 8 tasks made.
async fn count(url: &str) -> Result<()> {
    let redis = redis::Client::open(url)?;
    let config =
        redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let redis = redis.get_multiplexed_async_connection_with_config(&config).await?;
    let tasks: JoinSet<Result<usize>> =
        (0..8).map(|task| count_alone(redis.clone(), task)).collect();
    println!("{}", tasks.join_all().await.into_iter().sum::<Result<usize>>()?);
    Ok(())
}

async fn count_alone(mut redis: MultiplexedConnection, seed: u64) -> Result<usize> {
    let (mut rng, mut made) = (fastrand::Rng::with_seed(seed), 0);
    for round in 0..25 {
        let counters = rng.choose_multiple(0..10, 1 + round % 4);
        increment(&mut redis, &counters).await?;
        made += counters.len();
    }
    Ok(made)
}

#[locked(keys = counters)]
async fn increment(redis: &mut MultiplexedConnection, counters: &[u32]) -> Result<()> {
    for counter in counters {
        let value: Option<u64> = redis.hget("counters", counter).await?;
        redis.hset::<_, _, _, ()>("counters", counter, value.unwrap_or(0) + 1).await?;
    }
    Ok(())
}

/// Holds a key until it reads a line.
#[locked(keys = "shared", lease = "1s")]
async fn hold() -> batchlock::Result<()> {
    println!("holding");
    let _ = BufReader::new(tokio::io::stdin()).lines().next_line().await;
    // A freeze can fall inside a poll, which nothing can stop. Going on must take a new one.
    tokio::task::yield_now().await;
    println!("went on");
    Ok(())
}

/// Puts 100 waiters in line, from ten lockers.
async fn wait(url: &str) -> Result<()> {
    let mut waiters = JoinSet::new();
    for _ in 0..10 {
        let locker = Locker::connect(url).await?;
        for _ in 0..10 {
            waiters.spawn(locker.lock(["shared"]).into_future());
        }
    }
    waiters.join_all().await;
    Ok(())
}

#[locked(keys = ["a", "b"])]
async fn call() -> Result<()> {
    println!("called");
    Ok(())
}

#[locked(keys = ["a", "b"])]
async fn panic_inside() -> Result<()> {
    println!("called");
    panic!("inside the call")
}
