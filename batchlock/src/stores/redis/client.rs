//! The state of one Redis store. The files beside this one add its behaviour.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OnceCell, watch};

use super::connect::address::Address;
use super::connect::credentials::Credentials;
use super::connect::dial::Dialer;
use super::connect::greeting::Greeting;
use super::connect::links::Links;
use super::connect::options::ConnectOptions;
use super::connect::roster::Roster;
use super::connect::socket::Transport;
use super::connect::url::{Layout, Target};
use super::script::Scripts;
use super::topology::interface::Topology;
use crate::protocol::{Identity, Result, ServerId, SignalSender};
use crate::support::Reporter;

/// The client for what one URL leads to.
pub(super) struct Redis {
    pub(super) scripts: Scripts,
    pub(super) links: Links,
    pub(super) topology: Box<dyn Topology>,
    pub(super) min_replicas: u32,
    pub(super) trusts_any_certificate: bool,
    pub(super) signals: SignalSender,
    pub(super) introduced: OnceCell<()>,
    /// Notified when the primaries may have changed.
    pub(super) stale: Notify,
    pub(super) primaries: watch::Sender<Vec<(ServerId, Address)>>,
    /// Set each time that a call leaves a row in a queue. That is when wake-ups start to matter.
    pub(super) has_waited: watch::Sender<bool>,
}

/// The settings that all of a locker's Redis stores have in common.
pub(crate) struct RedisSettings {
    pub(crate) prefix: String,
    pub(crate) options: ConnectOptions,
    pub(crate) response_timeout: Duration,
    pub(crate) identity: Arc<Identity>,
    pub(crate) reporter: Reporter,
}

impl Redis {
    pub(super) fn new(
        signals: SignalSender,
        mut target: Target,
        roster: Option<Roster>,
        setup: &RedisSettings,
    ) -> Result<Self> {
        let (mut options, response_timeout) = (setup.options.clone(), setup.response_timeout);
        options.tls.is_insecure |= target.is_insecure;
        let transport = Transport::new(target.tls, &options.tls)?;
        let credentials = match options.provider {
            Some(provider) => Credentials::Provided(provider.start()?),
            None => Credentials::Fixed(options.login.unwrap_or_else(|| target.login.clone())),
        };
        target.sentinel_login = options.sentinel_login.unwrap_or(target.sentinel_login);
        let greeting = Greeting { credentials, database: target.database, is_for_sentinels: false };
        let dialer = Dialer { transport, greeting, response_timeout, roster };
        Ok(Self {
            scripts: Scripts::new(&setup.prefix, setup.identity.clone()),
            topology: topology_for(target, &dialer)?,
            links: Links::new(dialer, setup.reporter.clone()),
            min_replicas: options.min_replicas,
            trusts_any_certificate: options.tls.is_insecure,
            signals,
            introduced: OnceCell::new(),
            stale: Notify::new(),
            primaries: watch::Sender::default(),
            has_waited: watch::Sender::default(),
        })
    }

    pub(super) fn is_in_a_quorum(&self) -> bool {
        self.links.dialer.roster.is_some()
    }
}

fn topology_for(target: Target, dialer: &Dialer) -> Result<Box<dyn Topology>> {
    match target.layout {
        Layout::Plain if dialer.roster.is_some() => Ok(Box::new(target.addresses[0].clone())),
        #[cfg(feature = "cluster")]
        Layout::Plain | Layout::Cluster => {
            Ok(Box::new(super::topology::cluster::Cluster::new(dialer.clone(), target.addresses)))
        }
        #[cfg(not(feature = "cluster"))]
        Layout::Plain => Ok(Box::new(target.addresses[0].clone())),
        #[cfg(not(feature = "cluster"))]
        Layout::Cluster => Err(super::connect::options::needs_feature("cluster")),
        #[cfg(feature = "sentinel")]
        Layout::Sentinel { master } => {
            let credentials = Credentials::Fixed(target.sentinel_login);
            let greeting = Greeting { credentials, database: 0, is_for_sentinels: true };
            let dialer = Dialer { greeting, ..dialer.clone() };
            Ok(Box::new(super::topology::sentinel::Sentinels::new(
                dialer,
                target.addresses,
                master,
            )))
        }
        #[cfg(not(feature = "sentinel"))]
        Layout::Sentinel { .. } => Err(super::connect::options::needs_feature("sentinel")),
    }
}
