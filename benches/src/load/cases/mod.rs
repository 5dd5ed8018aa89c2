//! Compiled once for each build, which it knows as `lock`.

mod nesting;
mod overload;
mod waiting;

use anyhow::{Result, bail};

use super::lock;

pub async fn run(name: &str, size: usize) -> Result<String> {
    match name {
        "idle" => waiting::idle_lockers(size).await,
        "waiters" => waiting::distinct_keys(size).await,
        "unrelated" => waiting::unrelated_waiter(size).await,
        "cluster" => overload::contend_on_a_cluster(size).await,
        "burst" => overload::burst(size).await,
        "down" => overload::outage(size).await,
        "overload" => overload::offer(size, None).await,
        "impatient" => overload::offer(size, Some(std::time::Duration::from_secs(1))).await,
        "nested" | "borrowers" | "recursion" | "outlive" => nesting::time(name, size).await,
        _ => bail!("there is no case called {name}"),
    }
}
