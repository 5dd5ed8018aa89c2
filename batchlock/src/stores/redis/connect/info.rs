//! Reads a reply to `INFO`.

use std::borrow::Cow;
use std::str::FromStr;
use std::time::Duration;

use redis::Value;

use crate::stores::recovery::fingerprint;

/// The text of the reply. It is empty if the server gave an error. `redis::InfoDict` would copy every
/// field, and a server that can evict is asked with each grant.
pub(crate) struct Info<'a>(pub(crate) Cow<'a, str>);

/// The fields that change only if a server may have forgotten locks, or may begin to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ServerStatus {
    pub(crate) run: Option<u64>,
    pub(crate) promotion: Option<u64>,
    pub(crate) is_replica: bool,
    pub(crate) can_evict: bool,
    pub(crate) evictions: Option<u64>,
}

impl<'a> Info<'a> {
    pub(crate) fn read(reply: &'a Value) -> Self {
        match reply {
            Value::BulkString(bytes) => Self(String::from_utf8_lossy(bytes)),
            _ => Self("".into()),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        let value_at = |(at, _)| {
            let (before, line) = self.0.split_at(at);
            let starts_a_line = before.is_empty() || before.ends_with('\n');
            line[name.len()..].strip_prefix(':').filter(|_| starts_a_line)?.lines().next()
        };
        self.0.match_indices(name).find_map(value_at)
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub(crate) fn status(&self) -> ServerStatus {
        let id = |name| {
            let id = self.text(name).filter(|id| id.bytes().any(|digit| digit != b'0'))?;
            Some(fingerprint(id.as_bytes()))
        };
        ServerStatus {
            run: id("run_id"),
            promotion: id("master_replid2"),
            is_replica: self.text("role").is_some_and(|role| role != "master"),
            can_evict: self.eviction_policy().is_some(),
            evictions: self.evictions(),
        }
    }

    pub(crate) fn evictions(&self) -> Option<u64> {
        self.number("evicted_keys")
    }

    /// The policy of a server that may drop locks to free memory.
    pub(crate) fn eviction_policy(&self) -> Option<&str> {
        self.text("maxmemory_policy").filter(|policy| *policy != "noeviction")
    }

    /// How long the server has been up at least. Redis subtracts two times in whole seconds, so its
    /// figure may be up to a second too long.
    pub(crate) fn uptime(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.number::<u32>("uptime_in_seconds")?.saturating_sub(1).into()))
    }

    pub(crate) fn is_in_a_cluster(&self) -> bool {
        self.number("cluster_enabled") == Some(1)
            || self.text("redis_mode").or(self.text("server_mode")) == Some("cluster")
    }

    /// The server's version, if that is older than Redis 6.2. Other servers report the version of Redis
    /// that they match. Kvrocks reports an old one, but has every command that the scripts need.
    pub(crate) fn outdated_version(&self) -> Option<&str> {
        let version =
            self.text("redis_version").filter(|_| self.text("kvrocks_version").is_none())?;
        let mut numbers = version.split('.').map(str::parse::<u32>);
        ((numbers.next()?.ok()?, numbers.next()?.ok()?) < (6, 2)).then_some(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_only_by_its_whole_name() {
        let info = Info("slave_role:x\r\nrole_model:y\r\nrole:master\r\nlast:7".into());
        assert_eq!((info.text("role"), info.text("slave_role")), (Some("master"), Some("x")));
        assert_eq!((info.number("last"), info.text("model")), (Some(7), None));
    }
}
