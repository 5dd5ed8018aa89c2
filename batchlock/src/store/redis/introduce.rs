//! What happens once, before the first call.

use futures_util::future::join_all;
use redis::InfoDict;

use super::Redis;
use super::connect::url::Address;
use super::script::Form;
use crate::api::events;
use crate::store::{Call, CallKind, Fault, Route};

impl Redis {
    /// Finds the primaries and prepares each. If it cannot, it fails without trying again.
    pub(crate) async fn introduce(&self) -> Result<(), Fault> {
        let introduce = || {
            Box::pin(async {
                self.refresh().await?;
                let primaries = self.topology.primaries();
                join_all(primaries.iter().map(|address| self.prepare(address))).await;
                Ok(())
            })
        };
        self.introduced.get_or_try_init(introduce).await.copied()
    }

    /// Loads the scripts by running each on nothing, and warns of a server that may drop locks to
    /// free memory. Either may fail: a call loads a missing script, and an ACL may hide `INFO`.
    async fn prepare(&self, address: &Address) -> Option<()> {
        let load = |kind| self.scripts.encode(&Call::empty(kind), Route::default(), Form::Source);
        let info = redis::cmd("INFO").arg("memory").take();
        let commands = [info].into_iter().chain(CallKind::ALL.map(load));
        let replies = self.links.dialer.ask(address, commands).await.ok()?;
        let info: InfoDict = redis::from_redis_value_ref(replies.first()?).ok()?;
        let policy = info.get::<String>("maxmemory_policy").filter(|it| it != "noeviction")?;
        let address = address.clone();
        self.links.reporter.report(move || events::eviction_policy(&address, &policy));
        Some(())
    }
}
