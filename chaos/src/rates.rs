//! One rate that every worker keeps saturated with light tries, and now and then waits for whole.

use std::time::Duration;

use anyhow::Result;
use batchlock::{ErrorKind, Permit};
use tokio::time::sleep;

use crate::LEASE;
use crate::history::{Grant, Key, Mode, now};
use crate::worker::{KEYS, Task};

pub const KEY: &str = "rate";
pub const LIMIT: u32 = 20;
/// It is shorter than the grace, so a server that forgets the rate's history does not excuse passing it.
pub const WINDOW: Duration = Duration::from_millis(200);
/// Counts in the ledger: the waiters for the whole rate that were served, and that were `Busy`.
pub const SERVED: &str = "served";
pub const STARVED: &str = "starved";

impl Task {
    /// Some tries are for the rate alone, so they are pooled. Others have a key too, so they are refunded.
    pub async fn try_the_rate(mut self) -> Result<()> {
        loop {
            let key = (self.rng.u8(..4) == 0).then(|| self.rng.usize(..KEYS));
            let weight = if key.is_some() { self.rng.u32(1..4) } else { 1 };
            self.spend(key, weight, Duration::ZERO).await?;
            sleep(Duration::from_micros(20_000 - now() % 20_000)).await;
        }
    }

    pub async fn wait_for_the_rate(mut self) -> Result<()> {
        loop {
            sleep(LEASE * self.rng.u32(1..6)).await;
            match self.spend(None, LIMIT, 20 * LEASE).await? {
                None => self.count(Some(SERVED)).await?,
                Some(ErrorKind::Busy) => self.count(Some(STARVED)).await?,
                Some(_) => {}
            }
        }
    }

    async fn spend(
        &mut self,
        key: Option<usize>,
        weight: u32,
        wait: Duration,
    ) -> Result<Option<ErrorKind>> {
        let (asked, permit) = (now(), Permit::new(KEY, LIMIT).weight(weight).per(WINDOW));
        if let Err(error) = self.locker.lock(key).permits(permit).wait(wait).await {
            return Ok(Some(error.kind()));
        }
        let (id, from, key) =
            (self.rng.u64(..), now(), Key { name: KEY.into(), fence: 0, mode: Mode::Rate(weight) });
        self.record(id, &Grant { asked, from, until: from, keys: vec![key], ..Grant::default() })?;
        Ok(None)
    }
}
