//! Looks for the unsafe and missing settings that the deployment page lists.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use redis::{Cmd, InfoDict, Value};

use super::client::Redis;
use super::connect::address::Address;
use super::connect::replies;
use super::introduce::{eviction_policy, is_too_old, version};
use crate::protocol::{Diagnosis, Fault, Result};

/// Each ACL right, with a command that needs it but changes nothing, and what goes wrong without
/// it.
///
/// Redis checks rights before arguments, so `HSET` can be sent with a value missing. `SUBSCRIBE` is
/// last, because the connection takes no ordinary command after it.
const RIGHTS: [(&str, &str, &str); 22] = [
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
    ("wait", "WAIT 0 1", "min_replicas cannot be used"),
    ("getrange", "GETRANGE <key> 0 0", SLOW_SHARES),
    ("setrange", "SETRANGE <key> -1 0", SLOW_SHARES),
    ("publish", "PUBLISH <channel> 0", POLLING),
    ("subscribe", "SUBSCRIBE <channel>", POLLING),
];
const NO_LOCKS: &str = "locking fails";
const NO_CLUSTER: &str = "the cluster's slots cannot be followed";
const SLOW_SHARES: &str = "renewing a shared key or a permit rewrites all its holders";
const POLLING: &str = "waiters poll";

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
        for Diagnosis { facts, warnings } in servers {
            all.facts.extend(facts);
            all.warnings.extend(warnings);
        }
        Ok(all)
    }

    async fn examine(&self, address: &Address) -> Result<Diagnosis, Fault> {
        let probes = RIGHTS.map(|(_, command, _)| self.probe(command));
        let found = self.links.dialer.ask(address, [redis::cmd("INFO")].into_iter().chain(probes));
        let found = found.await?;
        let (info, probed) = found.split_first().unwrap_or((&Value::Nil, &[]));
        let info = redis::from_redis_value_ref::<InfoDict>(info).ok();
        let mut warnings = match &info {
            Some(info) => {
                let replicas = replica_warning(info, self.min_replicas, self.is_in_a_quorum());
                unsafe_settings(info).into_iter().chain(replicas).collect()
            }
            None => vec![
                "does not answer INFO, so its settings are unchecked; grant +info, or make sure \
                 that its maxmemory-policy is noeviction"
                    .into(),
            ],
        };
        warnings.extend(self.missing_rights(probed, info.as_ref()));
        let about = match &info {
            Some(info) => describe(info, self.is_in_a_quorum()),
            None => "version unknown".into(),
        };
        Ok(Diagnosis {
            facts: vec![format!("server: {address}, {about}")],
            warnings: warnings.iter().map(|warning| format!("{address} {warning}")).collect(),
        })
    }

    fn probe(&self, command: &str) -> Cmd {
        let (names, mut probe) = (&self.scripts.names, Cmd::new());
        for word in command.split(' ') {
            match word {
                // The key is valid text, because an error reply may quote it.
                "<key>" => probe.arg(format!("{}check:{:x}", names.prefix, fastrand::u128(..))),
                "<channel>" => probe.arg(names.channel("check")),
                // A user may be limited to one database.
                "<database>" => probe.arg(self.links.dialer.greeting.database),
                word => probe.arg(word),
            };
        }
        probe
    }

    /// One warning for each harm, with all the rights that would fix it.
    fn missing_rights(&self, probed: &[Value], info: Option<&InfoDict>) -> Vec<String> {
        let is_cluster = !self.topology.owners().is_empty()
            || info.is_some_and(|info| info.get("cluster_enabled") == Some(1));
        let matters = |harm| match harm {
            NO_CLUSTER => is_cluster,
            SLOW_SHARES => info.and_then(version).is_none_or(|version| version >= (7, 0)),
            _ => true,
        };
        let (pattern, mut missing) =
            (self.scripts.names.pattern(""), BTreeMap::<_, BTreeSet<_>>::new());
        for ((name, _, harm), reply) in RIGHTS.into_iter().zip(probed) {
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

fn describe(info: &InfoDict, is_in_a_quorum: bool) -> String {
    let named = |name: &str| {
        let version: String = info.get(&format!("{}_version", name.to_lowercase()))?;
        Some(format!("{name} {version}"))
    };
    let product = ["Valkey", "Garnet", "Dragonfly", "Kvrocks", "Redis"].into_iter().find_map(named);
    let log = match info.get("aof_enabled") {
        Some(1) => "append-only file on",
        _ if is_in_a_quorum => "append-only file off",
        _ => "append-only file off, so a restart loses its locks",
    };
    format!("{}, {log}", product.as_deref().unwrap_or("version unknown"))
}

fn unsafe_settings(info: &InfoDict) -> Vec<String> {
    let mut warnings = Vec::new();
    if is_too_old(info) {
        warnings.push("is too old; upgrade it to Redis 6.2 or later".into());
    }
    if let Some(policy) = eviction_policy(info) {
        warnings.push(format!(
            "has maxmemory-policy {policy}, so it may evict a held lock; set that to noeviction"
        ));
    }
    if info.contains_key(&"garnet_version") {
        let warning = "is Garnet, where a key can have two holders unless scripts are transactions; \
                       make sure that it runs with --lua-transaction-mode";
        warnings.push(warning.into());
    }
    warnings
}

fn replica_warning(info: &InfoDict, min_replicas: u32, is_in_a_quorum: bool) -> Option<String> {
    let replicas = info.get("connected_slaves").unwrap_or(0);
    let harm = match min_replicas.cmp(&replicas) {
        Ordering::Equal => return None,
        _ if is_in_a_quorum => {
            let warning = "has a replica, and a failover to it would lose locks with no restart to \
                           show it; a quorum needs no replicas, so remove it";
            return Some(warning.into());
        }
        Ordering::Less => "a failover can give a key two holders",
        Ordering::Greater => "no lock can be granted",
    };
    Some(format!(
        "has a replica count of {replicas} and min_replicas is {min_replicas}, so {harm}; \
         set min_replicas to {replicas} on every locker"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_that_the_tests_cannot_start_are_known_by_their_info() {
        let warnings = |info| unsafe_settings(&InfoDict::new(info)).concat();
        assert!(warnings("redis_version:6.0.20").contains("Redis 6.2 or later"));
        assert!(warnings("garnet_version:1.0.0").contains("--lua-transaction-mode"));
        assert_eq!(warnings("redis_version:6.2.0") + &warnings("redis_version:10.0.0"), "");
        assert_eq!(warnings("redis_version:4.0.0\nkvrocks_version:2.14.0"), "");
    }
}
