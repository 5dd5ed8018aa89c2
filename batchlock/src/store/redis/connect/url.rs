//! Reads a locker's URL. No error quotes any part of it, since any part may be a mistyped password.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Login {
    pub(crate) username: String,
    pub(crate) password: String,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}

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
    /// Never empty.
    pub(crate) addresses: Vec<Address>,
    pub(crate) tls: bool,
    pub(crate) database: u32,
    pub(crate) login: Login,
    pub(crate) sentinel_login: Login,
}

pub(crate) fn parse(url: &str) -> Result<Target> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    let (base, variant) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let mut target = Target { tls: matches!(base, "rediss" | "valkeys"), ..Target::default() };
    let (location, query) = match rest.rsplit_once('@').filter(|_| !rest.starts_with('/')) {
        Some((userinfo, rest)) => {
            let (username, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
            target.login = Login { username: decode(username), password: decode(password) };
            split_query(rest)
        }
        None => split_query(rest),
    };
    match (base, variant) {
        ("unix", "") | ("redis" | "valkey", "unix") if location.starts_with('/') => {
            target.addresses.push(Address::Unix(decode(location).into()));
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
    if target.layout == Layout::Cluster && target.database != 0 {
        return Err(malformed("names a database, but a cluster has only database 0"));
    }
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
            (self.layout, path) = (Layout::Sentinel { master: decode(master) }, rest);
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
                // Accepted so that one URL can serve the `redis` crate too.
                "protocol" => {}
                _ => {
                    return Err(malformed(
                        "has an unknown parameter; the known ones are db, user, \
                         pass, sentinel_user and sentinel_pass",
                    ));
                }
            }
        }
        Ok(())
    }
}

fn split_query(text: &str) -> (&str, &str) {
    text.split_once('?').unwrap_or((text, ""))
}

fn address(host_and_port: &str, default_port: u16) -> Option<Address> {
    let url = Url::parse(&format!("redis://{host_and_port}"))
        .ok()
        .filter(|url| url.fragment().is_none())?;
    let host = match url.host()? {
        Host::Ipv6(ip) => ip.to_string(),
        host => host.to_string(),
    };
    Some(Address::Tcp(host, url.port().unwrap_or(default_port)))
}

fn database(text: &str) -> Result<u32> {
    text.parse().map_err(|_| malformed("has a database that is not a number; write redis://host/0"))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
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
