//! Each way to wait for a key that others want too. The peers try again every millisecond.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_redis_lock::options::Options;
use distributed_lock_core::error::LockResult;
use distributed_lock_core::traits::{
    DistributedLock, DistributedReaderWriterLock, DistributedSemaphore, LockHandle, LockProvider,
    ReaderWriterLockProvider, SemaphoreProvider,
};
use tokio::time::sleep;

use crate::contenders::Contender;

const POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub enum Mode {
    Exclusive,
    Shared,
    Permit(u32),
}

impl Contender {
    /// Returns how long it waited, and how long it held.
    pub async fn hold(&self, keys: &[String], mode: Mode, body: Duration) -> Result<[Duration; 2]> {
        let start = Instant::now();
        let work = async {
            let waited = start.elapsed();
            pause(body).await;
            [waited, start.elapsed() - waited]
        };
        Ok(match (self, mode, keys) {
            (Self::Confirmed(locker), Mode::Exclusive, _) => {
                locker.lock(keys).run(async |_| work.await).await?
            }
            (Self::Confirmed(locker), Mode::Shared, _) => {
                locker.lock_shared(keys).run(async |_| work.await).await?
            }
            (Self::Confirmed(locker), Mode::Permit(limit), [key]) => {
                locker.lock_permit(key, limit).run(async |_| work.await).await?
            }
            (Self::AsyncRedisLock(locker), Mode::Exclusive, _) => {
                let options = Options::new().retry(POLL).timeout(None);
                let lock = locker.acquire_with_options(&options, keys).await?;
                let times = work.await;
                lock.release().await?;
                times
            }
            (Self::DistributedLock(provider), Mode::Exclusive, [key]) => {
                let lock = provider.create_lock(key);
                poll_and_run(|| lock.try_acquire(), work).await?
            }
            (Self::DistributedLock(provider), Mode::Shared, [key]) => {
                let lock = provider.create_reader_writer_lock(key);
                poll_and_run(|| lock.try_acquire_read(), work).await?
            }
            (Self::DistributedLock(provider), Mode::Permit(limit), [key]) => {
                let semaphore = provider.create_semaphore(key, limit);
                poll_and_run(|| semaphore.try_acquire(), work).await?
            }
            _ => bail!("this lock cannot hold these keys in that mode"),
        })
    }
}

/// Even a sleep of zero would wait for tokio's next tick.
pub async fn pause(span: Duration) {
    if !span.is_zero() {
        sleep(span).await;
    }
}

/// The crate's own `acquire` tries a lock only once, and a semaphore every 10 to 200 ms.
async fn poll_and_run<H: LockHandle, F: Future<Output = LockResult<Option<H>>>, T>(
    try_acquire: impl Fn() -> F,
    work: impl Future<Output = T>,
) -> Result<T> {
    let handle = loop {
        if let Some(handle) = try_acquire().await? {
            break handle;
        }
        sleep(POLL).await;
    };
    let value = work.await;
    handle.release().await?;
    Ok(value)
}
