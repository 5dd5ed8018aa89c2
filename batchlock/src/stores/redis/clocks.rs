//! Reads the clock of each of a cluster's primaries.
//!
//! Waiters get their priorities from the clock that is furthest ahead. Lockers agree on that clock
//! only if each knows every primary's, including those of primaries on which it never takes a key.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::client::Redis;
use super::connect::address::Address;
use crate::protocol::{ServerId, Signal};

/// Two clocks drift apart by a few milliseconds in this time.
const PAUSE: Duration = Duration::from_secs(60);

impl Redis {
    /// Reads the clocks every minute, and whenever the primaries change.
    pub(super) async fn follow_clocks(&self) {
        let mut changes = self.primaries.subscribe();
        loop {
            let _ = timeout(PAUSE, changes.changed()).await;
            // The first reading is part of the introduction, so that the first request can rely on
            // it.
            if self.introduced.initialized() {
                self.read_clocks().await;
            }
        }
    }

    /// A lone primary gives its time with each grant, so it is not asked.
    pub(super) async fn read_clocks(&self) {
        let primaries = self.primaries.borrow().clone();
        if primaries.len() > 1 {
            join_all(primaries.iter().map(|(id, address)| self.read_clock(*id, address))).await;
        }
    }

    async fn read_clock(&self, server: ServerId, address: &Address) -> Option<()> {
        let time = redis::cmd("TIME");
        let (reply, round_trip) = self.links.dialer.ask_timed(address, time).await.ok()?;
        let (seconds, micros): (u64, u64) = redis::from_redis_value(reply).ok()?;
        let micros = seconds.checked_mul(1_000_000)?.checked_add(micros)?;
        self.signals.send(Signal::Clock { server, micros, round_trip });
        Some(())
    }
}
