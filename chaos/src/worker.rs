//! One process of the chaos run. It locks and records until it is killed.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use batchlock::{Guard, Locker};
use fastrand::Rng;
use redis::{AsyncConnectionConfig, Script, aio::MultiplexedConnection};

use crate::LEASE;
use crate::history::{Grant, now};

const TASKS: u64 = 6;
pub const KEYS: usize = 40;

/// A store that takes a write only if it has seen no higher fence for any of its keys.
const FENCED_WRITE: &str = "
    for index, key in ipairs(KEYS) do
        if tonumber(redis.call('GET', key) or 0) > tonumber(ARGV[index]) then return 0 end
    end
    for index, key in ipairs(KEYS) do redis.call('SET', key, ARGV[index]) end
    return 1";

#[tokio::main(flavor = "current_thread")]
pub async fn run(seed: u64, url: &str, ledger: &str, folder: &str) -> Result<()> {
    let locker = Locker::builder()
        .lease(LEASE)
        .wait(3 * LEASE)
        .response_timeout(2 * LEASE)
        .connect_lazy(url)?;
    let patient =
        AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let ledger =
        redis::Client::open(ledger)?.get_multiplexed_async_connection_with_config(&patient).await?;
    let history = File::create_new(Path::new(folder).join(seed.to_string()))?;
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..TASKS {
        let (locker, ledger, history) = (locker.clone(), ledger.clone(), history.try_clone()?);
        tasks.spawn(Task { locker, ledger, history, rng: Rng::with_seed(seed ^ task) }.run());
    }
    tasks.join_next().await.transpose()?.unwrap_or(Ok(()))
}

struct Task {
    locker: Locker,
    ledger: MultiplexedConnection,
    history: File,
    rng: Rng,
}

impl Task {
    async fn run(mut self) -> Result<()> {
        let write = Script::new(FENCED_WRITE);
        loop {
            let size = [1, 1, 1, 2, 2, 3, 5][self.rng.usize(..7)];
            let keys = self.rng.choose_multiple(0..KEYS, size);
            let patience = if self.rng.u8(..20) == 0 { Duration::ZERO } else { Duration::MAX };
            let asked = now();
            if let Ok(Ok(guard)) = tokio::time::timeout(patience, self.locker.lock(keys)).await {
                self.hold(&guard, asked, &write).await?;
                if self.rng.bool() {
                    let _ = guard.release().await;
                }
            }
        }
    }

    async fn hold(&mut self, guard: &Guard, asked: u64, write: &Script) -> Result<()> {
        let (id, from) = (self.rng.u64(..), now());
        if guard.is_lost() {
            return Ok(());
        }
        let fences = guard.fences().map(|(key, fence)| (key.to_owned(), fence)).collect();
        let mut grant = Grant { asked, from, until: from, fences, ..Grant::default() };
        self.history.write_all(grant.to_line(id).as_bytes())?;

        // Now and then a hold is long enough to need renewing, and to be caught by a fault.
        let steps = if self.rng.u16(..400) == 0 { self.rng.u32(..20) } else { 0 };
        for _ in 0..steps {
            tokio::time::sleep(LEASE / 12).await;
            note_if_valid(guard, &mut grant);
        }
        // It writes even when lost, as code that does not check would.
        let mut invocation = write.prepare_invoke();
        for (key, fence) in guard.fences() {
            invocation.key(key).arg(fence);
        }
        grant.was_fenced_off = !invocation.invoke_async::<bool>(&mut self.ledger).await?;
        note_if_valid(guard, &mut grant);
        Ok(self.history.write_all(grant.to_line(id).as_bytes())?)
    }
}

/// The time is read first, so a freeze in between can only shorten the recorded lease.
fn note_if_valid(guard: &Guard, grant: &mut Grant) {
    let time = now();
    grant.was_lost = guard.is_lost();
    if !grant.was_lost {
        grant.until = time;
    }
}
