//! Reads a locker's URL. No error quotes any part of it, since any part may be a mistyped password.
//!
//! The `url` crate reads each host and the query. It cannot split the whole, which may have several
//! hosts, and a password that is not percent-encoded.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::address::Address;
use super::login::Login;
use crate::protocol::{Error, Result};
use crate::stores::settings::RecoveryOptions;

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Layout {
    /// One server, unless it turns out to be a cluster node.
    #[default]
    Plain,
    Cluster,
    Sentinel {
        master: String,
    },
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Target {
    pub(crate) layout: Layout,
    /// There is always at least one.
    pub(crate) addresses: Vec<Address>,
    pub(crate) tls: bool,
    pub(crate) is_insecure: bool,
    pub(crate) database: u32,
    pub(crate) login: Login,
    pub(crate) sentinel_login: Login,
    pub(crate) recovery: RecoveryOptions,
}

pub(crate) fn parse(url: &str) -> Result<Target> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let (base, variant) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let mut target = Target { tls: matches!(base, "rediss" | "valkeys"), ..Target::default() };
    let without_fragment = rest.strip_suffix("#insecure").filter(|_| target.tls);
    target.is_insecure = without_fragment.is_some();
    let (userinfo, rest) = split_userinfo(without_fragment.unwrap_or(rest));
    let (username, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    target.login = Login { username: decode(username)?, password: decode(password)? };
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    if location.contains('#') && variant != "sentinel" && !location.starts_with('/') {
        return Err(malformed(
            "has a fragment; the only one is #insecure, at the end of rediss://",
        ));
    }
    // Later errors quote hosts, paths and master names, so no password may hide in those.
    if names_password(location) {
        return Err(malformed("has a password parameter outside its query; write ?pass=…"));
    }
    match (base, variant) {
        ("unix", "") | ("redis" | "valkey", "unix") if location.starts_with('/') => {
            target.addresses.push(Address::Unix(decode(location)?.into()));
        }
        ("unix", "") | ("redis" | "valkey", "unix") => {
            return Err(malformed("needs an absolute path, as in unix:///run/redis.sock"));
        }
        ("redis" | "rediss" | "valkey" | "valkeys", "" | "cluster" | "sentinel") => {
            target.read_location(variant, location)?;
        }
        _ => {
            return Err(malformed(
                "must start with redis://, valkey://, redis+cluster://, redis+sentinel://, \
                 their TLS forms (rediss…), unix:// or memory://",
            ));
        }
    }
    target.read_query(query)?;
    Ok(target)
}

impl Target {
    fn read_location(&mut self, variant: &str, location: &str) -> Result<()> {
        let (hosts, mut path) = location.split_once('/').unwrap_or((location, ""));
        if variant == "sentinel" {
            let (master, rest) = path.split_once('/').unwrap_or((path, ""));
            if master.is_empty() {
                return Err(malformed(
                    "needs a master name, as in redis+sentinel://host:26379/name",
                ));
            }
            (self.layout, path) = (Layout::Sentinel { master: decode(master)? }, rest);
        } else if variant == "cluster" {
            self.layout = Layout::Cluster;
        } else if hosts.contains(',') {
            return Err(malformed(
                "lists several hosts; use redis+cluster:// or redis+sentinel://",
            ));
        }
        let default_port = if variant == "sentinel" { 26379 } else { 6379 };
        let addresses =
            hosts.split(',').map(|host| address(host, default_port)).collect::<Option<_>>();
        self.addresses =
            addresses.ok_or_else(|| malformed("has a bad host or port; write host:6379"))?;
        if !path.is_empty() {
            self.database = database(path.trim_end_matches('/'))?;
        }
        Ok(())
    }

    fn read_query(&mut self, query: &str) -> Result<()> {
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "db" => self.database = database(&value)?,
                "user" => self.login.username = value.into(),
                "pass" => self.login.password = value.into(),
                "sentinel_user" => self.sentinel_login.username = value.into(),
                "sentinel_pass" => self.sentinel_login.password = value.into(),
                "ssl_cert_reqs" => self.is_insecure |= skips_verification(&value)?,
                "grace" => self.recovery.grace = Some(grace(&value)?),
                "eviction" if value.eq_ignore_ascii_case("allow") => {
                    self.recovery.allows_eviction = true
                }
                "eviction" => return Err(malformed("has an eviction that is not allow")),
                // Accepted so that one URL can serve the `redis` crate too.
                "protocol" => {}
                _ => {
                    return Err(malformed(
                        "has an unknown parameter; the known ones are db, user, pass, \
                         sentinel_user, sentinel_pass, ssl_cert_reqs, grace and eviction; write a \
                         & in a password as %26",
                    ));
                }
            }
        }
        Ok(())
    }
}

