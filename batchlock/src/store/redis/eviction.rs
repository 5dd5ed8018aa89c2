//! Warns of a server that may drop locks to free memory.

use redis::InfoDict;

use super::connect::dial::Dialer;
use super::connect::url::Address;

/// Says nothing if the server does not: managed services and ACLs may hide `INFO`.
pub(super) async fn warn_if_evicting(dialer: &Dialer, address: &Address) -> Option<()> {
    let replies = dialer.ask(address, [redis::cmd("INFO").arg("memory").take()]).await.ok()?;
    let info: InfoDict = redis::from_redis_value_ref(replies.first()?).ok()?;
    let policy = info.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction")?;
    crate::api::events::eviction_policy(address, &policy);
    Some(())
}
