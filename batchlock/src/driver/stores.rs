//! All the stores of one locker.
//!
//! The engine counts the votes on calls. The other requests to a store are not ordered with calls
//! and do not pass through the engine, so their answers are counted here.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::{join_all, ready};
use futures_util::stream::FuturesUnordered;
use tokio::time::{timeout, timeout_at};

use crate::engine::Settings;
use crate::protocol::{
    Capabilities, Diagnosis, Error, ErrorKind, Fault, Identity, Key, Reply, Result, Store,
};
use crate::replication::Quorum;
use crate::transport::SentCall;

/// Once a majority has been reached, the other members get this long to reveal a wrong setting.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// The other members then get this long to end their graces too, so that the first grant has them all.
const BRIEF_STRAGGLER_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Stores {
    quorum: Quorum,
    members: Vec<Box<dyn Store>>,
}

impl Stores {
    pub(crate) fn new(members: Vec<Box<dyn Store>>) -> Self {
        Self { quorum: Quorum::new(members.len()), members }
    }

    /// What the stores can do for a locker that has this default `lease`.
    pub(crate) fn capabilities(&self, lease: Duration) -> Capabilities {
        let member = &self.members[0];
        self.quorum.capabilities(member.capabilities(), member.grace().max(lease))
    }

    pub(super) fn are_in_process(&self) -> bool {
        self.members[0].capabilities().is_in_process
    }

    /// The settings for an engine that runs on these stores.
    pub(crate) fn engine_settings(
        &self,
        identity: Arc<Identity>,
        response_timeout: Duration,
        now: Instant,
    ) -> Settings {
        Settings::new(identity, self.quorum, response_timeout, self.members[0].estimate_time(now))
    }

    pub(super) async fn call(&self, sent: &SentCall) -> Result<Reply, Fault> {
        match self.members[sent.store().index()]
            .call(sent.call(), sent.route(), sent.sent_at())
            .await
        {
            Err(Fault::CrossSlot) if self.quorum.has_several() => {
                Err(Fault::Rejected(Error::invalid(
                    "a server of the quorum takes one slot at a time, as a cluster does",
                )))
            }
            result => result,
        }
    }

    /// Does the stores' background work, until it is dropped.
    pub(super) async fn maintain(&self) {
        join_all(self.members.iter().map(|it| it.maintain())).await;
    }

    /// Fails at once if too many members cannot be found, or if any of them refuses this locker.
    pub(super) async fn reach(&self) -> Result<()> {
        let mut reaching = FuturesUnordered::from_iter(self.members.iter().map(|it| it.reach()));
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
        let give_up_at = tokio::time::Instant::now() + STRAGGLER_WAIT;
        while !reaching.is_empty()
            && let Ok(Some(result)) = timeout_at(give_up_at, reaching.next()).await
        {
            if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable) {
                return result;
            }
        }
        Ok(())
    }

    /// Waits until a majority of the members is out of its grace. The first request reports any
    /// member that fails meanwhile.
    pub(super) async fn wait_out_grace(&self) {
        let mut waiting =
            FuturesUnordered::from_iter(self.members.iter().map(|it| it.wait_out_grace()));
        let ended = waiting.by_ref().filter(|result| ready(result.is_ok()));
        ended.take(self.quorum.majority()).count().await;
        if !waiting.is_empty() {
            let _ = timeout(BRIEF_STRAGGLER_WAIT, waiting.count()).await;
        }
    }

    /// Scans a majority of the members. Every held key is on at least one member of any majority.
    pub(super) async fn scan(&self, start: &str, limit: usize, now: Instant) -> Result<Vec<Key>> {
        let mut scans =
            FuturesUnordered::from_iter(self.members.iter().map(|it| it.scan(start, limit, now)));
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

    pub(super) async fn diagnose(&self) -> Result<Diagnosis> {
        let (mut all, mut failed) = (Diagnosis::empty(), 0);
        if self.quorum.has_several() {
            all.facts.push(format!("set-up: a quorum of {} servers", self.quorum.size()));
        }
        for result in join_all(self.members.iter().map(|it| it.diagnose())).await {
            match result {
                Ok(member) => all.add(member),
                Err(error) => {
                    all.warnings.push(format!("{error}; mend it before another server fails"));
                    self.count_failure(&mut failed, error)?;
                }
            }
        }
        Ok(all)
    }

    /// Counts one member's failure. Fails once too few members are left for a majority.
    fn count_failure(&self, failed: &mut usize, error: Error) -> Result<()> {
        *failed += 1;
        match *failed > self.quorum.spare() {
            true => Err(self.quorum.explain(error, *failed)),
            false => Ok(()),
        }
    }
}
