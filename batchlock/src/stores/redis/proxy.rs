//! Refuses a sharding proxy that passes for one server.
//!
//! Such a proxy sends a script to the shard of its first key, and the other keys are written there
//! too. So `[a, b]` and `[b]` would both be granted.

use redis::{Cmd, ServerError, Value};

use super::client::Redis;
use super::connect::address::Address;
use super::connect::greeting::say_hello;
use super::connect::links::Use;
use super::connect::replies::{self, Meaning, strange_reply};
use super::connect::socket::{Socket, pipeline};
use crate::protocol::{Error, Fault, Result};

/// A shard with a fifth of the keys goes unseen once in a million times.
const SAMPLES: usize = 64;

// Each script answers 1 if the scratch key is there. `SET` comes after a `DEL`, because a full server
// refuses it only as a script's first write.
const SET: &str = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], '', 'PX', 60000) return 1";
const SEE: &str = "return redis.call('EXISTS', KEYS[2])";
const DELETE: &str = "return redis.call('DEL', KEYS[1])";

impl Redis {
    /// Sets a scratch key, and looks for it from scripts whose first keys are random.
    pub(super) async fn refuse_sharding(&self, address: &Address) -> Result<(), Fault> {
        let random_key = || self.scripts.names.scratch();
        let scratch = random_key();
        let looks = (0..SAMPLES).map(|_| eval(SEE, &[&random_key(), &scratch]));
        let steps = [eval(SET, &[&scratch])].into_iter().chain(looks);
        let steps = pipeline(steps.chain([eval(DELETE, &[&scratch])]));
        let link = self.links.get(address, Use::Work).await?;
        let found = link.send_all(&steps, Default::default()).await?;
        let errors = Vec::from_iter(found.iter().filter_map(replies::error_of));
        match errors.first() {
            _ if errors.iter().any(|error| minds_slots(error)) => Ok(()),
            Some(error) => Err(self.fault_on(&link, error)),
            None if found.iter().all(|it| *it == Value::Int(1)) => Ok(()),
            None if found.last() != Some(&Value::Int(1)) => Err(strange_reply(address)),
            None => {
                Err(refusal(address, "it runs scripts on different shards by their first keys"))
            }
        }
    }

    /// twemproxy hangs up on a command that it does not know, which looks like an outage.
    pub(super) async fn refuse_twemproxy(&self, address: &Address) -> Result<(), Fault> {
        // It pings twice, because the first reply may come from a server that is about to hang up.
        let pings = &pipeline([redis::cmd("PING"), redis::cmd("PING")]);
        let hangs_up = || {
            self.links.dialer.knock(address, |mut socket: Socket| async move {
                socket.ask(pings).await?;
                Ok(say_hello(socket).await.is_err())
            })
        };
        // A single hang-up could be a server that stopped in between.
        if hangs_up().await.unwrap_or(false) && hangs_up().await.unwrap_or(false) {
            return Err(refusal(address, "it hangs up on HELLO, as twemproxy does"));
        }
        Ok(())
    }
}

/// Whether the error shows that the server checks slots. Such a server never runs a script on keys
/// that it does not own.
fn minds_slots(error: &ServerError) -> bool {
    use Meaning::{Ask, CrossSlot, Migrating, Moved};
    matches!(replies::meaning(error), CrossSlot | Moved | Ask | Migrating)
}

/// The script is sent as source, because another shard would not know its hash.
fn eval(script: &str, keys: &[&[u8]]) -> Cmd {
    redis::cmd("EVAL").arg((script, keys.len(), keys)).take()
}

fn refusal(address: &Address, sign: &str) -> Fault {
    Fault::Rejected(Error::rejected(format_args!(
        "{address} is a sharding proxy, behind which a key could have two holders: {sign}; \
         connect to one Redis server, or to a Redis Cluster"
    )))
}
