//! Follows the primary that a set of Sentinels names.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::dial::Dialer;
use super::topology::Topology;
use super::url::Address;
use crate::Error;
use crate::store::{Fault, Slot};

/// After one Sentinel has answered, how long the others get to say that they know better.
const SECOND_OPINION: Duration = Duration::from_millis(100);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Sentinels {
    dialer: Dialer,
    sentinels: Vec<Address>,
    master: String,
    /// The store makes no call before its first refresh has replaced the first value.
    primary: Mutex<Address>,
}

impl Sentinels {
    pub(super) fn new(dialer: Dialer, sentinels: Vec<Address>, master: String) -> Self {
        Self { dialer, primary: Mutex::new(sentinels[0].clone()), sentinels, master }
    }

    /// One Sentinel's primary, and the number of the failover that made it so.
    async fn ask(&self, sentinel: &Address) -> Result<(u64, Address), Fault> {
        let question = |name| redis::cmd("SENTINEL").arg(name).arg(&self.master).take();
        let replies =
            self.dialer.ask(sentinel, ["MASTER", "GET-MASTER-ADDR-BY-NAME"].map(question)).await?;
        let rejected = |what: &dyn std::fmt::Display| {
            let master = &self.master;
            Fault::Rejected(Error::rejected(format_args!(
                "the Sentinel {sentinel} has no primary for {master:?}: {what}"
            )))
        };
        let [details, address] = &replies[..] else { return Err(rejected(&"no reply")) };
        if let Value::ServerError(error) = details {
            return Err(rejected(&format_args!(
                "{} {}",
                error.code(),
                error.details().unwrap_or_default()
            )));
        }
        let details: HashMap<String, String> =
            from_redis_value_ref(details).map_err(|error| rejected(&error))?;
        let (host, port) = from_redis_value_ref(address).map_err(|error| rejected(&error))?;
        let epoch = details.get("config-epoch").and_then(|epoch| epoch.parse().ok());
        Ok((epoch.unwrap_or(0), Address::Tcp(host, port)))
    }

    /// A replaced primary takes writes for some seconds more, so no call would fail in time.
    async fn listen(&self, sentinel: &Address, stale: &Notify) {
        loop {
            if let Ok(mut news) =
                self.dialer.subscribe(sentinel, &["+promoted-slave", "+switch-master"]).await
            {
                stale.notify_one();
                while news.next().await.is_some() {
                    stale.notify_one();
                }
            }
            sleep(RESUBSCRIBE_PAUSE).await;
        }
    }
}

impl Topology for Sentinels {
    fn route(&self, _slot: &dyn Fn() -> Slot) -> Address {
        self.primary.lock().clone()
    }

    fn refresh(&self) -> BoxFuture<'_, Result<(), Fault>> {
        Box::pin(async {
            let mut answers: FuturesUnordered<_> =
                self.sentinels.iter().map(|sentinel| self.ask(sentinel)).collect();
            let mut newest = loop {
                match answers.next().await {
                    Some(Ok(answer)) => break answer,
                    Some(Err(fault)) if answers.is_empty() => return Err(fault),
                    Some(Err(_)) => {}
                    None => return Ok(()),
                }
            };
            while let Ok(Some(answer)) = timeout(SECOND_OPINION, answers.next()).await {
                newest = answer.ok().filter(|answer| answer.0 > newest.0).unwrap_or(newest);
            }
            *self.primary.lock() = newest.1;
            Ok(())
        })
    }

    fn watch<'a>(&'a self, stale: &'a Notify) -> BoxFuture<'a, ()> {
        Box::pin(async {
            join_all(self.sentinels.iter().map(|sentinel| self.listen(sentinel, stale))).await;
        })
    }
}
