//! `connect_quorum`. A server that has been up for less than a grace counts only if all agree, so a
//! test in which a server fails first waits for one short lease.

mod limits;
mod operating;
mod outages;
mod restarts;
mod waiting;

use std::time::Duration;

use batchlock::{Builder, Guard, Locker};
use testkit::{Quorum, Relay, Server, eventually};

use crate::support::*;

const LEASE: Duration = Duration::from_secs(2);

/// Three servers that lockers from [`brief`] trust.
fn trusted() -> Quorum {
    let quorum = Quorum::start(3);
    quorum.wait_out(LEASE);
    quorum
}

/// A builder with a short lease. Its locker never gives up on a silent server, so a test that waits
/// for one hangs.
fn brief() -> Builder {
    builder().lease(LEASE).response_timeout(3600 * SECOND)
}

async fn direct(quorum: &Quorum, builder: Builder) -> Locker {
    builder.connect_quorum(quorum.urls()).await.unwrap()
}

/// A locker with a relay of its own to each server.
async fn linked(quorum: &Quorum, builder: Builder) -> (Locker, Vec<Relay>) {
    let links = quorum.relays();
    (builder.connect_quorum(links.iter().map(Relay::url)).await.unwrap(), links)
}

async fn is_everywhere(quorum: &Quorum, key: &str) {
    let has_it = |server: &Server| server.get(("EXISTS", format!("lock:{key}")));
    eventually("every server has the key", || quorum.servers.iter().all(has_it)).await;
}

/// Waits until a lease has been renewed for longer than it lasts, and checks that it is still held.
async fn outlasts_a_lease(guard: &Guard, server: &Server) {
    let enough = server.calls("pexpire") + 5 * guard.keys().len() as u64;
    let since = std::time::Instant::now();
    let is_over = || server.calls("pexpire") >= enough && since.elapsed() > LEASE;
    eventually("it is renewed", || guard.is_lost() || is_over()).await;
    assert!(!guard.is_lost());
}
