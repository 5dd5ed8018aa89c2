//! Each way to lock and release a batch.

use std::time::Duration;

use anyhow::{Result, ensure};
use batchlock::Locker;
use distributed_lock_core::traits::{DistributedLock, LockHandle, LockProvider};
use distributed_lock_redis::RedisLockProvider;
use fred::prelude::{Builder, ClientLike, RedisConfig};
use futures_util::future::{join_all, try_join_all};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};

use crate::ours::{self, KEEP};

const TTL_MS: u64 = 10_000;
const PLAIN_ACQUIRE: &str = "
    for _, key in ipairs(KEYS) do if redis.call('EXISTS', key) == 1 then return 0 end end
    for _, key in ipairs(KEYS) do redis.call('SET', key, ARGV[1], 'PX', ARGV[2]) end
    return 1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Batchlock,
    OnRuntime,
    Background,
    Keeping,
    AsyncRedisLock,
    Rslock,
    DistributedLock,
    KeyByKey,
    PlainLua,
    Floor,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Batchlock => "batchlock",
            Self::OnRuntime => "batchlock, `runtime`",
            Self::Background => "batchlock, `background`",
            Self::Keeping => "batchlock, `keep`",
            Self::AsyncRedisLock => "async-redis-lock",
            Self::Rslock => "rslock",
            Self::DistributedLock => "distributed-lock-redis",
            Self::KeyByKey => "key by key",
            Self::PlainLua => "plain Lua",
            Self::Floor => "`MSETNX` floor",
        }
    }
}

pub enum Contender {
    Confirmed(Locker),
    Background(Locker),
    AsyncRedisLock(async_redis_lock::Locker),
    Rslock(rslock::LockManager),
    /// Asks for all the keys at once, in no order, so two such batches could deadlock.
    RslockAtOnce(rslock::LockManager),
    DistributedLock(RedisLockProvider),
    KeyByKey(MultiplexedConnection),
    PlainLua(MultiplexedConnection, Script),
    Floor(MultiplexedConnection),
}

/// A client with `TCP_NODELAY`, like batchlock's, so that no contender waits on Nagle's algorithm.
pub fn client(url: &str) -> Result<redis::Client> {
    Ok(redis::Client::open(
        url.into_connection_info()?.set_tcp_settings(TcpSettings::default().set_nodelay(true)),
    )?)
}

/// distributed-lock-redis, likewise with `TCP_NODELAY`.
async fn provider(url: &str) -> Result<RedisLockProvider> {
    let mut builder = Builder::from_config(RedisConfig::from_url(url)?);
    let client =
        builder.with_connection_config(|config| config.tcp.nodelay = Some(true)).build()?;
    client.init().await?;
    Ok(RedisLockProvider::builder().client(client).build().await?)
}

impl Contender {
    pub async fn connect(kind: Kind, url: &str) -> Result<Self> {
        let bare = async || anyhow::Ok(client(url)?.get_multiplexed_async_connection().await?);
        let builder = Locker::builder();
        Ok(match kind {
            Kind::Batchlock => Self::Confirmed(builder.connect(url).await?),
            Kind::OnRuntime => Self::Confirmed(
                builder.runtime(tokio::runtime::Handle::current()).connect(url).await?,
            ),
            Kind::Keeping => Self::Confirmed(builder.keep(KEEP).connect(url).await?),
            Kind::Background => Self::Background(builder.connect(url).await?),
            Kind::AsyncRedisLock => {
                Self::AsyncRedisLock(async_redis_lock::Locker::from_client(client(url)?).await?)
            }
            Kind::Rslock => Self::Rslock(rslock::LockManager::from_clients(vec![client(url)?])),
            Kind::DistributedLock => Self::DistributedLock(provider(url).await?),
            Kind::KeyByKey => Self::KeyByKey(bare().await?),
            Kind::PlainLua => Self::PlainLua(bare().await?, Script::new(PLAIN_ACQUIRE)),
            Kind::Floor => Self::Floor(bare().await?),
        })
    }

    pub async fn cycle(&self, keys: &[String]) -> Result<()> {
        match self {
            Self::Confirmed(locker) => ours::cycle(locker, keys).await?,
            Self::Background(locker) => ours::cycle_in_background(locker, keys).await?,
            Self::AsyncRedisLock(locker) => locker.acquire(keys).await?.release().await?,
            Self::Rslock(manager) => {
                let mut guards = Vec::new();
                for key in keys {
                    guards
                        .push(manager.acquire(key.as_str(), Duration::from_millis(TTL_MS)).await?);
                }
                for guard in guards {
                    guard.release().await;
                }
            }
            Self::RslockAtOnce(manager) => {
                let ttl = Duration::from_millis(TTL_MS);
                let guards =
                    try_join_all(keys.iter().map(|key| manager.acquire(key.as_str(), ttl)));
                join_all(guards.await?.into_iter().map(|guard| guard.release())).await;
            }
            Self::DistributedLock(provider) => {
                let mut handles = Vec::new();
                for key in keys {
                    handles.push(provider.create_lock(key).acquire(None).await?);
                }
                for handle in handles {
                    handle.release().await?;
                }
            }
            Self::KeyByKey(redis) => {
                let redis = &mut redis.clone();
                for key in keys {
                    ensure!(
                        redis::cmd("SET")
                            .arg((key, "token", "NX", "PX", TTL_MS))
                            .query_async::<bool>(redis)
                            .await?
                    );
                }
                for key in keys {
                    redis::cmd("DEL").arg(key).exec_async(redis).await?;
                }
            }
            Self::PlainLua(redis, script) => {
                let (redis, mut deletes) = (&mut redis.clone(), redis::pipe());
                ensure!(script.key(keys).arg(("token", TTL_MS)).invoke_async::<bool>(redis).await?);
                for key in keys {
                    deletes.del(key);
                }
                deletes.exec_async(redis).await?;
            }
            Self::Floor(redis) => {
                let (redis, pairs) =
                    (&mut redis.clone(), Vec::from_iter(keys.iter().map(|key| (key, "token"))));
                ensure!(redis::cmd("MSETNX").arg(pairs).query_async::<bool>(redis).await?);
                redis::cmd("DEL").arg(keys).exec_async(redis).await?;
            }
        }
        Ok(())
    }
}
