//! Leader election. Start it in several terminals: one instance leads, and when that one stops or is
//! cut off, the next in line takes over. Ctrl-C stops an instance.

mod support;

use std::convert::Infallible;
use std::time::Duration;

use batchlock::{ErrorKind, Result, locked};
use tokio::signal::ctrl_c;
use tokio::time::sleep;

/// The lease is how long there is no leader after a crash. Each write should carry the fence.
#[locked(keys = "leader", wait = "forever", lease = "3s", held = held)]
async fn lead() -> Result<Infallible> {
    println!("Leading, with fence {}.", held.fence("leader").unwrap_or_default());
    loop {
        // The leader's work goes here. It is cancelled at an `.await` if the lock is lost.
        sleep(Duration::from_secs(1)).await;
    }
}

/// Returns only an error that trying again would not mend.
async fn campaign() -> batchlock::Error {
    loop {
        println!("Waiting to lead.");
        let Err(error) = lead().await;
        match error.kind() {
            ErrorKind::Lost | ErrorKind::Unavailable => println!("Not leading, since {error}."),
            _ => return error,
        }
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    batchlock::init(support::connect("batchlock-example:").await?)?;
    // `close` waits for every holder, and a leader never returns. So drop the campaign first.
    tokio::select! {
        biased;
        stop = ctrl_c() => stop?,
        error = campaign() => return Err(error.into()),
    }
    batchlock::global()?.close().await;
    println!("Stopped with no key held.");
    Ok(())
}
