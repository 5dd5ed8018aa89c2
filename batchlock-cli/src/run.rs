//! `run`: takes the keys, and watches over the command until it ends or they are lost.

use std::process::Command;

use batchlock::{ErrorKind, Guard, Locker};
use nix::sys::signal::Signal::{SIGINT, SIGQUIT, SIGTERM};

use crate::args::{Run, Server};
use crate::failure::{Failure, status_after};
use crate::job::Job;
use crate::print;
use crate::signals::Signals;

pub async fn run(server: &Server, run: Run) -> Result<u8, Failure> {
    let mut signals = Signals::catch()?;
    let (locker, guard) = tokio::select! {
        locked = lock(server, &run) => locked?,
        signal = signals.next() => return Ok(status_after(signal)),
    };
    let result = supervise(&guard, &run, &mut signals).await;
    let released = guard.release().await;
    // A release is confirmed by a majority, and the rest of a quorum should have it too.
    locker.close().await;
    match released {
        Err(error) if error.kind() == ErrorKind::Lost => return Err(error.into()),
        Err(error) => {
            print::complain(&format!("the keys stay until their lease ends, since {error}"))
        }
        Ok(()) => {}
    }
    result
}

async fn lock(server: &Server, run: &Run) -> Result<(Locker, Guard), Failure> {
    // Not its arguments, which may be secret.
    let label = run.label.clone().unwrap_or_else(|| run.command[0].to_string_lossy().into());
    let locker = server.connect_with(server.builder()?.lease(run.lease)).await?;
    let mut request = locker.lock(&run.keys).shared(&run.shared);
    if let Some((key, limit)) = run.permit.as_ref().zip(run.limit) {
        request = request.permit(key, limit);
    }
    Ok((locker, request.wait(run.wait).label(label).await?))
}

/// Returns the command's exit status.
async fn supervise(guard: &Guard, run: &Run, signals: &mut Signals) -> Result<u8, Failure> {
    let (mut job, mut was_told_to_stop) = (Job::start(&mut command(guard, run))?, false);
    loop {
        tokio::select! {
            biased;
            () = guard.lost() => {
                job.signal(SIGTERM);
                return Ok(job.finish_within(run.kill_after).await);
            }
            signal = signals.next() => {
                was_told_to_stop |= [SIGINT, SIGQUIT, SIGTERM].contains(&signal);
                job.signal(signal);
            }
            status = job.wait() => {
                // A shell dies at once, while its children may still be using the keys.
                if was_told_to_stop {
                    job.finish_within(run.kill_after).await;
                }
                return Ok(status);
            }
        }
    }
}

fn command(guard: &Guard, run: &Run) -> Command {
    let mut command = Command::new(&run.command[0]);
    command.args(&run.command[1..]);
    command.env("BATCHLOCK_FENCES", serde_json::Value::from_iter(guard.fences()).to_string());
    match Vec::from_iter(guard.fences())[..] {
        [(_, fence)] => command.env("BATCHLOCK_FENCE", fence.to_string()),
        _ => command.env_remove("BATCHLOCK_FENCE"),
    };
    command
}
