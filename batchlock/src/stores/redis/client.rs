//! The state of one Redis store. The files beside this one add its behaviour.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, watch};

use super::connect::address::Address;
use super::connect::credentials::Credentials;
use super::connect::dial::Dialer;
use super::connect::greeting::Greeting;
use super::connect::links::Links;
use super::connect::options::ConnectOptions;
use super::connect::roster::Roster;
use super::connect::socket::Connector;
use super::connect::url::{Layout, Target};
use super::recovery::Recovery;
use super::script::Scripts;
use super::topology::interface::Topology;
use crate::protocol::{Result, ServerId, SignalSender};
use crate::stores::recovery::{Generations, RecoverySettings};
use crate::stores::settings::StoreSettings;

/// The client for what one URL leads to.
pub(super) struct Redis {
    pub(super) scripts: Scripts,
    pub(super) links: Links,
    pub(super) topology: Arc<dyn Topology>,
    pub(super) recovery: Recovery,
    pub(super) url_grace: Option<Duration>,
    pub(super) clock_spread: ClockSpread,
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

/// How far apart the clocks of a cluster's primaries are.
#[derive(Default)]
pub(super) struct ClockSpread {
    pub(super) millis: AtomicU64,
    /// Says which clocks those are.
    pub(super) description: Mutex<String>,
}

/// What the Redis stores of one locker have in common.
pub(super) struct Common<'a> {
    pub(super) settings: &'a StoreSettings,
    pub(super) options: &'a ConnectOptions,
    /// Set for the members of a quorum.
    pub(super) roster: Option<Roster>,
    pub(super) recovery: RecoverySettings,
    pub(super) generations: Generations,
}

impl Redis {
    pub(super) fn new(signals: SignalSender, mut target: Target, common: &Common) -> Result<Self> {
        let StoreSettings { prefix, response_timeout, identity, reporter, roaming, .. } =
            common.settings;
        let mut options = common.options.clone();
        options.tls.is_insecure |= target.is_insecure;
        let connector = Connector::new(target.tls, &options.tls)?;
        let credentials = match options.provider {
            Some(provider) => Credentials::Provided(provider.start()?),
            None => Credentials::Fixed(options.login.unwrap_or_else(|| target.login.clone())),
        };
        target.sentinel_login = options.sentinel_login.unwrap_or(target.sentinel_login);
        let greeting = Greeting { credentials, database: target.database, is_for_sentinels: false };
        let dialer = Dialer {
            connector,
            greeting,
            response_timeout: *response_timeout,
            roster: common.roster.clone(),
            roaming: roaming.clone(),
        };
        Ok(Self {
            scripts: Scripts::new(prefix, identity.clone()),
            recovery: Recovery::new(common.recovery, common.generations.clone()),
            url_grace: target.recovery.grace,
            clock_spread: ClockSpread::default(),
            topology: topology_for(target, &dialer)?,
            links: Links::new(dialer, reporter.clone()),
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

fn topology_for(target: Target, dialer: &Dialer) -> Result<Arc<dyn Topology>> {
    match target.layout {
        Layout::Plain if dialer.roster.is_some() => Ok(Arc::new(target.addresses[0].clone())),
        #[cfg(feature = "cluster")]
        Layout::Plain | Layout::Cluster => {
            Ok(Arc::new(super::topology::cluster::Cluster::new(dialer.clone(), target.addresses)))
        }
        #[cfg(not(feature = "cluster"))]
        Layout::Plain => Ok(Arc::new(target.addresses[0].clone())),
        #[cfg(not(feature = "cluster"))]
        Layout::Cluster => Err(super::connect::options::needs_feature("cluster")),
        #[cfg(feature = "sentinel")]
        Layout::Sentinel { master } => {
            let credentials = Credentials::Fixed(target.sentinel_login);
            let greeting = Greeting { credentials, database: 0, is_for_sentinels: true };
            let dialer = Dialer { greeting, ..dialer.clone() };
            Ok(Arc::new(super::topology::sentinel::Sentinels::new(
                dialer,
                target.addresses,
                master,
            )))
        }
        #[cfg(not(feature = "sentinel"))]
        Layout::Sentinel { .. } => Err(super::connect::options::needs_feature("sentinel")),
    }
}
