//! Locks stay exclusive when Redis forgets them. Where a test of safety can, it uses only what the
//! previous release had, and default settings.

mod cluster;
mod eviction;
mod long_leases;
mod restarts;
mod sentinel;
mod tickets;
mod waiting;

use std::time::Duration;

use batchlock::ErrorKind::{Busy, InvalidInput, Lost, Unavailable};
use batchlock::{Builder, Guard, Locker, Mode};
use testkit::{Relay, Server, eventually, soon};

use crate::support::*;

/// Long enough to outlast any step of a test, and short enough to wait out.
const GRACE: Duration = Duration::from_secs(4);

/// A locker whose lease is its grace, so that it is safe even while it is cut off.
fn brief() -> Builder {
    builder().lease(GRACE).grace(GRACE)
}

async fn briefly(url: String) -> Locker {
    brief().connect(url).await.unwrap()
}

/// A locker that soon gives up on a request with no wait.
async fn impatient(url: String) -> Locker {
    builder().response_timeout(2 * SECOND).connect(url).await.unwrap()
}

/// Takes `key`, and checks that its earlier `holder` had been told of its loss by then.
async fn take_after(holder: &Guard, rival: &Locker, key: &str) {
    let guard = rival.lock([key]).await.unwrap();
    assert!(holder.is_lost(), "{key} has two holders");
    assert!(guard.fence(key) > holder.fence(key));
}

async fn keys_become(server: &Server, keys: &[&str]) {
    let keys = Vec::from_iter(keys.iter().map(|key| format!("lock:{key}")));
    eventually("the keys are restored", || server.keys() == keys).await;
}

/// A key's value, or the texts of its shares with a line for each.
fn record(server: &Server, key: &str) -> String {
    let read = "local texts = redis.pcall('ZRANGE', KEYS[1], '-inf', '-1e15', 'BYSCORE') \
                return texts.err and redis.call('GET', KEYS[1]) or table.concat(texts, '\\n')";
    server.get(("EVAL", read, 1, format!("lock:{key}")))
}
