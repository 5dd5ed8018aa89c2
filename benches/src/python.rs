//! Runs the Python package's benchmark.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use testkit::Server;

pub fn run() -> Result<()> {
    let python = std::env::var_os("TEST_PYTHON").context("start this with benches/run")?;
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/beside_redis_py.py");
    let server = Server::start();
    let status = Command::new(python).args([program, &server.url()]).status()?;
    ensure!(status.success(), "the Python benchmark failed");
    Ok(())
}
