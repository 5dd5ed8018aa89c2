//! Makes a large heartbeat cheaper. Passing a key to a script costs Redis more than a plain
//! `EXISTS`, and nearly always every key is still held.

use redis::Value;

use super::client::Redis;
use super::connect::link::Link;
use crate::protocol::{Call, Fault, Heartbeat, Op, Result};

/// Fewer keys than this are not worth a round trip of their own.
const MANY_KEYS: usize = 100;

impl Redis {
    /// The same heartbeat, without the keys that are still held and so would not be reported.
    pub(super) async fn shorten_heartbeat(
        &self,
        link: &Link,
        ops: &[Op<Heartbeat>],
    ) -> Result<Call, Fault> {
        let mut short = ops.to_vec();
        for Op { keys, action } in &mut short {
            // At least one key stays, to show the slot.
            let (needed, untimed) = keys.split_at(action.timed.len().clamp(1, keys.len()));
            if untimed.len() < MANY_KEYS {
                continue;
            }
            let mut exists = redis::cmd("EXISTS");
            untimed.iter().for_each(|key| _ = exists.arg(self.scripts.names.prefix.clone() + key));
            if link.send(&exists, Default::default()).await? == Value::Int(untimed.len() as i64) {
                *keys = needed.into();
            }
        }
        Ok(Call::Heartbeat(short))
    }
}
