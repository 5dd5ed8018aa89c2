//! The `run` command: it takes the keys, supervises the user's command, and releases them.

use std::collections::BTreeSet;
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

use batchlock::{ErrorKind, Guard, Locker, Permit};
use nix::sys::signal::Signal::SIGINT;
use sha1_smol::Sha1;

use crate::args::{Run, Server};
use crate::failure::{Failure, LOST, status_after};
use crate::signals::{self, Signals};
use crate::supervisor::{Ending, Interrupt, supervise};
use crate::watchdog::TICK;
use crate::{helper, print};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// A quorum's grace is its locker's lease. A short `--lease` must not lower that, because the key may
/// be held by a service with the default lease.
const LEAST_GRACE: Duration = Duration::from_secs(10);
/// A longer key is hashed, so that the key which `--once-per` derives is never too long.
const LONGEST_NAMED_KEY: usize = 4000;
/// Linux starts no program that has a longer variable, counting its name, `=` and a final NUL.
const MOST_VARIABLE_BYTES: usize = 128 << 10;

pub async fn run(server: &Server, run: Run) -> Result<u8, Failure> {
    let mut signals = Signals::listen()?;
    let (locker, guard) = tokio::select! {
        locked = lock_through_outages(server, &run) => locked?,
        signal = signals.next() => {
            if signal == SIGINT {
                signals::end_by_interrupt();
            }
            return Ok(status_after(signal));
        }
    };
    let granted = Instant::now();
    let ending = supervise(&mut launcher(&guard, &run)?, guard.held(), &run, &mut signals).await;
    let has_overrun =
        run.max_hold.is_some_and(|most| granted.elapsed() + run.notice() + TICK >= most);
    let released = guard.release().await;
    // A majority is enough to confirm a release. Closing gives the rest of a quorum time to get it
    // too.
    locker.close().await;
    match released {
        Err(error) if error.kind() == ErrorKind::Lost => return Err(error.into()),
        Err(error) => {
            print::complain(&format!("the keys stay until their lease ends, since {error}"))
        }
        Ok(()) => {}
    }
    exit_status(ending?, has_overrun)
}

/// Takes the keys. If `--wait` was given, it also waits for a Redis that is down. Otherwise a wrong
/// URL fails at once.
async fn lock_through_outages(server: &Server, run: &Run) -> Result<(Locker, Guard), Failure> {
    let Some(wait) = run.wait else {
        // A run that waited for its turn would repeat the job that `--once-per` is to skip.
        let wait = if run.once_per.is_some() { Duration::ZERO } else { DEFAULT_WAIT };
        return lock(server, run, wait).await;
    };
    let started = Instant::now();
    let time_left = || wait.saturating_sub(started.elapsed());
    loop {
        match lock(server, run, time_left()).await {
            Err(failure) if failure.is_outage && !time_left().is_zero() => {
                tokio::time::sleep(RECONNECT_PAUSE.min(time_left())).await;
            }
            result => return result,
        }
    }
}

async fn lock(server: &Server, run: &Run, wait: Duration) -> Result<(Locker, Guard), Failure> {
    // The label leaves out the command's arguments, which may be secret.
    let label = run.label.clone().unwrap_or_else(|| run.command[0].to_string_lossy().into());
    let locker = server.connect_with(server.builder()?.lease(run.lease.max(LEAST_GRACE))).await?;
    let mut request = locker.lock(&run.keys).shared(&run.shared).lease(run.lease);
    if let Some((key, limit)) = run.permit.as_ref().zip(run.limit) {
        let permit = Permit::new(key, limit).weight(run.weight.unwrap_or(1));
        request = request.permits(run.per.into_iter().fold(permit, Permit::per));
    }
    if let Some(window) = run.once_per {
        request = request.permits(Permit::new(once_per_key(run), 1).per(window));
    }
    let request = request.max_hold(run.max_hold.unwrap_or(Duration::MAX));
    Ok((locker, request.wait(wait).label(label).await?))
}

/// The key of the rate that `--once-per` uses. It is the same for the same keys in any order or mode.
fn once_per_key(run: &Run) -> String {
    let keys = BTreeSet::from_iter(run.keys.iter().chain(&run.shared).chain(&run.permit));
    match Vec::from_iter(keys)[..] {
        [key] if key.len() <= LONGEST_NAMED_KEY => format!("once-per:{key}"),
        ref keys => {
            format!("once-per:{}", Sha1::from(serde_json::json!(keys).to_string()).digest())
        }
    }
}

fn launcher(guard: &Guard, run: &Run) -> io::Result<Command> {
    let mut command = helper::command(helper::LAUNCHER)?;
    command.arg(std::process::id().to_string()).args(&run.command);
    command.env("BATCHLOCK_FENCES", serde_json::Value::from_iter(guard.fences()).to_string());
    match Vec::from_iter(guard.fences())[..] {
        [(_, fence)] => command.env("BATCHLOCK_FENCE", fence.to_string()),
        _ => command.env_remove("BATCHLOCK_FENCE"),
    };
    let (name, token) = ("BATCHLOCK_FENCE_TOKEN", guard.fence_token());
    if name.len() + token.len() + 2 <= MOST_VARIABLE_BYTES {
        command.env(name, token);
    } else {
        print::complain(&format!(
            "{name} is not set, since it would be over 128 KiB; to fence the command, lock fewer keys"
        ));
        command.env_remove(name);
    }
    Ok(command)
}

/// The status to exit with. After Ctrl-C this process ends by `SIGINT` instead.
fn exit_status(
    Ending { status, was_lost, interrupt }: Ending,
    has_overrun: bool,
) -> Result<u8, Failure> {
    if was_lost && has_overrun {
        return Err(Failure::new(
            LOST,
            "the command was about to pass --max-hold, so it was stopped",
        ));
    } else if was_lost {
        let cause = "the lock was about to be lost, since Redis did not renew it in time, so the \
                     command was stopped";
        return Err(Failure::new(LOST, cause));
    }
    if interrupt == Some(Interrupt::OnlyTheCommand) {
        signals::interrupt_the_caller();
    }
    if interrupt.is_some() {
        signals::end_by_interrupt();
    }
    Ok(status)
}
