//! Balances that can only be read and written, with no transactions to protect them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig};
use tokio::sync::Mutex;

#[derive(Clone)]
pub enum Bank {
    Memory(Arc<Mutex<HashMap<u64, i64>>>),
    Redis { connection: MultiplexedConnection, name: String },
}

impl Bank {
    pub async fn open(name: &str) -> Result<Self> {
        let Some(url) = crate::support::redis_url() else {
            return Ok(Self::Memory(Arc::default()));
        };
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let connection =
            redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Self::Redis { connection, name: name.to_owned() })
    }

    pub async fn get(&self, account: u64) -> Result<i64> {
        match self {
            Self::Memory(balances) => {
                let balance = balances.lock().await[&account];
                // The time that a database's answer would take to arrive.
                tokio::time::sleep(Duration::from_millis(1)).await;
                Ok(balance)
            }
            Self::Redis { connection, name } => Ok(connection.clone().hget(name, account).await?),
        }
    }

    pub async fn set(&self, account: u64, cents: i64) -> Result<()> {
        match self {
            Self::Memory(balances) => balances.lock().await.extend([(account, cents)]),
            Self::Redis { connection, name } => {
                connection.clone().hset(name, account, cents).await?
            }
        }
        Ok(())
    }

    /// Deletes the balances, and the helper keys that the locker kept under the same name.
    pub async fn close(self) -> Result<()> {
        if let Self::Redis { mut connection, name } = self {
            let keys = [&b""[..], b"\xfffence", b"\xfflines", b"\xffmarker"]
                .map(|end| [name.as_bytes(), end].concat());
            connection.del::<_, ()>(&keys).await?;
        }
        Ok(())
    }
}
