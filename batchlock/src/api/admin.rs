//! The locker's calls that take no lock.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use super::survey::{self, Occupied};
use crate::body::scope;
use crate::engine::Answer;
use crate::input::keys::{Key, Keys};
use crate::input::{limits, quorum};
use crate::store::{Action, Admin, Op, Rank, SetRow, Verdict};
use crate::{Diagnosis, Error, Holder, Locker, Result, Waiter};

const KEYS_PER_INSPECTION: usize = 1000;

impl Locker {
    /// Who holds each of `keys`, in order of key. Free keys are left out, and a shared or permit
    /// key may have several [holders](Holder), in order of [`Holder::acquired_at`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` for keys that [`lock`](Self::lock) would refuse; `Unavailable`, `Rejected`
    /// or `Closed`.
    pub fn holders<K: IntoIterator<Item: Display>>(
        &self,
        keys: K,
    ) -> impl Future<Output = Result<Vec<Holder>>> + Send {
        let keys = self.batch(keys).finish();
        async move { Ok(holders(self.inspect(&keys?).await?)) }
    }

    /// The first waiter for `key` in each process, in the order in which they would get it.
    ///
    /// A batch shows only on the key that it is blocked by. In another process, a request that waits
    /// for a holder in that same process shows after a second.
    ///
    /// # Errors
    ///
    /// As for [`holders`](Self::holders).
    pub fn waiters<K: Display>(&self, key: K) -> impl Future<Output = Result<Vec<Waiter>>> + Send {
        let keys = self.batch([key]).finish();
        async move {
            let read = Op { keys: keys?, action: Action::Admin(Admin::ReadQueue) };
            Ok(survey::queue(self.admin(vec![read]).await?).into_iter().map(Waiter).collect())
        }
    }

    /// The holders of up to `limit` keys that start with `prefix`, in order of key.
    ///
    /// The prefix is literal text, not a pattern. This scans Redis's keys, so it is meant for
    /// operators and not for each request. It may miss a key that comes or goes meanwhile.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a prefix over 4 KiB; `Unavailable`, `Rejected` or `Closed`.
    pub async fn list(&self, prefix: impl AsRef<str>, limit: usize) -> Result<Vec<Holder>> {
        limits::check_length("prefix", prefix.as_ref())?;
        let mut scan_limit = limit;
        loop {
            let keys = self.engine().scan(prefix.as_ref().to_owned(), scan_limit).receive().await?;
            let mut found = self.inspect(&keys).await?;
            if found.len() >= limit || keys.len() < scan_limit {
                found.truncate(limit);
                return Ok(holders(found));
            }
            // Some keys were freed after the scan saw them.
            scan_limit = scan_limit.saturating_mul(2);
        }
    }

    /// Frees `keys` whoever holds them, wakes their waiters, and returns how many keys it freed.
    ///
    /// A holder learns of its loss at its next renewal, and works unprotected until then. Only
    /// those who held the keys when this call began are evicted, never the next holders.
    ///
    /// # Errors
    ///
    /// As for [`holders`](Self::holders). After `Unavailable`, or if the future is dropped, some
    /// of the keys may have been freed.
    pub fn force_release<K: IntoIterator<Item: Display>>(
        &self,
        keys: K,
    ) -> impl Future<Output = Result<usize>> + Send {
        let keys = self.batch(keys).finish();
        async move {
            let evictions = self.inspect(&keys?).await?.into_iter().map(Occupied::eviction);
            let answers = self.admin(evictions.collect()).await?;
            let evicted = answers.iter().filter(|answer| answer.verdict == Verdict::Done);
            Ok(BTreeSet::from_iter(evicted.map(|answer| &answer.op.keys[0])).len())
        }
    }

