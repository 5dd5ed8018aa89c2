//! Finds keys by their start, on every primary.

use std::collections::BTreeSet;
use std::time::Duration;

use redis::Value;
use tokio::time::{Instant, sleep};

use super::client::Redis;
use super::connect::address::Address;
use super::connect::links::Use;
use super::connect::replies::strange_reply;
use crate::protocol::{Fault, Key, Result};

const KEYS_PER_STEP: usize = 1000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

impl Redis {
    pub(super) async fn find_keys(&self, start: &str, limit: usize) -> Result<Vec<Key>> {
        let give_up_at = Instant::now() + self.links.dialer.response_timeout;
        loop {
            // A cursor means nothing to another server, so a failed scan starts again.
            match self.scan_once(&self.scripts.names.pattern(start), limit).await {
                Ok(keys) => return Ok(keys.into_iter().take(limit).collect()),
                Err(fault) if fault.is_outage() && Instant::now() + RETRY_PAUSE < give_up_at => {
                    self.stale.notify_one();
                    sleep(RETRY_PAUSE).await;
                }
                Err(fault) => return Err(fault.error()),
            }
        }
    }

    async fn scan_once(&self, pattern: &str, limit: usize) -> Result<BTreeSet<Key>, Fault> {
        self.introduce().await?;
        let mut keys = BTreeSet::new();
        for address in self.topology.primaries() {
            let mut cursor = Some(0);
            while let Some(from) = cursor.filter(|_| keys.len() < limit) {
                let (next, names) = self.scan_step(&address, from, pattern).await?;
                keys.extend(names.iter().filter_map(|name| self.scripts.names.key(name)));
                cursor = Some(next).filter(|next| *next != 0);
            }
        }
        Ok(keys)
    }

    async fn scan_step(
        &self,
        address: &Address,
        cursor: u64,
        pattern: &str,
    ) -> Result<(u64, Vec<Vec<u8>>), Fault> {
        let command =
            redis::cmd("SCAN").arg((cursor, "MATCH", pattern, "COUNT", KEYS_PER_STEP)).take();
        let link = self.links.get(address, Use::Work).await?;
        match link.send(&command, Duration::ZERO).await? {
            Value::ServerError(error) => Err(self.fault_on(&link, &error)),
            reply => redis::from_redis_value(reply).map_err(|_| strange_reply(address)),
        }
    }
}
