//! Reads what recovery needs from a reply to `INFO`.

use std::borrow::Cow;
use std::time::Duration;

use redis::Value;

use crate::stores::recovery::fingerprint;

const EVICTIONS: &str = "\nevicted_keys:";

/// A server's answer, less whatever changes without a fault. An answer that lacks a field, or an
/// error, leaves that field empty.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ServerInfo {
    pub(crate) run: Option<u64>,
    pub(crate) promotion: Option<u64>,
    pub(crate) is_replica: bool,
    pub(crate) can_evict: bool,
    pub(crate) evictions: Option<u64>,
}

impl ServerInfo {
    pub(crate) fn read(info: &Value) -> Self {
        let info = &text(info);
        let name = |name| {
            let id = field(info, name).filter(|id| id.bytes().any(|digit| digit != b'0'))?;
            Some(fingerprint(id.as_bytes()))
        };
        Self {
            run: name("\nrun_id:"),
            promotion: name("\nmaster_replid2:"),
            is_replica: field(info, "\nrole:").is_some_and(|role| role != "master"),
            can_evict: field(info, "\nmaxmemory_policy:").is_some_and(|it| it != "noeviction"),
            evictions: field(info, EVICTIONS).and_then(|count| count.parse().ok()),
        }
    }
}

pub(crate) fn evictions(info: &Value) -> Option<u64> {
    field(&text(info), EVICTIONS)?.parse().ok()
}

/// How long the server has been up at least. Redis subtracts two times in whole seconds, so its
/// figure may be up to a second too long.
pub(crate) fn uptime(info: &Value) -> Duration {
    let seconds = field(&text(info), "\nuptime_in_seconds:").and_then(|it| it.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(0).saturating_sub(1).into())
}

fn text(info: &Value) -> Cow<'_, str> {
    if let Value::BulkString(bytes) = info { String::from_utf8_lossy(bytes) } else { "".into() }
}

/// `InfoDict` would copy every field, and a server that can evict is asked with each grant.
fn field<'a>(info: &'a str, start: &str) -> Option<&'a str> {
    info.split_once(start)?.1.lines().next()
}
