//! What large families of nested requests cost, on the memory store.

use std::time::{Duration, Instant};

use anyhow::Result;
use batchlock::Locker;
use futures_util::future::{LocalBoxFuture, try_join_all};

use crate::sample::Sample;

pub async fn time(name: &str, size: usize) -> Result<String> {
    let (mut times, start) = (Sample::default(), Instant::now());
    for _ in (0..9).take_while(|round| *round == 0 || start.elapsed() < Duration::from_secs(10)) {
        let locker = Locker::builder().wait(Duration::MAX).in_memory()?;
        let began = Instant::now();
        match name {
            "nested" => borrow_at_once(&locker, size, 1).await?,
            "borrowers" => borrow_at_once(&locker, size, size).await?,
            "recursion" => recurse(&locker, size).await?,
            _ => outlive(&locker, size).await?,
        }
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    Ok(format!("{:.2} ms", times.median()))
}

async fn borrow_at_once(locker: &Locker, count: usize, keys: usize) -> batchlock::Result<()> {
    let lender = locker.lock(0..keys).await?;
    let borrow = |index| locker.lock([index % keys]).run(async |_| tokio::task::yield_now().await);
    lender.lend(try_join_all((0..count).map(borrow))).await.map(drop)
}

fn recurse(locker: &Locker, depth: usize) -> LocalBoxFuture<'_, batchlock::Result<()>> {
    let body = async move |_| if depth > 1 { recurse(locker, depth - 1).await } else { Ok(()) };
    Box::pin(async move { locker.lock(["key"]).run(body).await? })
}

async fn outlive(locker: &Locker, count: usize) -> batchlock::Result<()> {
    let lender = locker.lock(0..count).await?;
    let borrowers = (0..count).map(|key| locker.lock([key]).into_future());
    let borrowers = lender.lend(try_join_all(borrowers)).await?;
    lender.release().await?;
    try_join_all(borrowers.into_iter().map(batchlock::Guard::release)).await.map(drop)
}
