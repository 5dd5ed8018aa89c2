//! Looks for the unsafe and missing settings that the deployment page lists.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{Cmd, Value};

use super::client::Redis;
use super::connect::address::Address;
use super::connect::info::Info;
use super::connect::links::Use;
use super::connect::replies;
use crate::protocol::{Diagnosis, Fault, MAX_SPAN, Result};
use crate::stores::recovery::{Cause, RecoverySettings};

/// Each ACL right, with a command that needs it but changes nothing, and what goes wrong without
/// it.
///
/// Redis checks rights before arguments, so `HSET` can be sent with a value missing. `SUBSCRIBE` is
/// last, because the connection takes no ordinary command after it.
const RIGHTS: [(&str, &str, &str); 25] = [
    ("evalsha", "EVALSHA 0 0", NO_LOCKS),
    ("eval", "EVAL return 0", NO_LOCKS),
    ("time", "TIME", NO_LOCKS),
    ("exists", "EXISTS <key>", NO_LOCKS),
    ("mget", "MGET <key>", NO_LOCKS),
    ("set", "SET <key> 0 XX", NO_LOCKS),
    ("del", "DEL <key>", NO_LOCKS),
    ("pexpire", "PEXPIRE <key> 1", NO_LOCKS),
    ("pttl", "PTTL <key>", NO_LOCKS),
    ("hmget", "HMGET <key> 0", NO_LOCKS),
    ("hset", "HSET <key> 0 0 0", NO_LOCKS),
    ("hdel", "HDEL <key> 0", NO_LOCKS),
    ("hrandfield", "HRANDFIELD <key>", NO_LOCKS),
    ("scan", "SCAN 0 COUNT 1", "keys cannot be listed"),
    ("asking", "ASKING", NO_CLUSTER),
    ("cluster|slots", "CLUSTER SLOTS", NO_CLUSTER),
    ("select", "SELECT <database>", "only database 0 can be used"),
    ("wait", "WAIT 0 1", "min_replicas cannot be used, and locks stop if Sentinels are lost"),
    ("zadd", "ZADD <key> XX 0 0", NO_SHARES),
    ("zrem", "ZREM <key> 0", NO_SHARES),
    ("zrange", "ZRANGE <key> 0 0", NO_SHARES),
    ("zscore", "ZSCORE <key> 0", NO_SHARES),
    ("zcard", "ZCARD <key>", NO_SHARES),
    ("publish", "PUBLISH <channel> 0", POLLING),
    ("subscribe", "SUBSCRIBE <channel>", POLLING),
];
const NO_LOCKS: &str = "locking fails";
const NO_CLUSTER: &str = "the cluster's slots cannot be followed";
const NO_SHARES: &str = "shared keys, permits and rates fail";
const POLLING: &str = "waiters poll, and deadlocks across processes are not broken";

impl Redis {
    pub(super) async fn examine_all(&self) -> Result<Diagnosis> {
        self.refresh().await.map_err(|fault| fault.error())?;
        let mut primaries = self.topology.primaries();
        primaries.sort_by_key(Address::to_string);
        let examining = try_join_all(primaries.iter().map(|address| self.examine(address)));
        let servers = examining.await.map_err(|fault| fault.error())?;
        let mut all = self.topology.diagnose().await;
        if self.is_in_a_quorum() {
            all.facts.clear();
        }
        if self.trusts_any_certificate {
            let warning = "the server's certificate is not verified, so whoever can intercept the \
                           connection has the password and the locks; trust it with tls_roots instead";
            all.warnings.push(warning.into());
        }
        if self.url_grace == Some(Duration::ZERO) {
            let warning = "the URL sets grace=0s, so a restart, a failover or an eviction can give \
                           a key two holders; remove that, except in tests";
            all.warnings.push(warning.into());
        }
        self.read_clocks().await;
        all.warnings.extend(self.clock_warning());
        servers.into_iter().for_each(|server| all.add(server));
        Ok(all)
    }

    async fn examine(&self, address: &Address) -> Result<Diagnosis, Fault> {
        let trials = RIGHTS.map(|(_, command, _)| self.trial(command));
        let found = self.links.dialer.ask(address, [redis::cmd("INFO")].into_iter().chain(trials));
        let found = found.await?;
        let (info, tried) = found.split_first().unwrap_or((&Value::Nil, &[]));
        let info = Info::read(info);
        let mut warnings = unsafe_settings(&info);
        if !info.is_empty() {
            warnings.extend(eviction_warning(&info, self.recovery.settings.allows_eviction));
            warnings.extend(replica_warning(&info, self.min_replicas, self.is_in_a_quorum()));
        }
        let grace = self.running_grace(address).await;
        warnings.extend(grace.map(|(cause, left)| cause.explain(left)));
        warnings.extend(self.missing_rights(tried, &info));
        Ok(Diagnosis {
            facts: vec![format!("server: {address}, {}", describe(&info))],
            warnings: warnings.iter().map(|warning| format!("{address} {warning}")).collect(),
            grace_left: grace.map(|(_, left)| left),
        })
    }

