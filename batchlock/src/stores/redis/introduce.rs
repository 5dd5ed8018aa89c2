//! The *introduction*: what is checked and prepared once, before the first call.

use std::time::Duration;

use futures_util::future::try_join_all;
use redis::Value;

use super::client::Redis;
use super::connect::address::Address;
use super::connect::greeting::{hello, version_in_hello};
use super::connect::info::Info;
use super::connect::links::Use;
use super::connect::replicas::{Wait, wait_refusal};
use super::connect::replies::{self, Meaning};
use super::script::Form;
use crate::protocol::{Call, CallKind, Error, Fault, Result, Route};
use crate::support::events;

impl Redis {
    /// Fails at once if the URL leads nowhere, or if its server refuses this locker. A passing
    /// fault is left for the first call to wait out.
    pub(super) async fn connect_once(&self) -> Result<()> {
        let reached = async {
            // Opening a link is what finds a server that is named twice, or that denies `INFO`.
            if self.is_in_a_quorum() {
                self.links.get(&self.topology.route(&|| 0), Use::Work).await?;
            }
            self.introduce().await
        };
        match reached.await {
            Err(Fault::Unreachable(error) | Fault::Rejected(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes the introduction unless it has been made. It does not retry.
    pub(super) async fn introduce(&self) -> Result<(), Fault> {
        let introduce = || {
            Box::pin(async {
                let result = self.inspect_servers().await;
                if let Err(Fault::NotRun(_)) = result {
                    self.refuse_twemproxy(&self.topology.route(&|| 0)).await?;
                }
                result
            })
        };
        self.introduced.get_or_try_init(introduce).await.copied()
    }

    /// Finds the primaries, checks that they can keep locks, and prepares each.
    async fn inspect_servers(&self) -> Result<(), Fault> {
        self.refresh().await?;
        let primaries = self.topology.primaries();
        if self.topology.owners().is_empty() {
            // The call that is waiting for the introduction has not run. It may be retried, because
            // Sentinels may soon name another server.
            self.refuse_sharding(&primaries[0]).await.map_err(|fault| match fault {
                Fault::Unreachable(error) | Fault::Unanswered(error) => Fault::NotRun(error),
                fault => fault,
            })?;
        }
        let preparing = try_join_all(primaries.iter().map(|address| self.prepare(address)));
        tokio::join!(preparing, self.read_clocks()).0.map(drop)
    }

    /// Loads the scripts by running each with no keys, and looks at the server's settings. Most of
    /// this is allowed to fail: a call loads a missing script itself, and an ACL may deny `INFO`.
    async fn prepare(&self, address: &Address) -> Result<(), Fault> {
        let load = |kind| self.scripts.encode(&Call::empty(kind), Route::default(), Form::Source);
        let wait = Some(Wait { replicas: self.min_replicas, limit: Duration::ZERO });
        let wait = wait.filter(|wait| wait.replicas > 0);
        let commands = [redis::cmd("INFO"), hello()].into_iter().chain(CallKind::ALL.map(load));
        let asking = self.links.dialer.ask(address, commands.chain(wait.map(Wait::command)));
        let found = asking.await.unwrap_or_default();
        let [info, greeting, .., last] = &found[..] else { return Ok(()) };
        let info = settings(info, greeting);
        if let Some(version) = info.outdated_version() {
            return Err(Fault::Rejected(Error::rejected(format_args!(
                "{address} runs Redis {version:?}, and batchlock needs Redis 6.2 or later, or Valkey"
            ))));
        }
        if let Some(error) = wait.and(replies::error_of(last))
            && replies::meaning(error) == Meaning::Refused
        {
            return Err(Fault::Rejected(wait_refusal(address, error)));
        }
        if let Some(policy) = info.eviction_policy().map(str::to_owned) {
            let address = address.clone();
            self.links.reporter.report(move || events::eviction_policy(&address, &policy));
        }
        Ok(())
    }
}

/// The server's settings, from its reply to `INFO`. If that is denied, the reply to `HELLO` still
/// gives the version.
fn settings<'a>(info: &'a Value, greeting: &Value) -> Info<'a> {
    match (Info::read(info), version_in_hello(greeting)) {
        (info, Some(version)) if info.is_empty() => Info(format!("redis_version:{version}").into()),
        (info, _) => info,
    }
}
