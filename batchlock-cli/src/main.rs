//! The `batchlock` command: a thin shell over the library's public API.

mod args;
mod check;
mod failure;
mod group;
mod helper;
mod inspect;
mod job;
mod launcher;
mod print;
mod run;
mod signals;
mod supervisor;
mod terminal;
#[cfg(feature = "tls")]
mod tls;
mod watchdog;

use std::process::ExitCode;

use batchlock::sql;
use clap::Parser;

use crate::args::{Args, Command, Database};
use crate::failure::Failure;

fn main() -> ExitCode {
    let result = helper::run().unwrap_or_else(|| execute(Args::parse()));
    ExitCode::from(result.unwrap_or_else(|failure| {
        print::complain(&failure.message);
        failure.status
    }))
}

/// Returns the exit status.
#[tokio::main(flavor = "current_thread")]
async fn execute(Args { server, command }: Args) -> Result<u8, Failure> {
    match command {
        Command::Run(run) => return run::run(&server, run).await,
        Command::Check => return check::check(&server).await,
        Command::List { start, limit, json } => {
            inspect::list(&server.connect().await?, &start, limit, json).await?
        }
        Command::Show { key, json } => inspect::show(&server.connect().await?, &key, json).await?,
        Command::Release { keys } => inspect::release(&server.connect().await?, &keys).await?,
        Command::Sql { database: Database::Postgres } => print::lines(sql::POSTGRES.lines())?,
        Command::Sql { database: Database::Mysql } => print::lines(sql::MYSQL.lines())?,
    }
    Ok(0)
}