    /// A locker that ignores graces is told of the one that others would find. A new server's half
    /// second is not worth a warning.
    async fn running_grace(&self, address: &Address) -> Option<(Cause, Duration)> {
        let own = Some(self.recovery.settings.grace).filter(|grace| !grace.is_zero());
        let grace = own.or(self.url_grace).unwrap_or(RecoverySettings::DEFAULT_GRACE).min(MAX_SPAN);
        let link = self.links.get(address, Use::Work).await.ok()?;
        let found =
            self.find_grace(&link, RecoverySettings { grace, ..self.recovery.settings }).await;
        found.ok()?.filter(|(cause, _)| *cause != Cause::NewServer)
    }

    fn trial(&self, command: &str) -> Cmd {
        let (names, mut trial) = (&self.scripts.names, Cmd::new());
        for word in command.split(' ') {
            match word {
                // The key is valid text, because an error reply may quote it.
                "<key>" => trial.arg(format!("{}check:{:x}", names.prefix, fastrand::u128(..))),
                "<channel>" => trial.arg(names.channel("check")),
                // A user may be limited to one database.
                "<database>" => trial.arg(self.links.dialer.greeting.database),
                word => trial.arg(word),
            };
        }
        trial
    }

    /// One warning for each harm, with all the rights that would fix it.
    fn missing_rights(&self, tried: &[Value], info: &Info) -> Vec<String> {
        let is_cluster = !self.topology.owners().is_empty() || info.is_in_a_cluster();
        let matters = |harm| harm != NO_CLUSTER || is_cluster;
        let (pattern, mut missing) =
            (self.scripts.names.pattern(""), BTreeMap::<_, BTreeSet<_>>::new());
        for ((name, _, harm), reply) in RIGHTS.into_iter().zip(tried) {
            let Some(denial) = replies::denial(reply).filter(|_| matters(harm)) else { continue };
            let mut add = |harm, right| missing.entry(harm).or_default().insert(right);
            // A denied command hides whether its channel is denied too.
            if harm == POLLING {
                add(harm, format!("&{pattern}"));
            }
            if denial.contains("to run the") {
                add(harm, format!("+{name}"));
            } else if harm != POLLING {
                add(NO_LOCKS, format!("~{pattern}"));
            }
        }
        let warning = |(harm, rights): (_, BTreeSet<_>)| {
            let rights = Vec::from_iter(rights).join(" ");
            format!("denies this user rights without which {harm}; grant {rights}")
        };
        missing.into_iter().map(warning).collect()
    }
}

fn describe(info: &Info) -> String {
    let named = |name: &str| {
        Some(format!("{name} {}", info.text(&format!("{}_version", name.to_lowercase()))?))
    };
    let product = ["Valkey", "Garnet", "Dragonfly", "Kvrocks", "Redis"].into_iter().find_map(named);
    let log = match info.number("aof_enabled") {
        _ if info.is_empty() => "",
        Some(1) => ", append-only file on",
        _ => ", append-only file off",
    };
    format!("{}{log}", product.as_deref().unwrap_or("version unknown"))
}

fn unsafe_settings(info: &Info) -> Vec<String> {
    let mut warnings = Vec::new();
    if info.is_empty() {
        let warning = "does not answer INFO, so its settings are unchecked, and an eviction or a \
                       fail-back can give a key two holders; grant +info";
        warnings.push(warning.into());
    }
    if info.outdated_version().is_some() {
        warnings.push("is too old; upgrade it to Redis 6.2 or later".into());
    }
    if info.text("garnet_version").is_some() {
        let warning = "is Garnet, where a key can have two holders unless scripts are transactions; \
                       make sure that it runs with --lua-transaction-mode";
        warnings.push(warning.into());
    }
    warnings
}

fn eviction_warning(info: &Info, allows_eviction: bool) -> Option<String> {
    let harm = match allows_eviction {
        true => "it may evict a held lock, and this locker then allows a second holder",
        false => "once it is full it may evict a held lock, and new locks then stop",
    };
    let policy = info.eviction_policy()?;
    Some(format!("has maxmemory-policy {policy}, so {harm}; set that to noeviction"))
}

fn replica_warning(info: &Info, min_replicas: u32, is_in_a_quorum: bool) -> Option<String> {
    let replicas = info.number("connected_slaves").unwrap_or(0);
    if is_in_a_quorum && replicas > 0 {
        return Some("has a replica, and a quorum needs no replicas; remove it".into());
    }
    (min_replicas > replicas).then(|| {
        format!(
            "has a replica count of {replicas} and min_replicas is {min_replicas}, so no lock can \
             be granted; set min_replicas to {replicas} on every locker"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_that_the_tests_cannot_start_are_known_by_their_info() {
        let warnings = |info: &str| unsafe_settings(&Info(info.into())).concat();
        assert!(warnings("redis_version:6.0.20").contains("Redis 6.2 or later"));
        assert!(warnings("garnet_version:1.0.0").contains("--lua-transaction-mode"));
        assert_eq!(warnings("redis_version:6.2.0") + &warnings("redis_version:10.0.0"), "");
        assert_eq!(warnings("redis_version:4.0.0\nkvrocks_version:2.14.0"), "");
    }
}
