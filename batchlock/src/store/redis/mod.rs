//! The store for Redis: one server, a cluster, or a primary named by Sentinels.
//!
//! It owns slots, redirects and connections. It never resends a call that may have run: it
//! reports a [`Fault`], and the engine decides.

mod connect;
mod eviction;
mod names;
mod scan;
mod script;
mod send;
mod topology;
mod wake;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Notify, OnceCell};

use self::connect::dial::Dialer;
use self::connect::links::Links;
pub(crate) use self::connect::options::Options;
pub(crate) use self::connect::url::Login;
use self::connect::url::{Address, Layout, Target};
pub(crate) use self::names::slot_of;
use self::script::Script;
use self::topology::Topology;
use super::record::Identity;
use super::{Events, Fault};
use crate::{Error, Result};

const REFRESH_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Redis {
    script: Script,
    links: Links,
    topology: Box<dyn Topology>,
    min_replicas: u32,
    events: Events,
    introduced: OnceCell<()>,
    /// The primaries may have changed.
    stale: Notify,
    someone_waits: Notify,
}

impl Redis {
    /// Checks the URL and options, and connects to nothing yet.
    pub(crate) fn new(
        url: &str,
        prefix: &str,
        options: Options,
        response_timeout: Duration,
        identity: Arc<Identity>,
        events: Events,
    ) -> Result<Self> {
        let mut target = connect::url::parse(url)?;
        let dialer = Dialer::new(target.tls, &options, response_timeout)?;
        target.login = options.login.unwrap_or(target.login);
        target.sentinel_login = options.sentinel_login.unwrap_or(target.sentinel_login);
        let dialer = dialer.with_login(&target.login, target.database);
        Ok(Self {
            script: Script::new(prefix, identity),
            topology: topology_for(target, &dialer)?,
            links: Links::new(dialer, events.clone()),
            min_replicas: options.min_replicas,
            events,
            introduced: OnceCell::new(),
            stale: Notify::new(),
            someone_waits: Notify::new(),
        })
    }

    /// Finds the primaries and looks them over, once, before the first call.
    pub(crate) async fn introduce(&self) -> Result<(), Fault> {
        let introduce = || {
            Box::pin(async {
                self.topology.refresh().await?;
                let primaries = self.topology.primaries();
                join_all(
                    primaries
                        .iter()
                        .map(|address| eviction::warn_if_evicting(&self.links.dialer, address)),
                )
                .await;
                Ok(())
            })
        };
        self.introduced.get_or_try_init(introduce).await.copied()
    }

    pub(crate) async fn maintain(&self) {
        tokio::join!(self.listen(), self.follow_primaries(), self.topology.watch(&self.stale));
    }

    async fn follow_primaries(&self) {
        loop {
            self.stale.notified().await;
            if self.topology.refresh().await.is_ok() {
                self.links.close_all_but(&self.topology.primaries());
            }
            tokio::time::sleep(REFRESH_PAUSE).await;
        }
    }
}

#[cfg_attr(not(any(feature = "cluster", feature = "sentinel")), expect(unused_variables))]
fn topology_for(target: Target, dialer: &Dialer) -> Result<Box<dyn Topology>> {
    match target.layout {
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
            let dialer = dialer.with_login(&target.sentinel_login, 0);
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
