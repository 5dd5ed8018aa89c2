//! The `list`, `show` and `release` commands.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use batchlock::{Holder, Locker, Waiter};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::print;

/// The most holders that `release` names for one key.
const HOLDERS_NAMED: usize = 20;

pub async fn list(
    locker: &Locker,
    start: &str,
    limit: usize,
    as_json: bool,
) -> Result<(), Failure> {
    let mut holders = locker.list(start, limit.saturating_add(1)).await?;
    let shown = holders.chunk_by(|a, b| a.key() == b.key()).take(limit).flatten().count();
    if shown < holders.len() {
        holders.truncate(shown);
        print::complain(&format!(
            "more than {limit} keys are held; give a prefix, or raise --limit"
        ));
    }
    if as_json {
        return Ok(print::json(&holders.iter().map(holder_json).collect())?);
    }
    Ok(print_holders(&holders)?)
}

pub async fn show(locker: &Locker, key: &str, as_json: bool) -> Result<(), Failure> {
    let (holders, waiters) = tokio::try_join!(locker.holders([key]), locker.waiters(key))?;
    if as_json {
        let holders = Value::from_iter(holders.iter().map(holder_json));
        let waiters = Value::from_iter(waiters.iter().map(waiter_json));
        return Ok(print::json(&json!({ "key": key, "holders": holders, "waiters": waiters }))?);
    }
    match holders.is_empty() {
        true => print::lines([format!("{key:?} is not held")])?,
        false => print_holders(&holders)?,
    }
    if waiters.is_empty() {
        return Ok(print::lines(["", "nobody waits for it"])?);
    }
    let row = |(waiter, place): (&Waiter, usize)| {
        [place.to_string(), span(waiter.waited()), cell(waiter.host()), cell(waiter.pid())]
    };
    print::lines([""])?;
    Ok(print::table(
        ["WAITER", "WAITED", "HOST", "PID"],
        waiters.iter().zip(1..).map(row).collect(),
    )?)
}

/// Frees one key at a time, so that the holder which is printed has little time to change before
/// its key is freed.
pub async fn release(locker: &Locker, keys: &[String]) -> Result<(), Failure> {
    // Nothing is freed if any key is not valid.
    locker.holders(keys).await?;
    for key in BTreeSet::from_iter(keys) {
        let holders = locker.holders([key]).await?;
        let line = if !holders.is_empty() && locker.force_release([key]).await? > 0 {
            let mut names =
                Vec::from_iter(holders.iter().take(HOLDERS_NAMED).map(Holder::to_string));
            let others = holders.len() - names.len();
            names.extend((others > 0).then(|| format!("and {others} more")));
            format!("freed {key:?}, which was held by {}", names.join(", "))
        } else {
            format!("{key:?} was not held")
        };
        print::lines([line])?;
    }
    Ok(())
}

fn print_holders(holders: &[Holder]) -> std::io::Result<()> {
    let row = |it: &Holder| {
        let held = it.acquired_at().map(|since| span(since.elapsed().unwrap_or_default()));
        let expires = it.ttl().map_or("never".into(), span);
        let label = if it.pid().is_some() { cell(it.label()) } else { it.to_string() };
        let weight = if it.weight() == 1 { String::new() } else { format!(" ({})", it.weight()) };
        [
            it.key().into(),
            mode(it) + &weight,
            cell(held),
            expires,
            cell(it.host()),
            cell(it.pid()),
            label,
        ]
    };
    let head = ["KEY", "MODE", "HELD", "EXPIRES", "HOST", "PID", "LABEL"];
    print::table(head, holders.iter().map(row).collect())
}

fn holder_json(holder: &Holder) -> Value {
    let acquired_at = holder.acquired_at().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    json!({
        "key": holder.key(),
        "mode": mode(holder),
        "weight": holder.weight(),
        "label": holder.label(),
        "host": holder.host(),
        "pid": holder.pid(),
        "acquired_at_ms": acquired_at.map(millis),
        "ttl_ms": holder.ttl().map(millis),
        "value": holder.value(),
    })
}

fn waiter_json(waiter: &Waiter) -> Value {
    json!({ "host": waiter.host(), "pid": waiter.pid(), "waited_ms": millis(waiter.waited()) })
}

fn mode(holder: &Holder) -> String {
    format!("{:?}", holder.mode()).to_lowercase()
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Formats a duration in whole seconds, unless it is under one second.
fn span(time: Duration) -> String {
    let rounded = match time.as_secs() {
        0 => Duration::from_millis(millis(time)),
        seconds => Duration::from_secs(seconds),
    };
    humantime::format_duration(rounded).to_string().replace(' ', "")
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}