/// The login ends at the last `@` that is not in the query or a socket's path. A `?` starts the
/// query if a host stands before it and a parameter after, or if a password parameter follows at
/// all. Any other is part of the password.
fn split_userinfo(text: &str) -> (&str, &str) {
    let starts_query = |at: &usize| {
        let (before, after) = (&text[..*at], &text[at + 1..]);
        let location = before.rsplit('@').next().unwrap_or_default();
        let mut hosts = location.split('/').next().unwrap_or_default().split(',');
        let is_parameter = after.split_once('=').is_some_and(|(name, _)| is_name(name));
        let own_part = after.split('@').next().unwrap_or_default();
        is_parameter && hosts.all(|host| address(host, 0).is_some()) || names_password(own_part)
    };
    let end = text.match_indices('?').map(|(at, _)| at).find(starts_query).unwrap_or(text.len());
    match text[..end].rfind('@').filter(|_| !text.starts_with('/')) {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => ("", text),
    }
}

/// Whether it has a parameter that may hold a password, even a misspelled one.
fn names_password(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    ["pass=", "passwd=", "password="].iter().any(|name| text.contains(name))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
}

fn address(host_and_port: &str, default_port: u16) -> Option<Address> {
    let url = Url::parse(&format!("redis://{host_and_port}")).ok();
    let url = url.filter(|url| url.query().or(url.fragment()).is_none())?;
    let host = match url.host()? {
        Host::Ipv6(ip) => ip.to_string(),
        host => Some(host.to_string()).filter(|name| is_name(name))?,
    };
    Some(Address::Tcp(host, url.port().unwrap_or(default_port)))
}

/// Reads `ssl_cert_reqs`, as redis-py and Celery spell it.
fn skips_verification(ssl_cert_reqs: &str) -> Result<bool> {
    match ssl_cert_reqs.to_ascii_lowercase().trim_start_matches("cert_") {
        "none" => Ok(true),
        "required" | "optional" => Ok(false),
        _ => Err(malformed("has an ssl_cert_reqs that is neither none nor required")),
    }
}

fn grace(text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|_| malformed("has a grace that is not a time with a unit; write ?grace=10s"))
}

fn database(text: &str) -> Result<u32> {
    text.parse().map_err(|_| malformed("has a database that is not a number; write redis://host/0"))
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded
        .map(String::from)
        .map_err(|_| malformed("has a % that encodes no text; write it as %25"))
}

fn malformed(problem: &str) -> Error {
    Error::invalid(format_args!("the Redis URL {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(host: &str, port: u16) -> Address {
        Address::Tcp(host.into(), port)
    }

    fn login(username: &str, password: &str) -> Login {
        Login { username: username.into(), password: password.into() }
    }

    #[test]
    fn every_part_is_read() {
        let target = parse("rediss+sentinel://app:p%40ss,w/d@a,[::1]:7/my%20set/3?sentinel_pass=s");
        let expected = Target {
            layout: Layout::Sentinel { master: "my set".into() },
            addresses: vec![tcp("a", 26379), tcp("::1", 7)],
            tls: true,
            is_insecure: false,
            recovery: RecoveryOptions::default(),
            database: 3,
            login: login("app", "p@ss,w/d"),
            sentinel_login: login("", "s"),
        };
        assert_eq!(target.unwrap(), expected);
    }

    #[test]
    fn defaults_are_filled_in() {
        let expected = Target { addresses: vec![tcp("h", 6379)], ..Target::default() };
        for url in ["redis://h", "valkey://h/", "REDIS://h:6379/0?protocol=resp3"] {
            assert_eq!(parse(url).unwrap(), expected, "{url}");
        }
    }

    #[test]
    fn a_socket_path_may_have_an_at_sign() {
        let target = parse("unix:///run/redis@1.sock?db=2&user=u&pass=p").unwrap();
        assert_eq!(target.addresses, [Address::Unix("/run/redis@1.sock".into())]);
        assert_eq!((target.database, target.login), (2, login("u", "p")));
    }
}
