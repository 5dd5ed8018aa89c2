//! Follows the primary that a set of Sentinels names.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::aio::PubSubSink;
use redis::from_redis_value_ref;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::electorate::Electorate;
use super::interface::Topology;
use crate::protocol::{Diagnosis, Error, Fault, Result, Slot};
use crate::stores::redis::connect::address::Address;
use crate::stores::redis::connect::dial::Dialer;
use crate::stores::redis::connect::replies::{self, Meaning};

const CHANNELS: [&str; 2] = ["+promoted-slave", "+switch-master"];
/// After one Sentinel has answered, how long the others have to name a newer primary.
const SECOND_OPINION: Duration = Duration::from_millis(100);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(1);

pub(crate) struct Sentinels {
    dialer: Dialer,
    sentinels: Vec<Address>,
    master: String,
    /// The latest failover's number and its primary. The store makes no call before the first
    /// refresh has set this.
    primary: Mutex<(u64, Address)>,
    subscriptions: AtomicUsize,
    electorate: Electorate,
}

impl Sentinels {
    pub(crate) fn new(dialer: Dialer, sentinels: Vec<Address>, master: String) -> Self {
        let primary = Mutex::new((0, sentinels[0].clone()));
        let electorate = Electorate::new(dialer.clone(), sentinels.clone(), master.clone());
        Self { dialer, sentinels, master, primary, subscriptions: AtomicUsize::new(0), electorate }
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
        if let Some(error) = [details, address].into_iter().find_map(replies::error_of) {
            return Err(match replies::meaning(error) {
                Meaning::Later => replies::fault(sentinel, error),
                _ => rejected(&replies::quote(error)),
            });
        }
        let details: HashMap<String, String> =
            from_redis_value_ref(details).map_err(|error| rejected(&error))?;
        let (host, port) = from_redis_value_ref(address).map_err(|error| rejected(&error))?;
        self.electorate.note(sentinel, &details);
        let epoch = details.get("config-epoch").and_then(|epoch| epoch.parse().ok());
        Ok((epoch.unwrap_or(0), Address::Tcp(host, port)))
    }

    /// Listens to one Sentinel for failovers. A replaced primary accepts writes for some seconds
    /// more, so no call would fail in time to reveal one.
    async fn listen(&self, sentinel: &Address, stale: &Notify) {
        loop {
            if let Ok(pubsub) = self.dialer.subscribe(sentinel, &CHANNELS).await {
                self.subscriptions.fetch_add(1, Relaxed);
                stale.notify_one();
                let (questions, news) = pubsub.split();
                tokio::select! {
                    () = news.for_each(|_| async { stale.notify_one() }) => {}
                    () = silence(questions) => {}
                }
                self.subscriptions.fetch_sub(1, Relaxed);
                stale.notify_one();
            }
            sleep(RESUBSCRIBE_PAUSE).await;
        }
    }

    async fn warning(&self, sentinel: &Address) -> Option<String> {
        let subscribe = CHANNELS.map(|channel| redis::cmd("SUBSCRIBE").arg(channel).take());
        let trouble = match self.dialer.ask(sentinel, subscribe).await {
            Ok(found) if found.iter().all(|reply| replies::denial(reply).is_none()) => return None,
            Ok(_) => format!(
                "denies this user its news, so a failover is noticed late; grant +subscribe &{}",
                CHANNELS.join(" &")
            ),
            Err(fault) => format!("cannot be used ({}); mend it, or the URL", fault.error()),
        };
        Some(format!("the Sentinel {sentinel} {trouble}"))
    }

    /// Asks the Sentinels at intervals, for as long as none of them is sending news.
    async fn poll(&self, stale: &Notify) {
        loop {
            sleep(POLL_PAUSE).await;
            if self.subscriptions.load(Relaxed) == 0 {
                stale.notify_one();
            }
        }
    }
}

/// Resolves when a subscription stops answering. It subscribes again to check, because `PING` would
/// need a further right.
async fn silence(mut subscription: PubSubSink) {
    while let Ok(Ok(())) = timeout(SILENCE, subscription.subscribe(CHANNELS[0])).await {
        sleep(POLL_PAUSE).await;
    }
}

impl Topology for Sentinels {
    fn route(&self, _slot: &dyn Fn() -> Slot) -> Address {
        self.primary.lock().1.clone()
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
            let known_epoch = self.primary.lock().0;
            loop {
                // An older primary is accepted only after every Sentinel has answered or timed out.
                let patience = if newest.0 < known_epoch {
                    self.dialer.response_timeout
                } else {
                    SECOND_OPINION
                };
                let Ok(Some(answer)) = timeout(patience, answers.next()).await else { break };
                newest = answer.ok().filter(|answer| answer.0 > newest.0).unwrap_or(newest);
            }
            *self.primary.lock() = newest;
            Ok(())
        })
    }

    fn is_named<'a>(&'a self, primary: &'a Address) -> BoxFuture<'a, bool> {
        Box::pin(self.electorate.names(primary))
    }

    fn replica_count(&self) -> u32 {
        self.electorate.replica_count()
    }

    fn diagnose(&self) -> BoxFuture<'_, Diagnosis> {
        Box::pin(async {
            let mut warnings = join_all(self.sentinels.iter().map(|it| self.warning(it))).await;
            if !self.electorate.names(&self.route(&|| 0)).await {
                warnings.push(Some(format!(
                    "no majority of the {} Sentinels can be asked and names the primary, so locks \
                     stop if a replica is down; list every Sentinel in the URL",
                    self.electorate.size()
                )));
            }
            let facts = vec![format!("set-up: the primary that Sentinels call {:?}", self.master)];
            Diagnosis {
                facts,
                warnings: warnings.into_iter().flatten().collect(),
                grace_left: None,
            }
        })
    }

    fn watch<'a>(&'a self, stale: &'a Notify) -> BoxFuture<'a, ()> {
        Box::pin(async {
            let listeners = self.sentinels.iter().map(|sentinel| self.listen(sentinel, stale));
            tokio::join!(join_all(listeners), self.poll(stale));
        })
    }
}
