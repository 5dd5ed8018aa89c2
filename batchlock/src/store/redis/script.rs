//! Writes a call as the script's arguments, and reads the script's reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use once_cell::sync::Lazy;
use redis::{Cmd, Value};

use super::names::Names;
use crate::store::record::Identity;
use crate::store::{Action, Call, Occupant, Op, Reply, Response};

pub(super) const SOURCE: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/lines.lua"),
    include_str!("lua/locks.lua"),
    include_str!("lua/errands.lua"),
    include_str!("lua/main.lua"),
);
static SCRIPT: Lazy<redis::Script> = Lazy::new(|| redis::Script::new(SOURCE));

pub(super) struct Script {
    pub(super) names: Names,
    pub(super) identity: Arc<Identity>,
    /// Cleared by the first server that lacks the command, or denies it.
    use_msetex: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Hash,
    /// Unlike `SCRIPT LOAD`, this needs only the one server, and no further rights.
    Source,
}

impl Script {
    pub(super) fn new(prefix: &str, identity: Arc<Identity>) -> Self {
        Self { names: Names::new(prefix), identity, use_msetex: AtomicBool::new(true) }
    }

    pub(super) fn encode(&self, call: &Call, form: Form) -> Cmd {
        let key_count: usize = call.ops.iter().map(|op| op.keys.len()).sum();
        let arg_count = 10 + key_count + 7 * call.ops.len();
        let mut cmd = Cmd::with_capacity(arg_count, 32 * arg_count);
        match form {
            Form::Hash => cmd.arg("EVALSHA").arg(SCRIPT.get_hash()),
            Form::Source => cmd.arg("EVAL").arg(SOURCE),
        };
        cmd.arg(key_count + if call.helpers { 2 } else { 0 });
        let mut name = self.names.prefix.clone();
        for key in call.ops.iter().flat_map(|op| op.keys.iter()) {
            name.truncate(self.names.prefix.len());
            name.push_str(key);
            cmd.arg(&name);
        }
        if call.helpers {
            cmd.arg(&self.names.helpers(call.slot));
        }
        cmd.arg(&self.identity.id).arg(&self.identity.process).arg(&self.names.channels);
        cmd.arg(call.helpers).arg(self.use_msetex.load(Ordering::Relaxed));
        call.ops.iter().for_each(|op| self.encode_op(&mut cmd, op));
        cmd
    }

    fn encode_op(&self, cmd: &mut Cmd, Op { keys, action }: &Op) {
        let count = keys.len();
        let stamp = |token: &_| self.identity.stamp(*token);
        let millis = |ttl: &Duration| ttl.as_millis() as u64;
        match action {
            Action::Acquire { token, ttl, rank, queue, label } => {
                cmd.arg(("acquire", count, stamp(token), millis(ttl), rank.0, queue, &**label))
            }
            Action::Release { token } => cmd.arg(("release", count, stamp(token))),
            Action::Renew { token, ttl } => cmd.arg(("renew", count, stamp(token), millis(ttl))),
            Action::Stand(Some(rank)) => cmd.arg(("stand", count, rank.0)),
            Action::Stand(None) => cmd.arg(("stand", count, "")),
            Action::Inspect => cmd.arg(("inspect", count)),
            Action::Evict(value) => {
                cmd.arg(("evict", count, value.is_some(), value.as_deref().unwrap_or_default()))
            }
            Action::Mark { value, ttl } => cmd.arg(("mark", count, value, millis(ttl))),
            Action::Ping => cmd.arg(("ping", count)),
        };
    }

    /// `None` unless `value` is a reply that the script could have given to `call`.
    pub(super) fn decode(&self, call: &Call, value: &Value, replicated: bool) -> Option<Response> {
        let [clock, fence, use_msetex, replies @ ..] = value.as_sequence()? else { return None };
        if replies.len() != call.ops.len() {
            return None;
        }
        self.use_msetex.fetch_and(number::<u8>(use_msetex)? == 1, Ordering::Relaxed);
        Some(Response {
            replies: call
                .ops
                .iter()
                .zip(replies)
                .map(|(op, reply)| decode_reply(op, reply))
                .collect::<Option<_>>()?,
            fence: number(fence)?,
            clock: Some(number(clock)?).filter(|clock| *clock != 0),
            replicated,
        })
    }
}

fn decode_reply(Op { keys, action }: &Op, reply: &Value) -> Option<Reply> {
    let position = |value| number(value).filter(|position| *position < keys.len());
    let (code, details) = match reply {
        Value::Array(items) => items.split_first()?,
        code => (code, &[][..]),
    };
    Some(match (number::<u8>(code)?, action, details) {
        (0, _, []) => Reply::Done,
        (1, Action::Release { .. } | Action::Renew { .. } | Action::Evict(_), positions) => {
            Reply::Missing(positions.iter().map(position).collect::<Option<_>>()?)
        }
        (2, Action::Acquire { .. } | Action::Mark { .. }, [index, occupant, owned]) => {
            Reply::Refused {
                index: position(index)?,
                occupant: decode_occupant(occupant),
                owns_some: number::<u64>(owned)? > 0,
            }
        }
        (3, Action::Inspect, occupants) => {
            Reply::Found(occupants.iter().map(decode_occupant).collect())
        }
        _ => return None,
    })
}

fn decode_occupant(occupant: &Value) -> Option<Occupant> {
    let [ttl, value] = occupant.as_sequence()? else { return None };
    let value = if let Value::BulkString(bytes) = value { Some(bytes.clone()) } else { None };
    Some(Occupant { value, ttl: number(ttl).map(Duration::from_millis) })
}

fn number<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    if let Value::Int(number) = value { T::try_from(*number).ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Rank, Token};

    #[test]
    fn a_reply_that_the_script_cannot_give_is_never_a_grant() {
        let script = Script::new("", Arc::new(Identity::new([0; 12])));
        let action = Action::Acquire {
            token: Token(1),
            ttl: Duration::MAX,
            rank: Rank(1),
            queue: true,
            label: "".into(),
        };
        let call = Call { slot: None, helpers: true, ops: vec![Op::on("a".into(), action)] };
        let decode = |replies: &str, count: usize| {
            let bytes = format!("*{}\r\n:1\r\n:1\r\n:1\r\n{replies}", 3 + count);
            script.decode(&call, &redis::parse_redis_value(bytes.as_bytes()).unwrap(), true)
        };
        assert_eq!(decode(":0\r\n", 1).unwrap().replies, [Reply::Done]);
        assert!(decode("", 0).is_none());
        assert!(decode(":0\r\n:0\r\n", 2).is_none());
        for reply in [
            "+OK\r\n",
            "$-1\r\n",
            "*0\r\n",
            "*2\r\n:1\r\n:0\r\n",
            "*4\r\n:2\r\n:1\r\n$-1\r\n:0\r\n",
        ] {
            assert!(decode(reply, 1).is_none(), "{reply:?}");
        }
    }
}
