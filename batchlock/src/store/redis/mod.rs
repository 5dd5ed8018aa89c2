//! The store for Redis: one server, a cluster or a primary named by Sentinels, or a quorum of
//! servers.
//!
//! It owns slots, redirects and connections. It never resends a call that may have run: it
//! reports a [`Fault`], and the engine decides.

mod backends;
mod beat;
mod clocks;
mod connect;
mod diagnose;
mod introduce;
mod names;
mod primaries;
mod proxy;
mod scan;
mod script;
mod send;
mod topology;
mod wake;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};

pub(crate) use self::backends::Backends;
use self::connect::credentials::Credentials;
pub(crate) use self::connect::credentials::Login;
use self::connect::dial::Dialer;
use self::connect::greeting::Greeting;
use self::connect::links::Links;
pub(crate) use self::connect::options::ConnectOptions;
pub(crate) use self::connect::provider::Provider;
use self::connect::roll::Roll;
use self::connect::socket::Transport;
use self::connect::url::{Address, Layout, Target};
use self::script::Scripts;
use self::topology::Topology;
use super::record::Identity;
use super::{Fault, Member, ServerId, Signal, Signals};
use crate::api::reporter::Reporter;
use crate::{Error, Result};

/// What one URL leads to.
struct Redis {
    member: Member,
    scripts: Scripts,
    links: Links,
    topology: Box<dyn Topology>,
    min_replicas: u32,
    trusts_any_certificate: bool,
    signals: Signals,
    introduced: OnceCell<()>,
    /// The primaries may have changed.
    stale: Notify,
    primaries: watch::Sender<Vec<(ServerId, Address)>>,
    /// Set anew each time that a call leaves a row in a queue.
    has_waited: watch::Sender<bool>,
}

/// What all of a locker's members have in common.
pub(crate) struct Setup {
    pub(crate) prefix: String,
    pub(crate) options: ConnectOptions,
    pub(crate) response_timeout: Duration,
    pub(crate) identity: Arc<Identity>,
    pub(crate) signals: Signals,
    pub(crate) reporter: Reporter,
}

impl Redis {
    fn new(member: Member, mut target: Target, roll: Option<Roll>, setup: &Setup) -> Result<Self> {
        let (mut options, response_timeout) = (setup.options.clone(), setup.response_timeout);
        options.tls.is_insecure |= target.is_insecure;
        let transport = Transport::new(target.tls, &options.tls)?;
        let credentials = match options.provider {
            Some(provider) => Credentials::Provided(provider.start()?),
            None => Credentials::Fixed(options.login.unwrap_or_else(|| target.login.clone())),
        };
        target.sentinel_login = options.sentinel_login.unwrap_or(target.sentinel_login);
        let greeting = Greeting { credentials, database: target.database, is_for_sentinels: false };
        let dialer = Dialer { transport, greeting, response_timeout, roll };
        Ok(Self {
            member,
            scripts: Scripts::new(&setup.prefix, setup.identity.clone()),
            topology: topology_for(target, &dialer)?,
            links: Links::new(dialer, setup.reporter.clone()),
            min_replicas: options.min_replicas,
            trusts_any_certificate: options.tls.is_insecure,
            signals: setup.signals.clone(),
            introduced: OnceCell::new(),
            stale: Notify::new(),
            primaries: watch::Sender::default(),
            has_waited: watch::Sender::default(),
        })
    }

    async fn maintain(&self) {
        tokio::join!(
            self.listen(),
            self.follow_primaries(),
            self.follow_clocks(),
            self.report_endings(),
            self.topology.watch(&self.stale)
        );
    }

    fn is_in_a_quorum(&self) -> bool {
        self.links.dialer.roll.is_some()
    }

    fn signal(&self, signal: Signal) {
        let _ = self.signals.send((self.member, signal));
    }
}

fn topology_for(target: Target, dialer: &Dialer) -> Result<Box<dyn Topology>> {
    match target.layout {
        Layout::Plain if dialer.roll.is_some() => Ok(Box::new(target.addresses[0].clone())),
        #[cfg(feature = "cluster")]
        Layout::Plain | Layout::Cluster => {
            Ok(Box::new(topology::cluster::Cluster::new(dialer.clone(), target.addresses)))
        }
        #[cfg(not(feature = "cluster"))]
        Layout::Plain => Ok(Box::new(target.addresses[0].clone())),
        #[cfg(not(feature = "cluster"))]
        Layout::Cluster => Err(needs_feature("cluster")),
        #[cfg(feature = "sentinel")]
        Layout::Sentinel { master } => {
            let credentials = Credentials::Fixed(target.sentinel_login);
            let greeting = Greeting { credentials, database: 0, is_for_sentinels: true };
            let dialer = Dialer { greeting, ..dialer.clone() };
            Ok(Box::new(topology::sentinel::Sentinels::new(dialer, target.addresses, master)))
        }
        #[cfg(not(feature = "sentinel"))]
        Layout::Sentinel { .. } => Err(needs_feature("sentinel")),
    }
}

#[cfg(not(all(feature = "cluster", feature = "sentinel", feature = "tls")))]
fn needs_feature(name: &str) -> Error {
    Error::invalid(format_args!(
        "this URL needs batchlock's {name:?} feature; turn it on in Cargo.toml"
    ))
}

fn strange_reply(address: &Address) -> Fault {
    Fault::Rejected(Error::rejected(format_args!("{address} gave a reply that Redis would not")))
}
