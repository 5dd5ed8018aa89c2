//! Overload makes requests wait. It never loses a held lock, and waiting costs almost nothing.
//! `benches/run load` measures the same cases at full size.

mod bursts;
mod families;
mod trouble;
mod waiting;

use testkit::{Server, eventually};

use crate::support::*;

/// Returns once a short lease has been renewed this often, each half a second. Whatever else
/// happens at intervals has then had its chances too.
async fn renewals_elsewhere(count: u64) {
    let server = Server::start();
    let _guard = connect(server.url()).await.lock(["a"]).lease(SHORT_LEASE).await.unwrap();
    let before = server.calls("pexpire");
    eventually("it has been renewed", || server.calls("pexpire") >= before + count).await;
}
