//! The locker's calls that take no lock.

use std::fmt::Display;
use std::time::Duration;

use super::body::scope;
use super::input::limits;
use super::locker::Locker;
use super::waiter::Waiter;
use crate::manager::AdminRequest;
use crate::protocol::{
    Action, Admin, Diagnosis, Error, Feature, Holder, HolderId, Key, Keys, Op, Priority, Result,
    SetRow,
};
use crate::replication::{Survey, TrySetResult};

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
        async move { Ok(self.inspect(&keys?).await?.into_iter().flatten().collect()) }
    }

    /// The first waiter for `key` in each process, in the order in which they would get it.
    ///
    /// A batch shows only on the key that it is blocked by. In another process, a request that
    /// waits for a holder in that same process shows after a second.
    ///
    /// # Errors
    ///
    /// As for [`holders`](Self::holders).
    pub fn waiters<K: Display>(&self, key: K) -> impl Future<Output = Result<Vec<Waiter>>> + Send {
        let keys = self.batch([key]).finish();
        async move {
            let read = Op { keys: keys?, action: Action::Admin(Admin::ReadQueue) };
            Ok(self.admin(vec![read]).await?.queue().into_iter().map(Waiter).collect())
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
                return Ok(found.into_iter().flatten().collect());
            }
            // Some keys were freed after the scan saw them.
            scan_limit = scan_limit.saturating_mul(2);
        }
    }

    /// Frees `keys` whoever holds them, wakes their waiters, and returns how many keys it freed.
    ///
    /// A holder learns of its loss at its next renewal, and works unprotected until then. Only
    /// those who held the keys when this call began are removed, never the next holders.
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
            let free = |holders: Vec<Holder>| {
                let key = holders[0].key.clone();
                Op::on(
                    key,
                    Action::Admin(Admin::Free(holders.into_iter().map(|it| it.id).collect())),
                )
            };
            let ops = self.inspect(&keys?).await?.into_iter().map(free);
            Ok(self.admin(ops.collect()).await?.freed_count())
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
    /// Give each caller its own value. If a reply is lost, the locker reads the value to find out
    /// whether this caller or another one set the key.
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
            self.0.capabilities.require(Feature::TrySet)?;
            limits::check_span("ttl", ttl)?;
            limits::check_value(&value)?;
            self.set_if_free(keys?, value, ttl).await
        }
    }

    /// Checks that Redis runs the locker's scripts and takes writes. It asks one node of a cluster,
    /// and a majority of a quorum.
    ///
    /// # Errors
    ///
    /// `Unavailable`, `Rejected` or `Closed`.
    pub async fn ping(&self) -> Result<()> {
        // Leaving the queue of the empty key, which nobody can lock, is a write that changes
        // nothing.
        let leave = SetRow::Withdraw { priority: Priority(0), is_last: false };
        self.admin(vec![Op::on("".into(), Action::SetRow(leave))]).await.map(drop)
    }

    /// Looks at each primary's version, settings and ACL rights, and at this locker's own settings.
    /// It writes nothing. This is what `batchlock check` prints.
    ///
    /// It needs no right itself, so a locker from [`connect_lazy`](crate::Builder::connect_lazy)
    /// can name every right that is missing. Each missing right that it tries shows up in the
    /// server's ACL log.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Rejected` if it cannot reach a primary, or log in; `Closed`.
    pub async fn diagnose(&self) -> Result<Diagnosis> {
        self.engine().diagnose().receive().await
    }

    async fn set_if_free(&self, keys: Keys, value: String, ttl: Duration) -> Result<bool> {
        let on_key = |admin| vec![Op { keys: keys.clone(), action: Action::Admin(admin) }];
        match self
            .admin(on_key(Admin::TrySet { value: value.clone(), ttl }))
            .await?
            .try_set_result()
        {
            TrySetResult::Set(Ok(())) => Ok(true),
            TrySetResult::Set(Err(error)) => {
                // Otherwise the caller's next try would be told that someone else had won.
                let ours = HolderId::Foreign(Some(value.as_bytes().into()));
                let _ = self.admin(on_key(Admin::Free(vec![ours]))).await;
                Err(error)
            }
            TrySetResult::Taken { holder: Some(holder), is_repeat: true }
                if holder.value() == Some(&value) =>
            {
                Err(Error::unavailable(
                    "a reply was lost and the key has this value, so the call may or may not have won",
                ))
            }
            TrySetResult::Taken { .. } => Ok(false),
        }
    }

    /// The holders of each of `keys` that is held, in order of key.
    async fn inspect(&self, keys: &[Key]) -> Result<Vec<Vec<Holder>>> {
        let ops = keys
            .chunks(KEYS_PER_INSPECTION)
            .map(|keys| Op { keys: keys.into(), action: Action::Admin(Admin::Inspect) });
        Ok(self.admin(ops.collect()).await?.holders())
    }

    async fn admin(&self, ops: Vec<Op>) -> Result<Survey> {
        let request = AdminRequest { ops, is_from_a_body: scope::is_in_a_body(&self.0) };
        self.engine().admin(request).receive().await
    }
}
