//! The cases that are measured under load.

mod nesting;
mod overload;
mod waiting;

use std::time::Duration;

use anyhow::{Result, bail};

pub async fn run(name: &str, size: usize) -> Result<String> {
    match name {
        "idle" => waiting::idle_lockers(size).await,
        "permits" | "readers" => waiting::idle_sharers(size, name == "permits").await,
        "star" | "chain" => waiting::nested_lockers(size, name == "chain").await,
        "holders" => waiting::permit_holders(size).await,
        "waiters" => waiting::distinct_keys(size).await,
        "unrelated" => waiting::unrelated_waiter(size).await,
        "cluster" => overload::contend_on_a_cluster(size).await,
        "burst" => overload::burst(size).await,
        "down" => overload::outage(size).await,
        "overload" => overload::offer(size, Duration::MAX, false).await,
        "impatient" => overload::offer(size, Duration::from_secs(1), false).await,
        "unthrottled" => overload::offer(size, Duration::from_secs(1), true).await,
        "nested" | "borrowers" | "recursion" | "outlive" => nesting::time(name, size).await,
        _ => bail!("there is no case called {name}"),
    }
}
