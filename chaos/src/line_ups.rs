//! Checks the order of arrival. The workers queue for one key, one after another and in different
//! modes, amid their other work. They must be served in that order, whatever their language.

use std::time::Duration;

use anyhow::{Result, ensure};
use batchlock::Locker;
use redis::AsyncCommands;
use testkit::{PATIENCE, Process, Server};

use crate::history::now;
use crate::worker::{Task, connect};

/// Each conflicts with the other two, so no waiter may enter together with the one before it.
const MODES: [&str; 3] = ["exclusive", "shared", "permit"];

/// Lines the workers up until each has been in every position.
#[tokio::main(flavor = "current_thread")]
pub async fn check(workers: &mut [Process], url: &str, ledger: &Server) -> Result<()> {
    let (locker, modes) = (connect(url)?, if url.contains(' ') { &MODES[..1] } else { &MODES });
    for round in 0..workers.len() {
        let key = format!("line:{}", now());
        let guard = locker.lock([&key]).wait(Duration::MAX).await?;
        for (position, worker) in workers.iter_mut().enumerate() {
            worker.tell(&format!("line {key} {}", modes[(round + position) % modes.len()]));
            tokio::time::timeout(PATIENCE, until_queued(&locker, &key, worker.id())).await??;
        }
        guard.release().await?;
        for worker in workers.iter() {
            ensure!(worker.line().as_deref() == Some("done"), "a worker died in a line-up");
        }
        let arrived = Vec::from_iter(workers.iter().map(Process::id));
        let served: Vec<u32> = ledger.get(("LRANGE", &key, 0, -1));
        ensure!(served == arrived, "processes {arrived:?} were served in the order {served:?}");
        workers.rotate_left(1);
    }
    Ok(())
}

async fn until_queued(locker: &Locker, key: &str, pid: u32) -> Result<()> {
    while !locker.waiters(key).await?.iter().any(|waiter| waiter.pid() == Some(pid)) {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

impl Task {
    /// Waits for `key` together with a key of its own, and notes its turn in a list in the ledger.
    pub async fn join_line(&mut self, key: &str, mode: &str) -> Result<()> {
        let (pid, locker) = (std::process::id(), &self.locker);
        let own = format!("{key}:{pid}");
        let request = match mode {
            "exclusive" => locker.lock([key, &own]),
            "shared" => locker.lock([&own]).shared([key]),
            _ => locker.lock([&own]).permit(key, 2),
        };
        let _guard = request.wait(Duration::MAX).await?;
        Ok(self.ledger.rpush(key, pid).await?)
    }
}
