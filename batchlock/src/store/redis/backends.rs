//! The [`Redis`] of each member. The engine counts the answers to calls; this counts those to the
//! work that is not ordered with them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::connect::roll::Roll;
use super::connect::url::{self, Layout, Target};
use super::{Redis, Setup};
use crate::input::keys::Key;
use crate::store::{Call, Fault, Quorum, Reply, Route};
use crate::{Diagnosis, Error, ErrorKind, Result};

/// How long the rest have to show a wrong setting, once a majority has been reached.
const REACH_GRACE: Duration = Duration::from_millis(500);

pub(crate) struct Backends {
    quorum: Quorum,
    members: Vec<Redis>,
}

impl Backends {
    /// Checks the URLs and options, and connects to nothing yet.
    pub(crate) fn new(urls: &[impl AsRef<str>], quorum: Quorum, setup: &Setup) -> Result<Self> {
        let targets = urls.iter().map(|url| url::parse(url.as_ref().trim_ascii()));
        let targets = targets.collect::<Result<Vec<_>>>()?;
        if quorum.has_several() {
            check(&targets, setup)?;
        }
        let roll = quorum.has_several().then(Roll::default);
        let open = |(member, target)| Redis::new(member, target, roll.clone(), setup);
        let members = quorum.members().zip(targets).map(open).collect::<Result<_>>()?;
        Ok(Self { quorum, members })
    }

    pub(crate) async fn call(&self, call: &Call, route: Route) -> Result<Reply, Fault> {
        match self.members[route.member.index()].call(call, route).await {
            Err(Fault::CrossSlot) if self.quorum.has_several() => {
                Err(Fault::Rejected(Error::invalid(
                    "a server of the quorum takes one slot at a time, as a cluster does",
                )))
            }
            result => result,
        }
    }

    /// The stores' background work. It runs until it is dropped.
    pub(crate) async fn maintain(&self) {
        join_all(self.members.iter().map(Redis::maintain)).await;
    }

    /// Fails at once if too many URLs lead nowhere, or any server says no.
    pub(crate) async fn reach(&self) -> Result<()> {
        let mut reaching = FuturesUnordered::from_iter(self.members.iter().map(Redis::reach));
        let (mut reached, mut failed) = (0, 0);
        while reached < self.quorum.majority()
            && let Some(result) = reaching.next().await
        {
            match result {
                Ok(()) => reached += 1,
                Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
                Err(error) => self.count_failure(&mut failed, error)?,
            }
        }
        let grace_ends = Instant::now() + REACH_GRACE;
        while let Ok(Some(result)) = timeout_at(grace_ends, reaching.next()).await {
            if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable) {
                return result;
            }
        }
        Ok(())
    }

    /// Any majority has each held key on one of its members.
    pub(crate) async fn scan(&self, start: &str, limit: usize) -> Result<Vec<Key>> {
        let mut scans =
            FuturesUnordered::from_iter(self.members.iter().map(|it| it.scan(start, limit)));
        let (mut keys, mut scanned, mut failed) = (BTreeSet::new(), 0, 0);
        while scanned < self.quorum.majority()
            && let Some(result) = scans.next().await
        {
            match result {
                Ok(found) => {
                    keys.extend(found);
                    scanned += 1;
                }
                Err(error) => self.count_failure(&mut failed, error)?,
            }
        }
        Ok(keys.into_iter().take(limit).collect())
    }

    pub(crate) async fn diagnose(&self) -> Result<Diagnosis> {
        let (mut all, mut failed) = (Diagnosis { facts: Vec::new(), warnings: Vec::new() }, 0);
        if self.quorum.has_several() {
            all.facts.push(format!("set-up: a quorum of {} servers", self.quorum.size()));
        }
        for result in join_all(self.members.iter().map(Redis::diagnose)).await {
            match result {
                Ok(Diagnosis { facts, warnings }) => {
                    all.facts.extend(facts);
                    all.warnings.extend(warnings);
                }
                Err(error) => {
                    all.warnings.push(format!("{error}; mend it before another server fails"));
                    self.count_failure(&mut failed, error)?;
                }
            }
        }
        Ok(all)
    }

    /// Fails once there can be no majority.
    fn count_failure(&self, failed: &mut usize, error: Error) -> Result<()> {
        *failed += 1;
        match *failed > self.quorum.spare() {
            true => Err(error.of_a_quorum(self.quorum, *failed)),
            false => Ok(()),
        }
    }
}

/// What a quorum needs, as far as that shows before connecting.
fn check(targets: &[Target], setup: &Setup) -> Result<()> {
    if setup.options.min_replicas > 0 {
        return Err(Error::invalid(
            "a quorum does not take min_replicas, since its servers stand in for replicas; \
             leave that out",
        ));
    }
    for (position, Target { layout, addresses, .. }) in targets.iter().enumerate() {
        match layout {
            Layout::Plain => {}
            Layout::Cluster => return Err(Roll::not_single("a cluster")),
            Layout::Sentinel { .. } => return Err(Roll::not_single("a Sentinel")),
        }
        if targets[..position].iter().any(|earlier| earlier.addresses == *addresses) {
            return Err(Roll::named_twice(&addresses[0], &addresses[0]));
        }
    }
    Ok(())
}