    /// Sets `key` to `value` if it is free, and leaves it to expire after `ttl`. Returns whether
    /// it did.
    ///
    /// A lock prevents overlap; this prevents repetition. To run a job once for each tick across
    /// instances, name the tick in the key:
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> batchlock::Result<()> {
    /// # let locker = batchlock::Locker::in_memory();
    /// let two_days = std::time::Duration::from_secs(2 * 24 * 3600);
    /// assert!(locker.try_set("report:2030-01-31", "web-1", two_days).await?);
    /// assert!(!locker.try_set("report:2030-01-31", "web-2", two_days).await?);
    /// # Ok(()) }
    /// ```
    ///
    /// Give each caller its own value. When a reply is lost, the value shows whether another won.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a bad key, a value over 1 MiB, a `ttl` under 1 ms or a
    /// [quorum](crate::Builder::connect_quorum); `Rejected` or `Closed`; `Unavailable`, also when a
    /// lost reply leaves the winner unknown.
    ///
    /// If it set the key, but too few [replicas](crate::Builder::min_replicas) confirmed that, it
    /// deletes the key again before it fails, so that another try can win.
    ///
    /// # Cancel safety
    ///
    /// After `Unavailable`, or if the future is dropped, the key may still be set: Redis may not
    /// have answered, or a replica that missed the deletion be promoted. The next try then returns
    /// `false`, though nobody has won. [`holders`](Self::holders) shows whose value it has.
    pub fn try_set<K: Display, V: Display>(
        &self,
        key: K,
        value: V,
        ttl: Duration,
    ) -> impl Future<Output = Result<bool>> + Send {
        let (keys, value) = (self.batch([key]).finish(), value.to_string());
        async move {
            quorum::check_try_set(self.0.defaults.quorum)?;
            limits::check_span("ttl", ttl)?;
            limits::check_value(&value)?;
            self.mark(keys?, value, ttl).await
        }
    }

    /// Checks that Redis runs the locker's scripts and takes writes. It asks one node of a cluster,
    /// and a majority of a quorum.
    ///
    /// # Errors
    ///
    /// `Unavailable`, `Rejected` or `Closed`.
    pub async fn ping(&self) -> Result<()> {
        // Leaving the queue of a key that nobody can use is a write that changes nothing.
        let leave = SetRow::Withdraw { rank: Rank(0), is_last: false };
        self.admin(vec![Op::on("".into(), Action::SetRow(leave))]).await.map(drop)
    }

    /// Looks at each primary's version, settings and ACL rights, and at this locker's own settings.
    /// It writes nothing. This is what `batchlock check` prints.
    ///
    /// It needs no right itself, so a locker from [`connect_lazy`](crate::Builder::connect_lazy) can
    /// name every right that is missing. Each that it finds so shows up in the server's ACL log.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Rejected` if it cannot reach a primary, or log in; `Closed`.
    pub async fn diagnose(&self) -> Result<Diagnosis> {
        self.engine().diagnose().receive().await
    }

    async fn mark(&self, keys: Keys, value: String, ttl: Duration) -> Result<bool> {
        let ours = Some(value.clone().into_bytes());
        let on_key = |admin| vec![Op { keys: keys.clone(), action: Action::Admin(admin) }];
        let answers = self.admin(on_key(Admin::Mark { value, ttl })).await?;
        let Some(answer) = answers.first() else { return Ok(false) };
        match (&answer.verdict, &answer.replication) {
            (Verdict::Done, Ok(())) => Ok(true),
            (Verdict::Done, Err(error)) => {
                // Otherwise the caller's next try would be told that another had won.
                let _ = self.admin(on_key(Admin::Evict(ours))).await;
                Err(error.clone())
            }
            (Verdict::Refused { occupant: Some(occupant), .. }, _)
                if answer.is_repeat && occupant.value == ours =>
            {
                Err(Error::unavailable(
                    "a reply was lost and the key has this value, so the call may or may not have won",
                ))
            }
            _ => Ok(false),
        }
    }

    /// In order of key.
    async fn inspect(&self, keys: &[Key]) -> Result<Vec<Occupied>> {
        let ops = keys
            .chunks(KEYS_PER_INSPECTION)
            .map(|keys| Op { keys: keys.into(), action: Action::Admin(Admin::Inspect) });
        Ok(survey::occupied(self.admin(ops.collect()).await?, self.0.defaults.quorum))
    }

    async fn admin(&self, ops: Vec<Op>) -> Result<Vec<Answer>> {
        self.engine().admin(ops, scope::is_nested(self)).receive().await
    }
}

fn holders(held: Vec<Occupied>) -> Vec<Holder> {
    held.iter().flat_map(|it| Holder::all(&it.key, &it.occupant)).collect()
}
