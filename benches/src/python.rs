//! Runs the Python package's benchmark.

use anyhow::{Result, ensure};
use testkit::Server;

pub fn run() -> Result<()> {
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/beside_redis_py.py");
    let server = Server::start();
    let status = testkit::python().args([program, &server.url()]).status()?;
    ensure!(status.success(), "the Python benchmark failed");
    Ok(())
}
